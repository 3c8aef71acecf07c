"""Comparing samples with real images."""

"""Streaming shards from a slow bucket. docs/speed.md has the method and the figures."""

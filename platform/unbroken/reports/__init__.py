"""What runs and sweeps did, for people and for scripts."""

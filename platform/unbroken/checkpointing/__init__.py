"""The one checkpoint path: what is stored, how it is committed, and what is kept."""

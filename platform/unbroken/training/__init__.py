"""The one training function, and the one loop inside it."""

"""Which files there are, which split each is for, and what their examples hold."""

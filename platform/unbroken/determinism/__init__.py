"""What makes bits repeat: keyed randomness, torch's switches, the cut of a batch and its sum."""

"""`--init-from`: starting a run from another run, or from another trainer's checkpoint."""

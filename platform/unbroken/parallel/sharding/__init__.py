"""Splitting a run's state among the workers, with the same bits for any number of them."""

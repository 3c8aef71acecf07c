"""Running the training function under Ray Train. No other package imports Ray."""

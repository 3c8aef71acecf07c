"""Running the training function under Ray Train.

The driver is the process that launched the run. It starts a TorchTrainer, whose controller process
starts and restarts the workers. `sweeps` uses parts of this package for Ray Tune.
"""

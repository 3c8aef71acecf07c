"""The Ray form of the launcher. Start at launcher.py.

The driver is the process that launched the run. It starts a TorchTrainer, whose controller process
starts and restarts the workers. `sweeps` uses parts of this package for Ray Tune.
"""

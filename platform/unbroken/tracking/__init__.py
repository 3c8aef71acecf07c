"""Copying what runs have logged to W&B and MLflow. Nothing here writes into a run."""

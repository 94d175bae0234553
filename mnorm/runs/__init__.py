"""The run folder: checkpoints, resuming, logs and results."""

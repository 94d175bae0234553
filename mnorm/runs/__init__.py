"""Training, resuming and evaluating: the run folder, its checkpoints, logs and results."""

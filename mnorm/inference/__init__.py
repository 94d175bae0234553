"""From examples or a checkpoint to a classifier of image files, and to one that runs without mnorm."""

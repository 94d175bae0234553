"""Where each data set's images are, and its official split."""

"""Few-shot learning, domain generalization and the two together. Each takes any data set."""

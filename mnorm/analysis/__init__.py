"""Statistics of scores: accuracy, confidence intervals, paired differences and ranks."""

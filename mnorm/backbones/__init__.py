"""Feature extractors: ordinary modules with BatchNorm2d layers, which know nothing of episodes."""

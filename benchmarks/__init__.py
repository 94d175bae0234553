"""Times mnorm beside its peers: python -m benchmarks --help."""

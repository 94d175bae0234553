"""Measurements of a trained model: whether it is transductive, and what its norm does in each layer."""

"""Draws episodes and batches, and augments them."""

"""Grids of runs, the search for their settings, and the launching of their jobs."""

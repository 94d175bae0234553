"""MetaNorm's forms: the ways in which hypernetworks can infer moments. `direct.py` is the paper's."""

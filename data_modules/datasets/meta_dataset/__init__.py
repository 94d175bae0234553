"""Meta-Dataset (Triantafillou et al., ICLR 2020), read from the official records without TensorFlow."""

"""Meta-Dataset (Triantafillou et al., ICLR 2020), read from the official records without TensorFlow."""

from data_modules.datasets.meta_dataset.module import MetaDataset

__all__ = ["MetaDataset"]

"""LightningDataModules for few-shot learning, domain generalization and the two together."""

from data_modules.base import ImageDataModule
from data_modules.batches import DataSpec, Episode, ImageBatch
from data_modules.errors import DataError
from data_modules.generated import GeneratedDomains, GeneratedFewShot, GeneratedFewShotDomains
from data_modules.omniglot import Omniglot
from data_modules.pacs import PACS

DATASETS: dict[str, type[ImageDataModule]] = {
    "pacs": PACS,
    "omniglot": Omniglot,
    "generated_fewshot": GeneratedFewShot,
    "generated_domains": GeneratedDomains,
    "generated_fewshot_domains": GeneratedFewShotDomains,
}

__all__ = [
    "DATASETS",
    "PACS",
    "DataError",
    "DataSpec",
    "Episode",
    "GeneratedDomains",
    "GeneratedFewShot",
    "GeneratedFewShotDomains",
    "ImageBatch",
    "ImageDataModule",
    "Omniglot",
]

"""LightningDataModules for few-shot learning, domain generalization and the two together."""

from data_modules.batches import DataSpec, Episode, ImageBatch
from data_modules.datasets.domainnet import FewShotDomainNet
from data_modules.datasets.folders import FolderDomains, FolderFewShot, FolderFewShotDomains
from data_modules.datasets.generated import GeneratedDomains, GeneratedFewShot, GeneratedFewShotDomains
from data_modules.datasets.meta_dataset import MetaDataset
from data_modules.datasets.miniimagenet import MiniImageNet
from data_modules.datasets.officehome import OfficeHome
from data_modules.datasets.omniglot import Omniglot
from data_modules.datasets.pacs import PACS
from data_modules.errors import DataError
from data_modules.settings.base import DataModule

DATASETS: dict[str, type[DataModule]] = {
    "pacs": PACS,
    "officehome": OfficeHome,
    "omniglot": Omniglot,
    "miniimagenet": MiniImageNet,
    "metadataset": MetaDataset,
    "domainnet": FewShotDomainNet,
    "folder_fewshot": FolderFewShot,
    "folder_domains": FolderDomains,
    "folder_fewshot_domains": FolderFewShotDomains,
    "generated_fewshot": GeneratedFewShot,
    "generated_domains": GeneratedDomains,
    "generated_fewshot_domains": GeneratedFewShotDomains,
}

__all__ = [
    "DATASETS",
    "PACS",
    "DataError",
    "DataModule",
    "DataSpec",
    "Episode",
    "FewShotDomainNet",
    "FolderDomains",
    "FolderFewShot",
    "FolderFewShotDomains",
    "GeneratedDomains",
    "GeneratedFewShot",
    "GeneratedFewShotDomains",
    "ImageBatch",
    "MetaDataset",
    "MiniImageNet",
    "OfficeHome",
    "Omniglot",
]

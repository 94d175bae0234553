"""LightningDataModules for few-shot learning, domain generalization and the two together."""

from data_modules.base import DataModule
from data_modules.batches import DataSpec, Episode, ImageBatch
from data_modules.domainnet import FewShotDomainNet
from data_modules.errors import DataError
from data_modules.folders import FolderDomains, FolderFewShot, FolderFewShotDomains
from data_modules.generated import GeneratedDomains, GeneratedFewShot, GeneratedFewShotDomains
from data_modules.meta_dataset import MetaDataset
from data_modules.miniimagenet import MiniImageNet
from data_modules.officehome import OfficeHome
from data_modules.omniglot import Omniglot
from data_modules.pacs import PACS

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

"""LightningDataModules for few-shot learning, domain generalization and the two together.

Imports flow one way: storage → datasets → sampling → settings → pairings. Each imports only from those before it.
`ImageDataModule.prepared` in settings/images.py shows the steps from files to batches.
"""

from data_modules.batches import DataSpec, Episode, ImageBatch
from data_modules.errors import DataError
from data_modules.pairings import (
    PACS,
    FewShotDomainNet,
    FolderClasses,
    FolderDomains,
    FolderFewShot,
    FolderFewShotDomains,
    FolderSites,
    GeneratedDomains,
    GeneratedFewShot,
    GeneratedFewShotDomains,
    GeneratedSites,
    MiniImageNet,
    OfficeHome,
    Omniglot,
    TorchDomains,
    TorchFewShot,
    TorchFewShotDomains,
    TorchSites,
    for_torch_dataset,
)
from data_modules.protocol import Protocol
from data_modules.settings.base import DataModule
from data_modules.settings.meta_dataset import MetaDataset

DATASETS: dict[str, type[DataModule]] = {
    "pacs": PACS,
    "officehome": OfficeHome,
    "omniglot": Omniglot,
    "miniimagenet": MiniImageNet,
    "metadataset": MetaDataset,
    "domainnet": FewShotDomainNet,
    "folder_classes": FolderClasses,
    "folder_fewshot": FolderFewShot,
    "folder_domains": FolderDomains,
    "folder_sites": FolderSites,
    "folder_fewshot_domains": FolderFewShotDomains,
    "generated_fewshot": GeneratedFewShot,
    "generated_domains": GeneratedDomains,
    "generated_sites": GeneratedSites,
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
    "FolderClasses",
    "FolderDomains",
    "FolderFewShot",
    "FolderFewShotDomains",
    "FolderSites",
    "GeneratedDomains",
    "GeneratedFewShot",
    "GeneratedFewShotDomains",
    "GeneratedSites",
    "ImageBatch",
    "MetaDataset",
    "MiniImageNet",
    "OfficeHome",
    "Omniglot",
    "Protocol",
    "TorchDomains",
    "TorchFewShot",
    "TorchFewShotDomains",
    "TorchSites",
    "for_torch_dataset",
]

"""LightningDataModules for few-shot learning, domain generalization and the two together.

Imports flow one way: storage → datasets → sampling → settings → pairings. Each imports only from those before it.
`ImageDataModule.prepared` in settings/images.py shows the steps from files to batches.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from data_modules.batches import DataSpec, Episode, ImageBatch
    from data_modules.errors import DataError
    from data_modules.pairings import (
        DATASETS,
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
_LIGHT_MODULES = {
    "DataError": "errors",
    "DataSpec": "batches",
    "Episode": "batches",
    "ImageBatch": "batches",
    "Protocol": "protocol",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that reading a result does not wait for Lightning.
    if name not in __all__:
        raise AttributeError(f"module 'data_modules' has no attribute {name!r}")
    return getattr(import_module(f"data_modules.{_LIGHT_MODULES.get(name, 'pairings')}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]

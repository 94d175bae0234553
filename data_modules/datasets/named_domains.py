"""A public data set that is one archive of <domain>/<class>/<image>, with domains known by name."""

from pathlib import Path
from typing import Any, ClassVar

from data_modules.errors import DataNotFound
from data_modules.settings.base import absolute
from data_modules.settings.domains import DomainsDataModule
from data_modules.storage.downloading import Download, fetch
from data_modules.storage.files import child, locate, plain, subfolders
from data_modules.storage.index import FolderScan, ImageIndex
from data_modules.storage.layouts import scan_tree


class NamedDomainsDataModule(DomainsDataModule):
    """Finds the folder that holds all of its domains, however they are spelled.

    Args:
        root: The data set's folder, a folder above it, or its archive.
        image_size: The side of the square images, in pixels.
    """

    downloadable = "it"
    domain_names: ClassVar[tuple[str, ...]]
    archive: ClassVar[Download]

    def __init__(self, root: str = "data", image_size: int = 224, **kwargs: Any) -> None:
        super().__init__(image_size=image_size, **kwargs)
        self.root = absolute(root)

    def download(self, mirror: str | None = None) -> None:
        fetch([self.archive], self.root, mirror)

    def scan(self) -> ImageIndex:
        folder = locate(self.root, self.title, self._has_domains, self.title, self.cache_dir)
        if folder is None:
            raise DataNotFound(
                f"{self.title} was not found at {self.root}: no folder there holds {', '.join(self.domain_names)}. "
                "Set --data.root to its folder or archive."
            )
        scan = FolderScan()
        for domain in self.domain_names:
            scan_tree(child(folder, domain) or folder, scan, domain)
        return scan.index()

    def _has_domains(self, folder: Path) -> bool:
        return set(map(plain, self.domain_names)) <= {plain(path.name) for path in subfolders(folder)}

"""A public data set that is one archive of <domain>/<class>/<image>, with domains known by name."""

from pathlib import Path

from data_modules.datasets.base import DataSet
from data_modules.errors import DataNotFound
from data_modules.storage.downloading import Download, fetch
from data_modules.storage.files import absolute, child, locate, normalize_name, subfolders
from data_modules.storage.index import FolderScan, ImageIndex
from data_modules.storage.layouts import scan_tree


class NamedDomainsDataSet(DataSet):
    """Finds the folder at or below `root` that holds all of `domain_names`, in any spelling."""

    domain_names: tuple[str, ...]
    archive: Download

    def __init__(self, root: str) -> None:
        self.root = absolute(root)

    def download(self, cache_dir: Path, mirror: str | None) -> None:
        fetch([self.archive], self.root, mirror)

    def scan(self, cache_dir: Path) -> ImageIndex:
        folder = locate(self.root, self.title, self._has_domains, self.title, cache_dir)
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
        return set(map(normalize_name, self.domain_names)) <= {normalize_name(path.name) for path in subfolders(folder)}

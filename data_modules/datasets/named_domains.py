"""A public data set that is <domain>/<class>/<image> or parquet files, with domains known by name."""

from pathlib import Path

from data_modules.datasets.base import DataSet
from data_modules.errors import DataError, DataNotFound, truncated_list
from data_modules.storage.downloading import Download, fetch
from data_modules.storage.files import absolute, child, locate, normalize_name, subfolders
from data_modules.storage.hub import cached_copy, download_from_hub, is_hub_name
from data_modules.storage.index import FolderScan, ImageIndex
from data_modules.storage.layouts import scan_tree
from data_modules.storage.parquet import is_parquet, named_parquet_files, parquet_files, read_parquet
from data_modules.storage.tables import as_image_files


class NamedDomainsDataSet(DataSet):
    """Finds the folder at or below `root` that holds all of `domain_names`, in any spelling."""

    domain_names: tuple[str, ...]
    on_hub: str
    archive: Download

    def __init__(self, root: str) -> None:
        self.hub_name = root if is_hub_name(root) else None
        self.root = absolute(root)

    def download(self, cache_dir: Path, mirror: str | None) -> None:
        """From the Hub, or else the authors' archive. A mirror has the archive."""
        if mirror is None:
            try:
                return download_from_hub(self.on_hub, self.root / self.title)
            except DataError as error:
                print(f"{error}\nTrying the authors' archive.", flush=True)
        fetch([self.archive], self.root, mirror)

    def scan(self, cache_dir: Path) -> ImageIndex:
        if self.hub_name is not None:
            return self._scan_parquet(parquet_files(cached_copy(self.hub_name, cache_dir)), cache_dir)
        folder = (
            None if is_parquet(self.root) else locate(self.root, self.title, self._has_domains, self.title, cache_dir)
        )
        if folder is None:
            if files := named_parquet_files(self.root, self.title):
                return self._scan_parquet(files, cache_dir)
            raise DataNotFound(
                f"{self.title} was not found at {self.root}: no folder there holds {', '.join(self.domain_names)}. "
                "Set --data.root to its folder, archive or parquet files."
            )
        scan = FolderScan()
        for domain in self.domain_names:
            scan_tree(child(folder, domain) or folder, scan, domain)
        return scan.index()

    def _scan_parquet(self, files: list[Path], cache_dir: Path) -> ImageIndex:
        rows, names = read_parquet(files, cache_dir), {normalize_name(name): name for name in self.domain_names}
        if (found := {normalize_name(row.domain) for row in rows}) != names.keys():
            raise DataError(
                f"{files[0]} is not {self.title}, which has the domains {', '.join(self.domain_names)}. This has "
                f"{truncated_list(sorted(found)) or 'none'}. Set --data.root to another copy."
            )
        renamed = [row._replace(domain=names[normalize_name(row.domain)], split="") for row in rows]
        return ImageIndex.of(as_image_files(renamed))

    def _has_domains(self, folder: Path) -> bool:
        return set(map(normalize_name, self.domain_names)) <= {normalize_name(path.name) for path in subfolders(folder)}

"""The files of one run: where they are, which of them are the run's own, and the lock on them."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from data_modules.storage.stored_index import MARK, StoredIndex
from mnorm.config.files import dump_config, is_written_by_a_run, read_run_config
from mnorm.config.settings import Config
from mnorm.errors import ConfigError
from mnorm.writing import atomic_write, write_keeping, writing

if TYPE_CHECKING:  # it imports Lightning, which a report does not need
    from data_modules import DataModule

SCORE_COLUMNS = ("id", "correct", "total", "cross_entropy")
GROUP_COLUMN = "group"  # follows those, if images share groups
PREDICTION_COLUMNS = ("id", "path", "label", "prediction", "probability")


class RunFolder:
    """A run's folder. No file in it holds the folder's path, so it can be moved."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.best = path / "checkpoints" / "best.ckpt"
        self.last = path / "checkpoints" / "last.ckpt"
        self.images = path / "images.json"
        self.results = path / "results.json"
        self.scores = path / "scores.csv"
        self.predictions = path / "predictions.csv"
        self.mistakes = path / "mistakes.jpg"
        self._times_at_start = self._modification_times()

    @classmethod
    def create_in(cls, parent: Path) -> "RunFolder":
        """Creates the first free `version_N` in `parent`. Two runs that start together get different ones."""
        with writing(parent):
            parent.mkdir(parents=True, exist_ok=True)
            for number in itertools.count():
                try:
                    (parent / f"version_{number}").mkdir()
                except FileExistsError:
                    continue
                break
        return cls(parent / f"version_{number}")

    @classmethod
    def of_checkpoint(cls, checkpoint: Path) -> "RunFolder | None":
        """The run folder that contains this checkpoint, if there is one."""
        folder = cls(checkpoint.absolute().parent.parent)
        return folder if folder.last.parent == checkpoint.absolute().parent and folder.config.is_file() else None

    def is_own(self, path: Path) -> bool:
        """Whether the config or a file of the result is there, and was written by a run."""
        if not path.is_file():
            return False
        if path == self.config:
            return is_written_by_a_run(path)
        if path == self.images:
            with path.open("rb") as file:
                return MARK.encode() in file.read(100)
        if path == self.mistakes:
            return self.is_own(self.predictions)
        if path == self.results:  # a damaged one is known by its neighbour
            return b'"query_dependence"' in path.read_bytes() or self.is_own(self.scores)
        with path.open("rb") as file:
            header = file.readline(100).strip()
        known = [SCORE_COLUMNS, (*SCORE_COLUMNS, GROUP_COLUMN)] if path == self.scores else [PREDICTION_COLUMNS]
        return any(header == ",".join(columns).encode() for columns in known)

    def refuse_foreign_files(self, has_fixed_classes: bool) -> None:
        """Refuses a folder in which someone else's file has a name that the run will write."""
        by_image = (self.predictions, self.mistakes) if has_fixed_classes else ()
        for path in (self.config, self.images, self.results, self.scores, *by_image):
            if path.exists() and not self.is_own(path):
                raise ConfigError(f"A run would overwrite {path}. Rename it, or choose another --run_dir.")

    def write_images(self, data: "DataModule") -> None:
        if (stored := data.stored_index()) is not None:
            atomic_write(self.images, stored.as_bytes())

    def restore_images(self, data: "DataModule") -> None:
        """Makes `data` read and split the run's files as the run did."""
        if self.is_own(self.images):
            try:
                data.obey(StoredIndex.from_bytes(self.images.read_bytes()))
            except (ValueError, KeyError, TypeError) as error:
                raise ConfigError(
                    f"{self.images} is damaged, or from a newer mnorm. Copy it again, or delete it to have the images "
                    "read anew."
                ) from error

    def read_config(self) -> Config | None:
        return read_run_config(self.config) if self.is_own(self.config) else None

    def write_config(self, config: Config) -> None:
        """Writes config.yaml, unless it has these settings already. One that a user may have edited is set aside."""
        text = dump_config(config).encode()
        try:
            earlier = self.read_config()
        except ConfigError:
            earlier = None
        if earlier is None:
            write_keeping(self.config, text)
        elif earlier.with_precision_of(config).stored() != config.stored():
            has_same_experiment = config.changes_from(earlier).keys() <= {"trainer.max_steps"}
            is_unedited = has_same_experiment and dump_config(earlier).encode() == self.config.read_bytes()
            (atomic_write if is_unedited else write_keeping)(self.config, text)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out. The system frees the lock when the process ends, however it ends."""
        lock = lock_file(self.path / ".mnorm.lock")
        with writing(self.path):
            try:
                lock.acquire()
            except Timeout:
                raise ConfigError(
                    f"Another process is using {self.path}. Wait for it to end, or choose another --run_dir."
                ) from None
        try:
            if self._modification_times() != self._times_at_start:  # what was read before locking is out of date
                raise ConfigError(f"Another process wrote to {self.path} while this one was starting. Run it again.")
            yield
        finally:
            lock.release()

    def _modification_times(self) -> list[int]:
        files = (self.config, self.best, self.last, self.results)
        return [path.stat().st_mtime_ns if path.exists() else 0 for path in files]


def lock_file(path: Path) -> FileLock:
    """A lock that raises `Timeout` at once if it is taken. Creates its folder."""
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():  # locking may empty the file, which must not be a link's target
            path.unlink(missing_ok=True)
    return FileLock(path, blocking=False)

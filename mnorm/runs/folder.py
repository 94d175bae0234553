"""The files of one run, and the lock on them."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from mnorm.errors import ConfigError
from mnorm.writing import writing


def lock_file(path: Path) -> FileLock:
    """A lock that raises `Timeout` at once if it is taken. Creates its folder."""
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():  # locking may empty the file, which must not be a link's target
            path.unlink(missing_ok=True)
    return FileLock(path, blocking=False)


class RunFolder:
    """A run's folder. No file in it holds the folder's path, so it can be moved."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.best = path / "checkpoints" / "best.ckpt"
        self.last = path / "checkpoints" / "last.ckpt"
        self.callbacks_checkpoints = path / "checkpoints" / "callbacks"
        self.results = path / "results.json"
        self.scores = path / "scores.csv"
        self.predictions = path / "predictions.csv"
        self.mistakes = path / "mistakes.jpg"
        self._times_at_start = self._modification_times()

    def _modification_times(self) -> list[int]:
        files = (self.config, self.best, self.last, self.results)
        return [path.stat().st_mtime_ns if path.exists() else 0 for path in files]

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

    @classmethod
    def of_last_checkpoint(cls, checkpoint: Path) -> "RunFolder | None":
        """The run folder whose last.ckpt this is, if there is one."""
        folder = cls.of_checkpoint(checkpoint)
        return folder if folder and folder.last == checkpoint.absolute() else None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out. The system frees the lock when the process ends, however it ends."""
        lock = lock_file(self.path / ".lock")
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

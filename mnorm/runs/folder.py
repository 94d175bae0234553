"""The files of one run, and the only way in which they are written."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from mnorm.errors import ConfigError, RunError


class RunFolder:
    """A run's place on disk. Nothing in it refers to that place, so it can be moved."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.best = path / "checkpoints" / "best.ckpt"
        self.last = path / "checkpoints" / "last.ckpt"
        self.results = path / "results.json"
        self.scores = path / "scores.csv"
        self._first_seen = self._state()

    def _state(self) -> list[int]:
        files = (self.config, self.best, self.last, self.results)
        return [path.stat().st_mtime_ns if path.exists() else 0 for path in files]

    @classmethod
    def create_in(cls, home: Path) -> "RunFolder":
        """The first free `version_N` in `home`. Making it claims it, even against a run started with it."""
        with writing(home):
            home.mkdir(parents=True, exist_ok=True)
            for number in itertools.count():
                try:
                    (home / f"version_{number}").mkdir()
                except FileExistsError:
                    continue
                break
        return cls(home / f"version_{number}")

    @classmethod
    def holding(cls, checkpoint: Path) -> "RunFolder | None":
        """The run among whose checkpoints this one lies, if any."""
        folder = cls(checkpoint.absolute().parent.parent)
        return folder if folder.last.parent == checkpoint.absolute().parent and folder.config.is_file() else None

    @classmethod
    def ending_at(cls, checkpoint: Path) -> "RunFolder | None":
        """The run whose latest checkpoint this is, if it is one."""
        folder = cls.holding(checkpoint)
        return folder if folder and folder.last == checkpoint.absolute() else None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out. The system frees the lock when the process ends, however it ends."""
        lock = FileLock(self.path / ".lock", blocking=False)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise ConfigError(
                    f"Another process is using {self.path}. Wait for it to end, or choose another --run_dir."
                ) from None
        try:
            if self._state() != self._first_seen:  # what was read from it before the lock no longer holds
                raise ConfigError(f"Another process wrote to {self.path} while this one was starting. Run it again.")
            yield
        finally:
            lock.release()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failed write into the error that ends a run."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. Files saved earlier are whole. Free some space "
            "or fix the folder, then run the command again."
        ) from error


def atomic_write(path: Path, content: bytes | memoryview) -> None:
    """Replaces a file in one step: whatever happens, it is the old one or the new one, never a part."""
    partial = path.with_name(f".{path.name}.partial")  # beside it, since only there is a rename atomic
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

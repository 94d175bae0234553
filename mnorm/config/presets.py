"""Finds configs, presets and sweeps by name, and follows `extends`."""

from pathlib import Path
from typing import Any

from mnorm.config.files import read_config
from mnorm.config.settings import flatten
from mnorm.errors import ConfigError

_PACKAGE = Path(__file__).parents[1]
# A wheel has configs/ inside the package. A checkout has it beside the package.
PRESETS = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "configs"
SWEEPS = PRESETS / "sweeps"
SUPERSEDED = PRESETS / "superseded"  # a folder for each release, with its form of the presets that changed later


def presets(folder: Path = PRESETS) -> dict[str, Path]:
    return {path.name: path for path in sorted(folder.glob("*.yaml"))}


def earlier_releases() -> list[Path]:
    return sorted(SUPERSEDED.iterdir())


def as_released(preset: str, release: Path) -> Path | None:
    """The recipe that a preset had in that release, or None if it still has it."""
    # A preset that changed only after a later release is kept in that later release's folder.
    kept = (folder / preset for folder in earlier_releases() if folder >= release)
    return next((path for path in kept if path.is_file()), None)


def find_config(name: str | Path, exclude: Path | None = None) -> Path:
    """The file of that name, unless it is `exclude`, or else the preset."""
    if path := _file_or_shipped(str(name), PRESETS, exclude):
        return path
    raise ConfigError(f"--config {name} is neither a file nor a preset. The presets are: {', '.join(presets())}.")


def find_sweep(name: str | Path) -> Path:
    if path := _file_or_shipped(str(name), SWEEPS):
        return path
    raise ConfigError(f"{name} is neither a file nor a shipped sweep. Those are: {', '.join(presets(SWEEPS))}.")


def _file_or_shipped(name: str, folder: Path, exclude: Path | None = None) -> Path | None:
    if (path := Path(name).expanduser()).is_file() and not (exclude and path.samefile(exclude)):
        return path
    return _shipped(name, folder)


def _shipped(name: str, folder: Path) -> Path | None:
    return presets(folder).get(name.removeprefix("configs/").removeprefix("sweeps/").removesuffix(".yaml") + ".yaml")


def read_with_bases(path: Path) -> dict[Path, dict[str, Any]]:
    """The settings of `path` and of each file that it extends, the base first."""
    files = {path: read_config(path)}
    while (name := files[path].pop("extends", None)) is not None:
        beside = path.parent / Path(str(name)).expanduser()
        base = beside if beside.is_file() and not beside.samefile(path) else _shipped(str(name), PRESETS)
        if base is None:
            raise ConfigError(f"{path} extends {name}, which is neither a file beside it nor a preset. Name one.")
        if any(map(base.samefile, files)):
            raise ConfigError(f"{path} extends {name}, which leads back to it. Remove one `extends`.")
        path, files[base] = base, read_config(base)
    return dict(reversed(files.items()))


def written_settings(path: Path) -> dict[str, Any]:
    """What a config and its bases say, by dotted key, without defaults or checks. It does not import torch."""
    return {key: value for settings in read_with_bases(path).values() for key, value in flatten(settings).items()}

"""Finds and reads config files and presets."""

import re
from pathlib import Path
from typing import Any

import yaml

import mnorm
from mnorm.errors import ConfigError
from mnorm.formats import CONFIG_FORMAT, check_format

_PACKAGE = Path(mnorm.__file__).parent
# A wheel carries configs/ inside the package. A checkout has it beside the package.
PRESETS = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "configs"
SWEEPS = PRESETS / "sweeps"


def presets(folder: Path = PRESETS) -> dict[str, Path]:
    return {path.name: path for path in sorted(folder.glob("*.yaml"))}


def find_config(name: str, but: Path | None = None) -> Path:
    """A file other than `but`, or else the shipped preset of that name."""
    if path := _file_or_shipped(name, PRESETS, but):
        return path
    raise ConfigError(f"--config {name} is neither a file nor a preset. The presets are: {', '.join(presets())}.")


def find_sweep(name: str) -> Path:
    if path := _file_or_shipped(name, SWEEPS):
        return path
    raise ConfigError(f"{name} is neither a file nor a shipped sweep. Those are: {', '.join(presets(SWEEPS))}.")


def _file_or_shipped(name: str, folder: Path, but: Path | None = None) -> Path | None:
    if (path := Path(name).expanduser()).is_file() and not (but and path.samefile(but)):
        return path
    return presets(folder).get(name.removeprefix("configs/").removeprefix("sweeps/").removesuffix(".yaml") + ".yaml")


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where YAML would keep the later one in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-3 as text.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]+[eE][-+]?\d+$"), list("-+.0123456789"))


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = yaml.load(path.read_bytes(), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: {error.problem}. Mend the YAML there; indent with spaces.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{path} is not YAML text in UTF-8. Save it as such.") from error
    if not isinstance(config, dict):
        raise ConfigError(f"{path} holds no settings. `mnorm fit --config PRESET --print_config` shows some.")
    for section in ("model", "data", "trainer"):
        if not isinstance(config.get(section), dict | None):
            raise ConfigError(f"In {path}, {section} must hold indented `key: value` lines, without dashes.")
    check_format(path, config.pop("format_version", CONFIG_FORMAT), CONFIG_FORMAT)
    # A section may be empty, but `model.pretrained: null` is a setting.
    return {key: value for key, value in config.items() if value is not None or "." in str(key)}


def read_value(text: str) -> Any:
    """A flag's value, typed as it would be in a file."""
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{text} is neither a value nor a list such as [1,5].") from error


def is_written_by_a_run(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(b"format_version:")


def dump_config(config: dict[str, Any]) -> str:
    return yaml.safe_dump({"format_version": CONFIG_FORMAT} | config, sort_keys=False, allow_unicode=True)

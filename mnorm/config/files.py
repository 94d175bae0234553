"""Reads and writes the YAML of configs and sweeps."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from mnorm.config.settings import SECTIONS, Config
from mnorm.errors import ConfigError
from mnorm.formats import CONFIG_FORMAT, check_format


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key. Plain YAML would silently keep the later one."""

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
    """The settings in one file, without those of a file that it extends."""
    try:
        config = yaml.load(path.read_bytes(), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: {error.problem}. Fix the YAML there; indent with spaces.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{path} is not YAML text in UTF-8. Save it as UTF-8.") from error
    if not isinstance(config, dict):
        raise ConfigError(f"{path} holds no settings. `mnorm fit --config PRESET --print_config` shows some.")
    for section in SECTIONS:
        if not isinstance(config.get(section), Mapping | None):
            raise ConfigError(f"In {path}, {section} must hold indented `key: value` lines, without dashes.")
    check_format(path, config.pop("format_version", CONFIG_FORMAT), CONFIG_FORMAT)
    # A section may be empty, but `model.pretrained: null` is a setting.
    return {key: value for key, value in config.items() if value is not None or "." in str(key)}


def read_value(text: str) -> Any:
    """A flag's value, with the type that it would have in a file."""
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{text} is neither a value nor a list such as [1,5].") from error


def is_written_by_a_run(path: Path) -> bool:
    return path.name == "config.yaml" and path.is_file() and path.read_bytes().startswith(b"format_version:")


def dump_config(config: Config) -> str:
    return yaml.safe_dump({"format_version": CONFIG_FORMAT} | config.as_dict(), sort_keys=False, allow_unicode=True)

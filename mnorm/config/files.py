"""Reads and writes the YAML of configs and sweeps."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from mnorm.config.settings import SECTIONS, Config
from mnorm.config.yaml_limits import MOST_CHARACTERS, check_yaml_size
from mnorm.errors import ConfigError
from mnorm.formats import CONFIG_FORMAT, check_format

# The settings whose values are names that a user chose for folders and files.
NAME_KEYS = ("data.target", "data.sources", "data.root", "data.lists", "data.cache_dir")
QUOTE_IT = "Put quotes around a name that YAML would read as a number, a date, or yes or no, as in 'no'."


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
    with path.open("rb") as file:
        text = file.read(MOST_CHARACTERS + 1)
    check_yaml_size(text, path)
    try:
        config = yaml.load(text, _Loader)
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
    check_yaml_size(text, "A flag's value")
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{text} is neither a value nor a list such as [1,5].") from error


def refuse_unquoted_names(settings: Mapping[str, Any], prefix: str = "") -> None:
    """YAML reads no, off and false alike, so the name cannot be recovered."""
    for key in NAME_KEYS:
        value = settings.get(key)
        for name in value if isinstance(value, list) else [value]:
            if isinstance(name, bool):
                raise ConfigError(f"{prefix}{key} takes names, and one was read as {name}. {QUOTE_IT}")


def is_written_by_a_run(path: Path) -> bool:
    return path.name == "config.yaml" and path.is_file() and path.read_bytes().startswith(b"format_version:")


def dump_config(config: Config, allow_unicode: bool = True) -> str:
    settings = {"format_version": CONFIG_FORMAT} | config.as_dict()
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=allow_unicode)

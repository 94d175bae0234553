"""The YAML of configs and sweeps: finds a file or a preset, reads it with its bases, and writes a run's config."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from mnorm.config.settings import SECTIONS, Config, flatten
from mnorm.errors import LIMITS, ConfigError, check_limit
from mnorm.migrations import FORMAT, migrate_config, migrate_run_config

PathLike = str | os.PathLike[str]

_PACKAGE = Path(__file__).parents[1]
# A wheel has configs/ inside the package. A checkout has it beside the package.
PRESETS = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "configs"
SWEEPS = PRESETS / "sweeps"

# Keys whose values are text, although YAML would read `no`, `2019` or `10:00:00:00` as something else.
TEXT_KEY = re.compile(
    r"(.*\.)?(data\.(target|sources|root|lists|cache_dir|ignore|encoding|columns|split_names)|max_time)(\..*)?"
)


def presets(folder: Path = PRESETS) -> dict[str, Path]:
    return {path.name: path for path in sorted(folder.glob("*.yaml"))}


def find_config(name: str | Path, exclude: Path | None = None) -> Path:
    """The file of that name, unless it is `exclude`, or else the preset."""
    if path := _find(str(name), Path(), PRESETS, exclude):
        return path
    raise ConfigError(f"--config {name} is neither a file nor a preset. `mnorm list presets` shows them.")


def find_sweep(name: str | Path) -> Path:
    if path := _find(str(name), Path(), SWEEPS):
        return path
    raise ConfigError(f"{name} is neither a file nor a shipped sweep. `mnorm list sweeps` shows them.")


def _find(name: str, folder: Path, shipped: Path, exclude: Path | None = None) -> Path | None:
    path = folder / Path(name).expanduser()
    if path.is_file() and not (exclude and path.samefile(exclude)):
        return path
    return presets(shipped).get(name.removeprefix("configs/").removeprefix("sweeps/").removesuffix(".yaml") + ".yaml")


def read_with_bases(path: Path, shipped: Path | None = None) -> dict[Path, dict[str, Any]]:
    """The settings of `path` and of each file that it `extends`, the base first."""
    files = {path: read_config(path)}
    while (name := files[path].pop("extends", None)) is not None:
        base = _find(str(name), path.parent, shipped or PRESETS, exclude=path)
        if base is None:
            raise ConfigError(f"{path} extends {name}, which is neither a file beside it nor a preset. Name one.")
        if any(map(base.samefile, files)):
            raise ConfigError(f"{path} extends {name}, which leads back to it. Remove one `extends`.")
        path, files[base] = base, read_config(base)
    return dict(reversed(files.items()))


def written_settings(path: Path) -> dict[str, Any]:
    """What a config and its bases say, by dotted key, without defaults or checks."""
    return {key: value for settings in read_with_bases(path).values() for key, value in flatten(settings).items()}


def read_config(path: Path) -> dict[str, Any]:
    """The settings in one file, without those of a file that it extends."""
    return migrate_config(_read(path), path)


def read_run_config(path: Path) -> Config:
    """The config.yaml of a started run."""
    try:
        return Config.from_dict(migrate_run_config(_read(path), path))
    except KeyError as error:
        raise ConfigError(f"{path} has no {error}. Restore the file, or choose another --run_dir.") from error


def is_written_by_a_run(path: Path) -> bool:
    return path.name == "config.yaml" and path.is_file() and path.read_bytes().startswith(b"format_version:")


def dump_config(config: Config, allow_unicode: bool = True) -> str:
    return yaml.safe_dump({"format_version": FORMAT} | config.as_dict(), sort_keys=False, allow_unicode=allow_unicode)


def read_value(text: str, key: str = "") -> Any:
    """A flag's value, as the same key would have it in a file."""
    if TEXT_KEY.fullmatch(key) and text != "null" and not text.startswith(("[", "{")):
        return text
    try:
        return _load(text, "A flag's value", key)
    except yaml.YAMLError as error:
        raise ConfigError(f"{text} is neither a value nor a list such as [1,5].") from error


def _read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = file.read(4 * LIMITS["characters in a config"] + 1)
    try:
        config = _load(content, path)
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{path} is not text in UTF-8 or UTF-16. Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: {error.problem}. Fix the YAML there.") from error
    if not isinstance(config, dict):
        raise ConfigError(f"{path} holds no settings. `mnorm fit --config PRESET --print_config` shows some.")
    for section in SECTIONS:
        if not isinstance(config.get(section), Mapping | None):
            raise ConfigError(f"In {path}, {section} must hold indented `key: value` lines, without dashes.")
    # A section may be empty, but `model.pretrained: null` is a setting.
    return {str(key): value for key, value in config.items() if value is not None or "." in str(key)}


class _Loader(yaml.SafeLoader):
    """Reads 1e-3 as a number, and a date as text."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _load(text: str | bytes, source: object, key: str = "") -> Any:
    check_yaml_size(text, source)
    loader = _Loader(text)
    if (root := loader.get_single_node()) is None:
        return None
    for name, node in _walk(root, key):
        if isinstance(node, yaml.ScalarNode) and TEXT_KEY.fullmatch(name) and not node.tag.endswith(":null"):
            node.tag = loader.DEFAULT_SCALAR_TAG
    try:
        return loader.construct_document(root)
    except ValueError as error:  # such as 0x_
        raise yaml.MarkedYAMLError(problem=str(error)) from error


def _walk(node: yaml.Node, key: str) -> Iterator[tuple[str, yaml.Node]]:
    """Each value with its dotted key. Refuses a repeated key, of which plain YAML would silently keep the later."""
    _refuse_no_break_space(node)
    yield key, node
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _walk(item, key)
    elif isinstance(node, yaml.MappingNode):
        seen = set()
        for name, value in node.value:
            _refuse_no_break_space(name)
            if str(name.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{name.value} is set twice", problem_mark=name.start_mark)
            seen.add(str(name.value))
            if isinstance(name, yaml.ScalarNode) and name.value != "<<":  # a key is text, even `no`
                name.tag = _Loader.DEFAULT_SCALAR_TAG
            yield from _walk(value, f"{key}.{name.value}")


def _refuse_no_break_space(node: yaml.Node) -> None:
    """Text that was copied from a web page has them. YAML would take them for part of a word."""
    if isinstance(node, yaml.ScalarNode) and not node.style and re.search(r"(^|[:,])\xa0", node.value):
        raise yaml.MarkedYAMLError(problem="there is a no-break space, not a space", problem_mark=node.start_mark)


def check_yaml_size(text: str | bytes, source: object) -> None:
    """Counts each alias in full, without expanding it. A syntax error is left to whoever reads the text."""
    check_limit(str(source), len(text), "characters in a config")
    size = 0
    anchors: dict[str | None, tuple[int, int] | None] = {}  # the size and height of each, or None while it is open
    around: list[list[Any]] = []  # for each open list or mapping: its anchor, the size before it, and its height
    try:
        for event in yaml.parse(text, yaml.SafeLoader):
            height = 0
            if isinstance(event, yaml.CollectionStartEvent):
                around.append([event.anchor, size, 1])
                anchors[event.anchor], size = None, size + 1
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, size_before, height = around.pop()
                anchors[anchor] = (size - size_before, height)
            elif isinstance(event, yaml.ScalarEvent):
                anchors[event.anchor], size = (len(event.value) + 1, 0), size + len(event.value) + 1
            elif isinstance(event, yaml.AliasEvent):
                if (named := anchors.get(event.anchor, (0, 0))) is None:
                    raise ConfigError(f"In {source}, *{event.anchor} is inside what it stands for. Remove the alias.")
                size, height = size + named[0], named[1]
            if around:
                around[-1][2] = max(around[-1][2], height + 1)
            check_limit(str(source), len(around) + height, "levels of nesting in a config")
            check_limit(str(source), size, "characters in a config")
    except yaml.YAMLError:
        return

"""Refuses YAML that is small to write, but would take too much time, memory or stack to read."""

from typing import Any

import yaml

from mnorm.errors import ConfigError

MOST_CHARACTERS = 250_000  # with every alias written out. A shipped config has under 2,000
DEEPEST = 32


def check_yaml_size(text: str | bytes, source: object) -> None:
    """Counts on the parser's events, so nothing is expanded. A syntax error is left to whoever reads the text."""
    too_large = ConfigError(
        f"{source} has more than {MOST_CHARACTERS:,} characters, counting each alias in full. Make it shorter."
    )
    if len(text) > MOST_CHARACTERS:
        raise too_large
    size = 0
    anchors: dict[str | None, tuple[int, int] | None] = {}  # the size and height of each, or None while it is open
    around: list[list[Any]] = []  # for each open list or mapping: its anchor, the size before it, and its height
    for event in _events(text):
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
                raise ConfigError(f"In {source}, the alias *{event.anchor} is inside what it stands for. Remove it.")
            size, height = size + named[0], named[1]
        if around:
            around[-1][2] = max(around[-1][2], height + 1)
        if len(around) + height > DEEPEST:
            raise ConfigError(f"{source} is nested more than {DEEPEST} levels deep. Make it flatter.")
        if size > MOST_CHARACTERS:
            raise too_large


def check_texts_in(value: Any, source: object) -> None:
    """jsonargparse reads a flag's value as YAML, and a setting that is text as well."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            check_texts_in(item, source)
    elif isinstance(value, str) and (len(value) > DEEPEST or "*" in value):
        check_yaml_size(value.partition("=")[2] if value.startswith("--") else value, source)


def _events(text: str | bytes) -> Any:
    try:
        yield from yaml.parse(text, yaml.SafeLoader)
    except (yaml.YAMLError, ValueError):
        return

"""How a test reads files other than its run's: by today's rules, and by the run's answers only where those fit."""

from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from data_modules import DataError, Protocol
from data_modules.settings.images import ImageDataModule
from data_modules.storage.options import RULES_VERSION, ReadingOptions
from mnorm.config.parser import ParsedConfig
from mnorm.config.settings import Config


def with_own_reading(parsed: ParsedConfig, saved: Config, trained_on: Protocol) -> ParsedConfig:
    """`parsed` is the run's config, `saved`, with the changes that the test asks for. Those always hold."""
    if "literal" not in parsed.config.data or not parsed.config.has_other_data_path(saved):
        return parsed
    if parsed.config.data["rules_version"] < RULES_VERSION:
        with suppress(DataError):
            if parsed.components.build_data(parsed.config).protocol().fingerprint == trained_on.fingerprint:
                return parsed  # the run's own files, which have moved
        parsed = _with_data(parsed, {"rules_version": RULES_VERSION})

    data, given = parsed.config.data, parsed.request.latest()
    of_the_test = {key: data.get(key) if f"data.{key}" in given else None for key in ("levels", "subfolders")}
    columns = {role: name for role, name in (data.get("columns") or {}).items() if f"data.columns.{role}" in given}
    without_the_runs = _with_data(parsed, of_the_test | {"columns": columns or None})
    return parsed if without_the_runs.config == parsed.config or _is_readable(parsed) else without_the_runs


def reads_otherwise(config: Config, saved: Config) -> bool:
    return any(config.data.get(option.name) != saved.data.get(option.name) for option in fields(ReadingOptions))


def _is_readable(parsed: ParsedConfig) -> bool:
    data = parsed.components.build_data(parsed.config)
    with suppress(DataError):
        return not isinstance(data, ImageDataModule) or bool(data.scanned.names)
    return False


def _with_data(parsed: ParsedConfig, changes: dict[str, Any]) -> ParsedConfig:
    known = {key: value for key, value in changes.items() if key in parsed.config.data}
    return replace(parsed, config=replace(parsed.config, data=parsed.config.data | known))

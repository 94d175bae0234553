"""Errors whose message is all that a user needs, and the checks that raise them."""

import math
from collections.abc import Collection
from typing import Any


class ConfigError(ValueError):
    """A setting, or a file that it names, cannot be used."""


class RunError(RuntimeError):
    """A run cannot go on."""


def check_choice(key: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ConfigError(f"{key} is {value!r}, which is unknown. Choose one of: {', '.join(choices)}.")


def check_count(key: str, value: Any, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise ConfigError(f"{key} must be a whole number of at least {minimum}, not {value!r}.")


def check_number(key: str, value: Any, minimum: float = 0, maximum: float = math.inf) -> None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
    if not is_number or not minimum <= value <= maximum:
        bounds = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise ConfigError(f"{key} must be a finite number {bounds}, not {value!r}.")


def first_line(error: BaseException) -> str:
    """The gist of a library's error, short enough to quote in a message of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]

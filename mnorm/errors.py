"""Errors whose message is all that a user needs, and the checks that raise them."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any


class ConfigError(ValueError):
    """A setting, or a file that it names, cannot be used."""


class RunError(RuntimeError):
    """A run failed, for example because a file could not be written or the loss is not finite."""


class Diverged(RunError):
    """The loss, the weights or the outputs of a run are not finite."""


class Stopped(Exception):
    """SIGTERM, Ctrl-C or `trainer.max_time` stopped the work. Calling the function again resumes it.

    Attributes:
        status: The command's exit status: 143, 130 or 124.
        step: The step that was saved, if training was stopped.
        run_dir: The folder of the run that `fit` was working on.
    """

    def __init__(self, status: int, step: int | None = None, run_dir: Path | None = None) -> None:
        super().__init__(status, step, run_dir)
        self.status = status
        self.step = step
        self.run_dir = run_dir

    def __str__(self) -> str:
        return "Stopped before the end." if self.step is None else f"Stopped and saved at step {self.step}."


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
    """The start of a library's error, short enough to quote in our own message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


def one_line(error: BaseException | str) -> str:
    """A library's whole message, for those that put the fix in a later line."""
    return " ".join(str(error).split())[:600] or type(error).__name__


# Ceilings on settings, so that a typing error gets a message and does not exhaust the memory.
LIMITS = {
    "characters in a config": 250_000,
    "levels of nesting in a config": 32,
    "hidden units": 4096,
    "filters": 2048,
    "source domains": 10_000,
    "samples": 100_000,
    "inner steps": 10_000,
    "probe images": 1_000_000,
    "runs and tests in a sweep": 100_000,
}


def check_limit(key: str, value: float, limit: str) -> None:
    if value > LIMITS[limit]:
        raise ConfigError(f"{key} exceeds the limit of {LIMITS[limit]:,} {limit}. Make it smaller.")

"""A sweep's `search`: the space of settings, and the values of each trial, drawn by Optuna.

There is no database. A trial's values follow from the seeds, its number and the earlier trials' validation scores, so
a search gives the same trials however it is cut, extended or spread over jobs.
"""

import hashlib
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from mnorm.algorithms import ALGORITHMS
from mnorm.config.settings import SECTIONS, is_plugin
from mnorm.errors import ConfigError, check_choice, check_count
from mnorm.norms import CHOICES

SAMPLERS = ("random", "tpe")
RANGES = ("log", "uniform", "int")
RANDOM_TRIALS = 5  # before tpe begins to learn from the scores
DIGITS = 3  # of a drawn number, so that it can be printed and typed again

Space = dict[str, Any]  # by dotted key: a list of choices, or a range such as {"log": [1e-5, 1e-3]}
Trial = tuple[dict[str, Any], float | None]  # its values, and its validation score unless it diverged


@dataclass(frozen=True)
class Search:
    """The section `search` of a sweep file.

    Attributes:
        trials: For each cell.
        by_norm: What each norm adds to `space`, or changes in it.
        by_algorithm: The same for each algorithm.
    """

    trials: int
    space: Space
    by_norm: dict[str, Space]
    by_algorithm: dict[str, Space]
    sampler: str
    seed: int

    @classmethod
    def read(cls, section: Any) -> "Search":
        if not isinstance(section, Mapping) or not section.keys() <= cls.__annotations__.keys():
            raise ConfigError(f"search holds these keys: {', '.join(cls.__annotations__)}.")
        search = cls(
            trials=section.get("trials", 0),
            space=_read_space(section.get("space") or {}),
            by_norm=_read_spaces(section, "by_norm", CHOICES),
            by_algorithm=_read_spaces(section, "by_algorithm", ALGORITHMS),
            sampler=section.get("sampler", "random"),
            seed=section.get("seed", 0),
        )
        check_count("search.trials", search.trials)
        check_count("search.seed", search.seed, minimum=0)
        check_choice("search.sampler", search.sampler, SAMPLERS)
        return search

    @property
    def keys(self) -> set[str]:
        return {key for space in (self.space, *self.by_norm.values(), *self.by_algorithm.values()) for key in space}

    def space_for(self, algorithm: str, norm: str, fixed: Collection[str]) -> Space:
        """A setting that an axis or a flag has `fixed` is not searched, so that an ablation stays one."""
        merged = self.space | self.by_algorithm.get(algorithm, {}) | self.by_norm.get(norm, {})
        space = {key: values for key, values in merged.items() if key not in fixed}
        if not space:
            raise ConfigError(f"There is nothing to search for {norm}. Add a setting to search.space.")
        return space

    def needs_scores(self, number: int) -> bool:
        """Whether this trial can be drawn only when all earlier ones of its cell have ended."""
        return self.sampler == "tpe" and number >= RANDOM_TRIALS

    def draw(self, space: Space, run_seed: int, number: int, earlier: Sequence[Trial]) -> dict[str, Any]:
        """The values of a trial. It repeats none of the `earlier` ones while other values are left."""
        tried = [values for values, _ in earlier]
        if self.needs_scores(number):
            tpe = optuna.samplers.TPESampler(n_startup_trials=1, seed=_seed(self.seed, run_seed, number))
            values = _ask(tpe, space, earlier)
        else:
            values = _at_random(space, self.seed, run_seed, number)
        different = {repr(sorted(values.items())) for values in tried}
        attempt = 0
        while values in tried and len(different) < math.prod(map(_count_of_values, space.values())):
            attempt += 1
            values = _at_random(space, self.seed, run_seed, number, attempt)
        return values


def _at_random(space: Space, *seed_parts: int) -> dict[str, Any]:
    """Each setting has its own random stream, so all norms try the same values of those that they share."""
    values: dict[str, Any] = {}
    for key in space:
        values |= _ask(optuna.samplers.RandomSampler(_seed(*seed_parts, key)), {key: space[key]}, [])
    return values


def _count_of_values(values: Any) -> int:
    """How many different ones a setting can take, as far as that is certain."""
    if isinstance(values, list):
        return sum(value not in values[:place] for place, value in enumerate(values))
    ((kind, (low, high)),) = values.items()
    if kind == "int":
        return int(high - low + 1)
    return len({_as_setting(low + (high - low) * step / 100, values) for step in range(1, 100)})


def _read_spaces(section: Mapping[str, Any], key: str, built_in: Collection[str]) -> dict[str, Space]:
    if not isinstance(spaces := section.get(key) or {}, Mapping):
        raise ConfigError(f"search.{key} holds a space under each name.")
    for name in (name for name in spaces if not is_plugin(name)):
        check_choice(f"A name in search.{key}", name, built_in)
    return {name: _read_space(space) for name, space in spaces.items()}


def _read_space(nested: Any, prefix: str = "") -> Space:
    if not isinstance(nested, Mapping):
        raise ConfigError("A search's space holds lines such as `model.lr: {log: [1e-5, 1e-3]}`.")
    space: Space = {}
    for name, values in nested.items():
        key = f"{prefix}{name}"
        if isinstance(values, Mapping) and values.keys().isdisjoint(RANGES):
            space |= _read_space(values, f"{key}.")
            continue
        if key.partition(".")[0] not in SECTIONS or key in ("model.norm", "data.target"):
            raise ConfigError(f"{key} cannot be searched. Put it in the grid, or name a setting such as model.lr.")
        try:
            _distribution(values)
        except (ValueError, TypeError, AttributeError, KeyError) as error:
            raise ConfigError(
                f"In search, {key} is {values!r}. Give a list of choices, or one of log, uniform and int with "
                "[low, high], such as {log: [1e-5, 1e-3]}. A log range must be above 0."
            ) from error
        space[key] = values
    return space


def _distribution(values: Any) -> BaseDistribution:
    if isinstance(values, list):
        return CategoricalDistribution(range(len(values)))  # by place, since a choice may be a list
    ((kind, (low, high)),) = values.items()
    if not abs(high - low) < float("inf") or (kind == "int" and (low % 1 or high % 1)):
        raise ValueError
    return IntDistribution(low, high) if kind == "int" else FloatDistribution(low, high, log=kind == "log")


def _ask(sampler: optuna.samplers.BaseSampler, space: Space, earlier: Sequence[Trial]) -> dict[str, Any]:
    distributions = {key: _distribution(space[key]) for key in sorted(space)}
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)  # it announces each study
    study = optuna.create_study(sampler=sampler, direction="maximize")
    optuna.logging.set_verbosity(verbosity)
    for values, score in earlier:
        drawn = {key: space[key].index(v) if isinstance(space[key], list) else v for key, v in values.items()}
        study.add_trial(optuna.create_trial(params=drawn, distributions=distributions, value=score or 0.0))
    return {key: _as_setting(drawn, space[key]) for key, drawn in study.ask(distributions).params.items()}


def _as_setting(drawn: Any, values: Any) -> Any:
    if isinstance(values, list):
        return values[drawn]
    ((low, high),) = values.values()
    return drawn if "int" in values else min(max(float(f"{drawn:.{DIGITS}g}"), low), high)


def _seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4])

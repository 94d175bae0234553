"""Chooses each method's settings by one of DomainBed's rules (Gulrajani and Lopez-Paz, ICLR 2021, section 3.1).

As there, each target and each seed has a choice of its own, and a tie goes to the later candidate.
"""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from data_modules.errors import truncated_list
from mnorm.errors import ConfigError
from mnorm.reports.records import Choice, Record
from mnorm.reports.tables import CIRCUMSTANCES, differing_keys, grouped

SELECTED = "selected"  # stands for the value of a setting that the rule chose
Candidate = list[Record]  # the evaluations with one set of settings: on validation data, on the test, and repeats
Folds = dict[str, list[Record]]  # every test of a domain, by `_experiment`


class Rule(NamedTuple):
    """`title` goes into every table's title. `score` is None for a candidate that lacks what the rule needs."""

    title: str
    description: str
    score: Callable[[Candidate, Folds], float | None]


def _on_sources(candidate: Candidate, folds: Folds) -> float | None:
    return _mean([record.result.val_accuracy for record in candidate])


def _on_left_out_sources(candidate: Candidate, folds: Folds) -> float | None:
    return _mean([_mean([fold.result.score for fold in of_seed]) for of_seed in _folds_of(candidate[0], folds)])


def _on_target(candidate: Candidate, folds: Folds) -> float | None:
    return _mean([record.result.score for record in candidate if record.result.split == "test"])


RULES = {
    "source_validation": Rule(
        "selected by source validation",
        "accuracy on the validation classes or the source domains' validation images",
        _on_sources,
    ),
    "leave_one_out": Rule(
        "selected by leaving one source out",
        "mean accuracy on each source, of a model trained on the other sources",
        _on_left_out_sources,
    ),
    "oracle": Rule(
        "ORACLE: selected on the test set",
        "accuracy on the test set itself, so these accuracies are optimistic and no valid result",
        _on_target,
    ),
}


def select(records: list[Record], rule: str) -> tuple[list[Record], list[str]]:
    """The tests of the chosen candidates, and a note on each kind of run that had to be left out."""
    tests = [record for record in records if record.result.split == "test" and record.protocol.target is not None]
    folds = grouped(tests, lambda r: _experiment(r, r.protocol.sources or [], r.protocol.target))
    served = (
        {fold for r in records for of_seed in _folds_of(r, folds) for fold in of_seed}
        if rule == "leave_one_out"
        else ()
    )
    contestants = [record for record in records if "fold" not in record.axes and record not in served]

    chosen: list[Record] = []
    unscored: list[Record] = []
    untested: list[Record] = []
    for of_method in grouped(contestants, _method).values():
        keys = [key for key in differing_keys(of_method) if key not in CIRCUMSTANCES]
        for contest in grouped(of_method, lambda r: _as_key(r.protocol.test_set(), r.seed)).values():
            latest_first = sorted(contest, key=_folder_order, reverse=True)
            candidates = grouped(latest_first, lambda record: _as_key(record.settings)).values()
            scores = [RULES[rule].score(candidate, folds) for candidate in candidates]
            unscored += [its_runs[0] for its_runs, score in zip(candidates, scores, strict=True) if score is None]
            if scored := [
                (score, its_runs) for its_runs, score in zip(candidates, scores, strict=True) if score is not None
            ]:
                score, best = max(scored, key=lambda pair: pair[0])
                values = best[0].result.config.flat() | best[0].settings
                choice = Choice({key: values.get(key) for key in keys}, score, len(scored))
                settings = best[0].settings | dict.fromkeys(keys, SELECTED)
                tested = [replace(r, settings=settings, choice=choice) for r in best if r.result.split == "test"]
                chosen += tested
                untested += [] if tested else best[:1]

    fix = f"`mnorm sweep FILE --select {rule}` runs what is missing"
    problems = {"candidate(s) have no score by this rule": unscored, "chosen run(s) have no test": untested}
    notes = [
        f"{len(affected)} {what}: {truncated_list(r.folder for r in affected)}"
        for what, affected in problems.items()
        if affected
    ]
    # A search tests only its own choice, so an oracle among the tested runs would be that choice again.
    if not chosen or (rule == "oracle" and unscored):
        raise ConfigError(f"--select {rule} needs more runs. {'. '.join(notes)}. {fix}.")
    return chosen, [f"Left out, since {note}. {fix}." for note in notes]


def _method(record: Record) -> str:
    """Equal for the runs among which to choose, and for those of other targets and seeds.

    A method is a norm with a sweep's named options. In a search, each cell of the grid is one. What a further test
    changes is no candidate's setting either.
    """
    config, axes = record.result.config, record.axes if "trial" in record.axes else {}
    keys = [key for key in record.settings if axes.keys() & key.split(".")]
    fixed = {key: record.settings.get(key) for key in [*keys, *record.result.trained_with]}
    data = (config.dataset, record.protocol.fingerprint)
    return _as_key(data, config.algorithm, config.norm, record.options, fixed)


def _folds_of(record: Record, folds: Folds) -> list[list[Record]]:
    """For each of its sources, the runs that were trained like this one without that source, and tested on it."""
    sources = record.protocol.sources or []
    return [folds.get(_experiment(record, [s for s in sources if s != source], source), []) for source in sources]


def _experiment(record: Record, sources: list[str], target: str | None) -> str:
    config, protocol = record.result.config, record.protocol
    episodes = (protocol.ways, protocol.shots, protocol.queries, protocol.eval_seed)
    model = record.settings | {"algorithm": config.algorithm, "seed": record.seed} | dict.fromkeys(CIRCUMSTANCES)
    return _as_key(protocol.fingerprint, episodes, model, sorted(sources), target)


def _mean(scores: list[float | None]) -> float | None:
    known = [score for score in scores if score is not None]
    return fmean(known) if known and len(known) == len(scores) else None


def _folder_order(record: Record) -> list[Any]:
    """trial=9 comes before trial=10."""
    return [int(part) if number % 2 else part for number, part in enumerate(re.split(r"(\d+)", str(record.folder)))]


def _as_key(*values: Any) -> str:
    return json.dumps(values, sort_keys=True)

"""Sorts records into tables: a column for each test set, and a row for each kind of model."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from mnorm.analysis.comparison import BySeed
from mnorm.config.roles import setting
from mnorm.norms.core.factory import CHOICES
from mnorm.reports.records import Record

Key = TypeVar("Key", bound=Hashable)
LONGEST_NAME = 32  # characters
PRECISION = "trainer.precision"


@dataclass
class Table:
    """The records of one algorithm on one copy of a data set.

    Attributes:
        cells: By row and column, one record for each seed.
        row_keys: The settings in which the rows differ.
        has_mean: Whether the columns differ in nothing but the target domain or source, and the precision.
    """

    title: str
    rows: list[str]
    columns: list[str]
    cells: dict[tuple[str, str], list[Record]]
    row_keys: list[str]
    has_mean: bool

    @property
    def records(self) -> list[Record]:
        return [record for cell in self.cells.values() for record in cell]

    @property
    def columns_and_mean(self) -> list[str]:
        return [*self.columns, *["Mean"] * self.has_mean]

    def in_row(self, row: str) -> list[Record]:
        return [record for column in self.columns for record in self.cells.get((row, column), [])]

    def in_column(self, column: str) -> dict[str, list[Record]]:
        return {row: self.cells[row, column] for row in self.rows if (row, column) in self.cells}

    def evaluations(self) -> Iterator[tuple[str, dict[str, list[Record]]]]:
        """Each column's title and cells, with Meta-Dataset's sources as one, since they come from the same runs."""
        seen = set()
        for column in self.columns:
            cells = self.in_column(column)
            records = [record for cell in cells.values() for record in cell]
            if (folders := frozenset(record.folder for record in records)) not in seen:
                seen.add(folders)
                yield "all sources" if records[0].source else column, cells

    def runs(self, records: Iterable[Record] | None = None) -> list[Record]:
        """The table's records, or those given, with each mean of repeats replaced by its runs."""
        return [run for record in records or self.records for run in record.repeats or [record]]

    def scores(self, row: str, column: str) -> BySeed:
        return {record.seed: record.scores for record in self.cells.get((row, column), [])}

    def label(self, record: Record, without: Collection[str] = ()) -> str:
        """Its norm, and the settings in which it differs from the other rows."""
        return _label(record, [key for key in self.row_keys if key not in without])

    @cached_property
    def short_names(self) -> dict[str, str]:
        """For figures: each row's norm with what tells it from that norm's other rows, or a number if that is long."""
        names: dict[str, str] = {}
        for norm, firsts in grouped((self.in_row(row)[0] for row in self.rows), lambda record: record.norm).items():
            keys = [key for key in self.row_keys if len(_values(firsts, key)) > 1]
            texts = [_label(record, keys) for record in firsts]
            if len(texts) > 1 and max(map(len, texts)) > LONGEST_NAME:
                texts = [f"{norm} #{number + 1}" for number in range(len(texts))]
            names |= dict(zip(map(self.label, firsts), texts, strict=True))
        return names


def grouped(records: Iterable[Record], key: Callable[[Record], Key]) -> dict[Key, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return dict(groups)


def value_text(value: Any) -> str:
    text = "+".join(map(str, value)) if isinstance(value, list) else str(value)
    return text.removesuffix(".0") if isinstance(value, float) else text


def setting_text(key: str, value: Any) -> str:
    return f"{key.rpartition('.')[2]}={value_text(value)}"


def build_tables(records: list[Record], pool_precisions: bool = False) -> list[Table]:
    by_data = grouped(records, lambda record: (_title(record), record.protocol.fingerprint))
    titles = [title for title, _ in by_data]
    return [
        _table(title if titles.count(title) == 1 else f"{title}, data {fingerprint[:8]}", of_data, pool_precisions)
        for (title, fingerprint), of_data in sorted(by_data.items())
    ]


def _title(record: Record) -> str:
    config, split = record.result.config, record.result.split
    title = f"{config.dataset} at {record.protocol.preprocessing['size']} px, {config.algorithm}"
    return title if split == "test" else f"{title}, validation split"


def _table(title: str, records: list[Record], pool_precisions: bool) -> Table:
    test_sets = [part for own in grouped(records, lambda record: record.test_set).values() for part in _by_images(own)]
    test_sets.sort(key=lambda own: _column_order(own[0]))
    varying = [key for key in sorted({key for r in records for key in r.settings}) if len(_values(records, key)) > 1]
    varying = [key for key in varying if key != "model.norm"]
    # A setting that follows the test set, such as a learning rate for each number of shots, goes in the column.
    column_keys = [key for key in varying if all(len(_values(own, key)) <= 1 for own in test_sets)]
    row_keys = [key for key in varying if key not in column_keys and not (pool_precisions and key == PRECISION)]
    column_settings = [
        [setting_text(key, json.loads(value)) for key in column_keys for value in _values(own, key) if value != "null"]
        for own in test_sets
    ]
    columns = _column_titles([own[0] for own in test_sets], column_settings)

    cells: dict[tuple[str, str], list[Record]] = {}
    places = {}
    for column, own in zip(columns, test_sets, strict=True):
        for row, of_row in grouped(own, lambda record: _label(record, row_keys)).items():
            cells[row, column] = _one_for_each_seed(of_row)
            places[row] = _row_order(of_row[0], row_keys)
    # Precision depends on the machine that a column ran on, so it does not prevent a mean over columns.
    recipes = [[text for text in own if not text.startswith("precision=")] for own in column_settings]
    shapes = {(episode_shape(own[0]), *recipe) for own, recipe in zip(test_sets, recipes, strict=True)}
    has_mean = len(shapes) == 1 and len({_domain(own[0]) for own in test_sets}) == len(columns) > 1
    return Table(title, sorted(places, key=places.__getitem__), columns, cells, row_keys, has_mean)


def _by_images(records: list[Record]) -> list[list[Record]]:
    """Renamed folders can put other images into one split. A run of the first release does not say which it had."""
    parts = grouped(records, lambda record: record.protocol.split_fingerprint)
    return [records] if len(parts.keys() - {None}) <= 1 else list(parts.values())


def _values(records: list[Record], key: str) -> set[str]:
    """The distinct values of a setting. A norm's option is compared only among the norms that have it."""
    if setting(key).needs_kl or key.startswith("model.norm_options."):
        norms = {record.norm for record in records if key in record.settings}
        records = [record for record in records if record.norm in norms]
    return {json.dumps(record.settings.get(key)) for record in records}


def _label(record: Record, keys: list[str]) -> str:
    return ", ".join(
        [record.norm, *(setting_text(key, record.settings[key]) for key in keys if key in record.settings)]
    )


def _row_order(record: Record, keys: list[str]) -> tuple[Any, ...]:
    """Norms in the order of `mnorm list`, and numbers by their size."""
    values = [record.settings.get(key, "") for key in keys]
    order = [(value, "") if isinstance(value, int | float) else (-np.inf, str(value)) for value in values]
    return [*CHOICES, record.norm].index(record.norm), order


def _one_for_each_seed(records: list[Record]) -> list[Record]:
    by_seed = grouped(records, lambda record: record.seed)
    return [_mean_of_repeats(by_seed[seed]) for seed in sorted(by_seed)]


def _mean_of_repeats(records: list[Record]) -> Record:
    """Runs with one seed differ on a GPU, but less than seeds do, so they count as one. A copy does not count."""
    repeats = [copies[0] for copies in grouped(records, lambda record: record.scores.tobytes()).values()]
    if len(repeats) == 1:
        return repeats[0]
    return replace(repeats[0], scores=np.mean([repeat.scores for repeat in repeats], axis=0), repeats=repeats)


def _column_order(record: Record) -> tuple[Any, ...]:
    protocol = record.protocol
    return protocol.target or "", protocol.ways or 0, protocol.shots or 0, record.ids[0]


def _domain(record: Record) -> str:
    if record.result.split != "test" and record.protocol.target is not None:
        return f"sources without {record.protocol.target}"
    if record.protocol.setting == "domains" and record.protocol.target is None:
        return "within the training domains"
    return record.source or record.protocol.target or ""


def episode_shape(record: Record) -> str:
    return f"{record.protocol.ways}-way {record.protocol.shots}-shot" if record.protocol.ways else ""


def _column_titles(records: list[Record], column_settings: list[list[str]]) -> list[str]:
    """A title for each test set, given one of its records. Titles that would be equal say what else differs."""
    parts = [
        [_domain(record), episode_shape(record), *own] for record, own in zip(records, column_settings, strict=True)
    ]
    facts = [
        record.protocol.as_dict() | {"n": len(record.ids), "test set": number + 1}
        for number, record in enumerate(records)
    ]
    for key in ("queries", "sources", "eval_seed", "training_split", "n", "test set"):
        same_titles = [[other for other, theirs in enumerate(parts) if theirs == own] for own in parts]
        for own, fact, others in zip(parts, facts, same_titles, strict=True):
            if any(facts[other].get(key) != fact.get(key) for other in others):
                own.append(setting_text(key, fact.get(key)))
    return [", ".join(filter(None, own)) for own in parts]

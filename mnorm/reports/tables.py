"""Sorts records into tables: a column for each test set, and a row for each kind of model.

Runs share a cell only if they differ in nothing but their seed.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import pandas as pd

from mnorm.norms import CHOICES
from mnorm.reports.records import COPIES, Record
from mnorm.text import printable

Key = TypeVar("Key", bound=Hashable)
MEAN = "Mean"
VALIDATION_SPLIT = "validation split"
PRECISION = "trainer.precision"
CIRCUMSTANCES = (PRECISION, COPIES)  # they come with a run's machine and images, and are no part of a recipe
NORM_KEYS = ("model.kl_weight", "model.hypernet_lr", "model.norm_options.")


@dataclass
class Table:
    """The records on one copy of a data set: of one few-shot algorithm, or of all methods for fixed classes.

    Attributes:
        runs: A line for each record: its `row`, `column` and `seed`, and the `record`. A row is known by its norm
            and all the settings in which the rows differ, as in "frozen, lr=0.001", and by its site images.
        names: Each row's short name, in the order of the rows.
        methods: Those names without the site images.
        row_keys: The settings in which the rows differ.
        has_mean: Whether the columns differ in nothing but the target domain or source, and the precision.
    """

    title: str
    runs: pd.DataFrame
    names: dict[str, str]
    methods: dict[str, str]
    columns: list[str]
    row_keys: list[str]
    has_mean: bool

    @property
    def records(self) -> list[Record]:
        return list(self.runs.record)

    @property
    def is_balanced(self) -> bool:
        """Whether its score is the balanced accuracy, as it is if all its runs chose by that."""
        return all(record.result.is_balanced for record in self.records)

    @property
    def score_name(self) -> str:
        return "balanced accuracy" if self.is_balanced else "accuracy"

    @property
    def has_site_images(self) -> bool:
        return self.records[0].protocol.site_images is not None

    def in_row(self, row: str) -> list[Record]:
        return list(self.runs.record[self.runs.row == row])

    def baseline_of(self, row: str, baseline: str | None) -> str | None:
        """The row of the baseline's method that has the same site images as `row`, or else the baseline itself."""
        if baseline is None or self.methods[row] == self.methods[baseline]:
            return None
        site_text = self.in_row(row)[0].protocol.site_text
        namesakes = (other for other in self.names if self.methods[other] == self.methods[baseline])
        return next((other for other in namesakes if self.in_row(other)[0].protocol.site_text == site_text), baseline)


def build_tables(records: list[Record], pool_precisions: bool = False, remark: str = "") -> list[Table]:
    """`remark` ends each title."""
    by_data = [
        (_title(comparable), comparable[0].protocol.fingerprint, comparable)
        for comparable in grouped(records, _comparable).values()
    ]
    titles = [title for title, _, _ in by_data]
    tables = []
    for title, fingerprint, comparable in sorted(by_data, key=lambda table: table[:2]):
        data = f"data {fingerprint[:8]}" if titles.count(title) > 1 else ""
        tables.append(_table(_joined([title, data, remark]), comparable, pool_precisions))
    return tables


def grouped(records: Iterable[Record], key: Callable[[Record], Key]) -> dict[Key, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return dict(groups)


def differing_keys(records: Sequence[Record]) -> list[str]:
    keys = sorted({key for record in records for key in record.settings} - {"model.norm"})
    return [key for key in keys if len(_values(records, key)) > 1]


def value_text(value: Any) -> str:
    text = "+".join(map(str, value)) if isinstance(value, list) else "null" if value is None else str(value)
    return text.removesuffix(".0") if isinstance(value, float) else text


def short_keys(keys: Collection[str]) -> dict[str, str]:
    """Each key's last part, or the whole key if another ends alike."""
    ends = [key.rpartition(".")[2] for key in keys]
    return {key: end if ends.count(end) == 1 else key for key, end in zip(keys, ends, strict=True)}


def settings_text(settings: dict[str, Any], keys: Collection[str]) -> str:
    return _joined(f"{end}={value_text(settings[key])}" for key, end in short_keys(keys).items() if key in settings)


def label(record: Record, keys: Collection[str]) -> str:
    return _joined([record.norm, settings_text(record.settings, keys)])


def episode_shape(record: Record) -> str:
    protocol = record.protocol
    return f"{protocol.ways}-way {protocol.shots}-shot" if protocol.ways else ""


def _joined(parts: Iterable[str]) -> str:
    return printable(", ".join(filter(None, parts)))


def _comparable(record: Record) -> Hashable:
    """Equal for the records of one table. With fixed classes, a user's algorithm is a row beside the built-in one."""
    config, protocol = record.result.config, record.protocol
    kind = protocol.site_images is None if protocol.has_fixed_classes else config.algorithm
    return config.dataset, protocol.fingerprint, protocol.preprocessing["size"], record.result.split, kind


def _title(records: list[Record]) -> str:
    result, algorithms = records[0].result, {record.result.config.algorithm for record in records}
    data = f"{result.config.dataset} at {result.protocol.preprocessing['size']} px"
    algorithm = result.config.algorithm if len(algorithms) == 1 else ""
    return _joined([data, algorithm, "" if result.split == "test" else VALIDATION_SPLIT])


def _table(title: str, records: list[Record], pool_precisions: bool) -> Table:
    test_sets = [
        part
        for of_test_set in grouped(records, lambda record: record.test_set).values()
        for part in _by_images(of_test_set)
    ]
    test_sets.sort(key=lambda of_test_set: _column_order(of_test_set[0]))
    differing = differing_keys(records)
    # A setting that follows the test set, such as a learning rate for each number of shots, goes in the column.
    column_keys = [key for key in differing if all(len(_values(of_test_set, key)) <= 1 for of_test_set in test_sets)]
    row_keys = [key for key in differing if key not in column_keys and not (pool_precisions and key == PRECISION)]
    recipes = [
        {key: value for record in of_test_set for key, value in record.settings.items()} for of_test_set in test_sets
    ]
    columns = _column_titles(
        [of_test_set[0] for of_test_set in test_sets],
        [settings_text(of_test_set, [key for key in column_keys if key != COPIES]) for of_test_set in recipes],
    )
    sources, arrow, _ = columns[0].partition(" → ")
    share_sources = arrow and all(column.startswith(sources + arrow) for column in columns)
    if share_sources and records[0].protocol.site_images is not None:  # said once, so that the table fits a terminal
        title = _joined([title, f"trained on {sources}"])
        columns = [column.removeprefix(sources + arrow) for column in columns]

    lines = [
        (_joined([label(record, row_keys), record.protocol.site_text]), column, record.seed, record)
        for column, of_test_set in zip(columns, test_sets, strict=True)
        for record in of_test_set
    ]
    lines.sort(key=lambda line: (_row_order(line[-1], row_keys), line[-1].seed))
    runs = pd.DataFrame(lines, columns=["row", "column", "seed", "record"], dtype=object)
    names_by_label = _names(grouped(runs.record, lambda record: label(record, row_keys)), row_keys)
    first_of_row = dict(zip(runs.row, runs.record, strict=True))
    methods = {row: names_by_label[label(record, row_keys)] for row, record in first_of_row.items()}
    names = {row: _joined([methods[row], record.protocol.site_text]) for row, record in first_of_row.items()}

    recipe_keys = [key for key in column_keys if key not in CIRCUMSTANCES]
    shapes = {episode_shape(of_test_set[0]) for of_test_set in test_sets}
    domains = {of_test_set[0].source or of_test_set[0].protocol.target for of_test_set in test_sets}
    is_one_recipe = len(shapes) == len({settings_text(of_test_set, recipe_keys) for of_test_set in recipes}) == 1
    has_mean = is_one_recipe and len(domains - {None}) == len(columns) > 1
    return Table(title, runs, names, methods, columns, row_keys, has_mean)


def _values(records: Sequence[Record], key: str) -> set[str]:
    """The distinct values of a setting. A norm's own setting is compared only among the norms that have it."""
    if key.startswith(NORM_KEYS):
        norms = {record.norm for record in records if key in record.settings}
        records = [record for record in records if record.norm in norms]
    return {json.dumps(record.settings.get(key)) for record in records}


def _by_images(records: list[Record]) -> list[list[Record]]:
    """Other lists or renamed folders put other images into the splits. An unknown hash is no evidence of that."""
    for alike in grouped(records, lambda record: COPIES in record.settings).values():  # these are separate rows anyway
        known_hashes = {record.protocol.split_fingerprint for record in alike} - {None}
        if len(known_hashes) > 1 or len({record.protocol.training_split for record in alike}) > 1:
            return list(grouped(records, lambda r: (r.protocol.training_split, r.protocol.split_fingerprint)).values())
    return [records]


def _row_order(record: Record, keys: list[str]) -> tuple[Any, ...]:
    """Norms in the order of `mnorm list`, and numbers by their size."""
    values = [record.settings.get(key, "") for key in keys]
    order = [(1, value, "") if isinstance(value, int | float) else (0, 0, str(value)) for value in values]
    site = bool(record.protocol.site_of_one_class), record.protocol.site_images or 0
    return [*CHOICES, record.norm].index(record.norm), record.norm, order, site


def _names(rows: dict[str, list[Record]], row_keys: list[str]) -> dict[str, str]:
    """What its sweep calls each row, or else its norm. Rows of one name add the settings in which they differ."""
    options = {
        row: set.intersection(*(set(record.options.items()) for record in of_row)) for row, of_row in rows.items()
    }
    in_all_rows = set.intersection(*options.values())
    stems = {}
    for row, of_row in rows.items():
        labels = [text for axis, text in sorted(options[row] - in_all_rows) if axis != "norm"]
        norm = dict(options[row]).get("norm", "" if labels else of_row[0].norm)
        # A built-in norm's name means that norm, whatever a folder is called.
        stems[row] = _joined([of_row[0].norm if norm in CHOICES else norm, *labels])
    names = {}
    for row, stem in stems.items():
        namesakes = [rows[other][0] for other in rows if stems[other] == stem]
        keys = [key for key in ["model.norm", *row_keys] if len(_values(namesakes, key)) > 1]
        names[row] = _joined([stem, settings_text(rows[row][0].settings, keys)])
    return names


def _column_order(record: Record) -> tuple[Any, ...]:
    protocol = record.protocol
    return protocol.target or "", protocol.ways or 0, protocol.shots or 0, record.ids[0], protocol.sources or []


def _domains(record: Record) -> str:
    """The domain that was scored. The sources are named too, unless they are simply all the others."""
    protocol, result = record.protocol, record.result
    are_all_others = not result.config.data.get("sources") and "data.target" not in result.trained_with
    sources = "" if are_all_others else value_text(protocol.sources)
    if protocol.target is None:
        return _joined(["within the training domains", sources]) if protocol.has_fixed_classes else ""
    if result.split != "test":
        return _joined([f"sources without {protocol.target}", sources])
    return f"{sources} → {protocol.target}" if sources else protocol.target


def _column_titles(records: list[Record], settings: list[str]) -> list[str]:
    """A title for each test set, given one of its records. Titles that would be equal say what else differs."""
    parts = [
        [r.source or _domains(r), episode_shape(r), of_column] for r, of_column in zip(records, settings, strict=True)
    ]
    facts = [r.protocol.as_dict() | {"n": len(r.ids), "test set": number + 1} for number, r in enumerate(records)]
    for key in ("queries", "sources", "eval_seed", "training_split", "n", "test set"):
        titles = [_joined(of_column) for of_column in parts]
        for of_column, title, fact in zip(parts, titles, facts, strict=True):
            if any(other.get(key) != fact.get(key) for t, other in zip(titles, facts, strict=True) if t == title):
                of_column.append(settings_text(fact, [key]))
    return [f"domain {title}" if title == MEAN else title for title in map(_joined, parts)]

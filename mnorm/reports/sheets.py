"""Turns a table into text cells and notes, which every output format can lay out."""

from statistics import fmean
from typing import NamedTuple

from mnorm.analysis.comparison import Summary, mean_over_test_sets, paired_difference, summarize
from mnorm.analysis.ranks import average_ranks, tied_with_best
from mnorm.reports.published import Published, published_for
from mnorm.reports.records import Record
from mnorm.reports.tables import PRECISION, Table, grouped, setting_text, value_text

MISSING = "–"
MARKS = {
    "†": "† Transductive: a prediction depends on the other test images.",
    "‡": "‡ The pretrained weights may have seen the test classes.",
}
RECIPE = ("trainer.max_steps", "model.backbone", "model.pretrained", PRECISION, "callbacks")


class Entry(NamedTuple):
    text: str
    is_bold: bool = False


class Sheet(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[Entry]]
    notes: list[str]


def accuracy(table: Table, row: str, column: str) -> Summary | None:
    scores = table.scores(row, column)
    return summarize(scores, table.records[0].result.unit) if scores else None


def difference(table: Table, row: str, column: str, baseline: str) -> Summary | None:
    ours, theirs = table.scores(row, column), table.scores(baseline, column)
    return paired_difference(ours, theirs) if ours and theirs and row != baseline else None


def accuracies(table: Table) -> dict[str, list[Summary | None]]:
    """Each row's columns, and then their mean, if the table has one."""
    return {row: _with_mean(table, [accuracy(table, row, column) for column in table.columns]) for row in table.rows}


def differences(table: Table, row: str, baseline: str) -> list[Summary | None]:
    """The row's paired difference in each column, and then their mean, if the table has one."""
    gains = _with_mean(table, [difference(table, row, column, baseline) for column in table.columns])
    if table.has_mean and not (_is_complete(table, row) and _is_complete(table, baseline)):
        gains[-1] = None
    return gains


def marked(table: Table, row: str, name: str | None = None) -> str:
    """The row's short name, or `name`, with the MARKS that apply to the row."""
    marks = {mark for record in table.in_row(row) for mark in _marks(record)}
    return " ".join([name or table.short_names[row], *sorted(marks)])


def _row_start(table: Table, row: str) -> list[Entry]:
    """The norm, with the number by which figures know the row, and a cell for each setting in which rows differ."""
    first, short = table.in_row(row)[0], table.short_names[row]
    name = marked(table, row, short if short.startswith(f"{first.norm} #") else first.norm)
    return [Entry(name), *(Entry(value_text(first.settings.get(key, ""))) for key in table.row_keys)]


def _header_start(table: Table) -> list[str]:
    names = [key.rpartition(".")[2] for key in table.row_keys]
    return ["Norm", *(name if names.count(name) == 1 else key for name, key in zip(names, table.row_keys, strict=True))]


def accuracy_sheet(table: Table) -> Sheet:
    grid = accuracies(table)
    best = [_best(list(column)) for column in zip(*grid.values(), strict=True)]
    ranks = _ranks({row: summaries[: len(table.columns)] for row, summaries in grid.items()})
    rows = []
    published, follows = _published(table)
    sources = {figure.source for by_column in published.values() for figure in by_column.values()}
    for number, (row, summaries) in enumerate(grid.items()):
        figures = [Entry(_figure(summary), number in tied) for summary, tied in zip(summaries, best, strict=True)]
        rows.append([*_row_start(table, row), *figures, *[Entry(ranks.get(row, MISSING))] * bool(ranks)])
        for name in [name for name in published if follows[name] == row]:
            texts = [f"{name} (published)", *[""] * len(table.row_keys)]
            texts += [*_published_texts(table, published[name]), *[""] * bool(ranks)]
            rows.append([*map(Entry, texts)])

    notes = [f"Accuracy in %, {_intervals(table)}"]
    if any(best):
        notes.append("Bold: the best, and those that tie with it within their intervals.")
    if table.row_keys:
        notes.append("An empty setting is at its default, or does not apply.")
    if ranks:
        notes.append("Rank: the mean over the columns, with ties shared.")
    notes += [note for mark, note in MARKS.items() if any(mark in _marks(record) for record in table.records)]
    if len(devices := sorted({run.result.hardware["devices"] for run in table.runs()})) > 1:
        counts = " or ".join(map(str, devices))
        notes.append(f"These ran on {counts} devices. Batch and running moments can depend on that number.")
    notes += [f"Published: from {source}. Its training differs from these runs'." for source in sorted(sources)]
    return Sheet(table.title, [*_header(table), *["Rank"] * bool(ranks)], rows, [*notes, *_notes_on_runs(table)])


def difference_sheet(table: Table, baseline: str) -> Sheet:
    rows, unpaired = [], []
    for row in table.rows:
        if row != baseline:
            gains = differences(table, row, baseline)
            if any(gain and not gain.by_seed for gain in gains):
                unpaired.append(table.short_names[row])
            rows.append([*_row_start(table, row), *(Entry(_figure(gain, "+")) for gain in gains)])
    notes = [f"Points of accuracy, paired on identical {table.records[0].result.unit}s, {_intervals(table)}"]
    if unpaired:
        notes.append(f"These have other seeds than the baseline, so seeds are not paired: {'; '.join(unpaired)}.")
    return Sheet(f"{table.title}: difference from {table.short_names[baseline]}", _header(table), rows, notes)


def validation_accuracy(records: list[Record]) -> Summary | None:
    by_seed = {record.seed: record.val_accuracy for record in records if record.val_accuracy is not None}
    return Summary(fmean(by_seed.values()), None, by_seed) if by_seed else None


def validation_sheet(table: Table) -> Sheet:
    """The accuracy by which each run chose its checkpoint. It has no test score, so it is safe for tuning."""
    columns = {
        title: [validation_accuracy(cells.get(row, [])) for row in table.rows] for title, cells in table.evaluations()
    }
    if table.has_mean and len(columns) > 1:
        columns["Mean"] = [mean_over_test_sets(of_row) for of_row in zip(*columns.values(), strict=True)]
    columns = {title: summaries for title, summaries in columns.items() if any(summaries)}
    rows = [
        [*_row_start(table, row), *(Entry(_figure(summary)) for summary in summaries)]
        for row, *summaries in zip(table.rows, *columns.values(), strict=True)
        if any(summaries)
    ]
    note = "Each run's accuracy in % on its own validation data: held-out classes, or the source domains."
    header = [*_header_start(table), *columns]
    return Sheet(f"{table.title}: validation", header, rows, [note, *_notes_on_runs(table)])


def _with_mean(table: Table, summaries: list[Summary | None]) -> list[Summary | None]:
    return [*summaries, mean_over_test_sets(summaries)] if table.has_mean else summaries


def _is_complete(table: Table, row: str) -> bool:
    return mean_over_test_sets([accuracy(table, row, column) for column in table.columns]) is not None


def _header(table: Table) -> list[str]:
    sizes = [len(next(iter(table.in_column(column).values()))[0].ids) for column in table.columns]
    columns = [f"{column} (n = {n:,})" for column, n in zip(table.columns, sizes, strict=True)]
    return [*_header_start(table), *columns, *["Mean"] * table.has_mean]


def _marks(record: Record) -> str:
    return "†" * record.result.transductive + "‡" * bool(record.protocol.pretraining_saw_test_classes)


def _figure(summary: Summary | None, sign: str = "") -> str:
    if summary is None:
        return MISSING
    text = f"{100 * summary.mean:{sign}.2f}" + ("" if summary.ci95 is None else f" ± {100 * summary.ci95:.2f}")
    seeds = summary.seed_ci95
    return text if seeds is None else f"{text} ({len(summary.by_seed)} seeds: ± {100 * seeds:.2f})"


def _best(column: list[Summary | None]) -> list[int]:
    figures = {number: (summary.mean, summary.margin) for number, summary in enumerate(column) if summary}
    return tied_with_best(figures) if len(figures) > 1 else []


def _ranks(grid: dict[str, list[Summary | None]]) -> dict[str, str]:
    """Among the rows that have every column."""
    complete = {row: [(s.mean, s.margin) for s in own if s] for row, own in grid.items() if all(own) and len(own) > 1}
    if len(complete) < 2:
        return {}
    return {row: f"{rank:.2f}" for row, rank in zip(complete, average_ranks(list(complete.values())), strict=True)}


def _published(table: Table) -> tuple[dict[str, dict[str, Published]], dict[str, str]]:
    """For each of the papers' models: its figures by column, and the last of our rows that it compares with."""
    figures: dict[str, dict[str, Published]] = {}
    follows = {}
    for row in table.rows:
        for column in table.columns:
            if (cell := table.cells.get((row, column))) and (figure := published_for(cell[0])):
                figures.setdefault(figure.row, {})[column] = figure
                follows[figure.row] = row
    return figures, follows


def _published_texts(table: Table, by_column: dict[str, Published]) -> list[str]:
    figures, found = [by_column.get(column) for column in table.columns], by_column.values()
    texts = [
        "" if f is None else f"{f.accuracy:.2f}" if f.ci95 is None else f"{f.accuracy} ± {f.ci95}" for f in figures
    ]
    mean = f"{fmean(figure.accuracy for figure in found):.2f}" if len(found) == len(figures) else ""
    return [*texts, *[mean] * table.has_mean]


def _intervals(table: Table) -> str:
    over = f"± the 95% interval over the n {table.records[0].result.unit}s."
    if all(len(cell) == 1 for cell in table.cells.values()):
        return f"{over} One training seed each, so the spread over seeds is not known."
    return f"{over} In brackets, that over training seeds, where there are several."


def _notes_on_runs(table: Table) -> list[str]:
    """What a cell's figure hides: copies of training images, repeated runs, and runs that ended before max_steps."""
    notes = []
    for column in table.columns:
        runs = table.runs([record for row in table.rows for record in table.cells.get((row, column), [])])
        if copies := max(run.protocol.test_images_trained_on or 0 for run in runs):
            notes.append(f"In {column}, {copies:,} test images are copies of training or validation images.")
    for column, cells in table.evaluations():
        for row, cell in cells.items():
            for record in cell:
                if record.repeats:
                    notes.append(
                        f"Repeats, averaged and counted as one seed, in {table.short_names[row]}, {column}: "
                        f"{' and '.join(str(repeat.folder) for repeat in record.repeats)}."
                    )
            if any(run.result.stopped_early for run in table.runs(cell)):
                lengths = [
                    f"seed {run.seed} ran {run.result.steps_trained or 'an unknown number'}" for run in table.runs(cell)
                ]
                most = cell[0].result.config.max_steps
                name = table.short_names[row]
                notes.append(f"Stopped early, in {name}, {column}: of {most} steps, {', '.join(lengths)}.")
    return [*notes, *_pooled_precisions(table), _recipe(table)]


def _pooled_precisions(table: Table) -> list[str]:
    """A note on the precisions of the runs, if neither the rows nor the columns show them."""

    def by_precision(records: list[Record]) -> dict[str, list[Record]]:
        return grouped(table.runs(records), lambda run: str(run.settings.get(PRECISION, "32-true")))

    columns = [[record for cell in table.in_column(column).values() for record in cell] for column in table.columns]
    if PRECISION in table.row_keys or all(len(by_precision(records)) == 1 for records in columns):
        return []
    parts = [
        f"{len(runs)} run(s) in {precision}, with seed(s) {', '.join(map(str, sorted({run.seed for run in runs})))}"
        for precision, runs in sorted(by_precision(table.records).items())
    ]
    return [f"Precisions are pooled: {'; '.join(parts)}."]


def _recipe(table: Table) -> str:
    first, *others = table.records
    shared = [key for key in RECIPE if all(other.settings.get(key) == first.settings.get(key) for other in others)]
    if any(run.result.stopped_early for run in table.runs()):
        shared = [key for key in shared if key != "trainer.max_steps"]
    facts = [setting_text(key, first.settings[key]) for key in shared if key in first.settings]
    splits = sorted({record.protocol.split_rule for record in table.records})
    return f"Split: {'; or '.join(splits)}." + (f" All runs: {', '.join(facts)}." if facts else "")

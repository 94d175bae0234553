"""Puts a table's cells into words: sheets of text with their notes, which every format can lay out."""

from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

import numpy as np
import pandas as pd

from mnorm.analysis.comparison import Summary, difference_margin
from mnorm.reports.cells import SAW_TEST_CLASSES, TRANSDUCTIVE, Cell, marks, over_seeds, ranks_of
from mnorm.reports.selection import Rule
from mnorm.reports.tables import (
    MEAN,
    PRECISION,
    VALIDATION_SPLIT,
    Table,
    grouped,
    label,
    settings_text,
    short_keys,
    value_text,
)

MISSING = "–"
WORST = "Worst"
OTHER_SCORES = {  # fields of `Result`, by their titles
    "Accuracy": "accuracy",
    "Largest class": "largest_class_share",
    "Balanced": "balanced_accuracy",
    "F1": "macro_f1",
    "AUROC": "auroc",
}
MARKS = {
    TRANSDUCTIVE: "Transductive: a prediction depends on the other test images.",
    SAW_TEST_CLASSES: "The pretrained weights may have seen the test classes.",
}
RECIPE = ("trainer.max_steps", "model.backbone", "model.pretrained", PRECISION, "callbacks")
VERDICTS = (
    "A row is called better or worse if its difference exceeds the combined 95% intervals over test items and over "
    "seeds. A row with one seed has no interval over seeds, so another seed may change its verdict."
)


class Entry(NamedTuple):
    text: str
    is_bold: bool = False


class Sheet(NamedTuple):
    """A table as text.

    Attributes:
        labels: How many columns name the row. The others hold numbers.
        legend: What a reader must know to read the numbers.
        remarks: Facts about the runs, which a paper's caption leaves out.
    """

    title: str
    header: list[str]
    rows: list[list[Entry]]
    labels: int
    legend: list[str]
    remarks: list[str]


def accuracy_sheet(table: Table, cells: pd.DataFrame, for_paper: bool = False) -> Sheet:
    """For a paper, a row has only its name, and a cell one interval. So has a table of sites, with the worst one."""
    is_of_sites = _is_of_sites(table)
    for_paper = for_paper or is_of_sites
    header, starts = _row_starts(table, cells, for_paper)
    columns = _columns(table)
    entries = {
        (cell.row, cell.column): Entry(_cell_text(cell, cell.accuracy, for_paper), cell.is_best)
        for cell in cells.itertuples()
    }
    ranks = {} if is_of_sites else ranks_of(table, cells)
    if is_of_sites and table.has_mean:
        columns = [*columns, WORST]
        for row in cells.row[cells.column == MEAN]:
            worst = min(summary.mean for summary in cells.accuracy[cells.row == row])
            entries[row, WORST] = Entry(f"{100 * worst:.1f}")
    published = [cell for cell in cells.itertuples() if cell.published]
    follows = {cell.published.row: cell.row for cell in published}  # the last of our rows that compares with it
    rows = []
    for row, start in starts.items():
        rank = [Entry(f"{ranks[row]:.2f}" if row in ranks else MISSING)] if ranks else []
        rows.append([*start, *(entries.get((row, column), Entry(MISSING)) for column in columns), *rank])
        for name in (name for name in follows if follows[name] == row):
            texts = _published_texts(table, [cell for cell in published if cell.published.row == name], for_paper)
            texts = [f"{name} (published)", *[""] * (len(header) - 1), *texts, *[""] * len(rank)]
            rows.append([*map(Entry, texts)])

    legend = [f"{table.score_name.capitalize()} in %, {_intervals(table, cells, for_paper)}"]
    if cells.is_best.any():
        legend.append("Bold: the best, and those that tie with it within their intervals.")
    if ranks:
        legend.append("Rank: the row's mean rank over the columns, where 1 is best. Tied rows share a rank.")
    legend += [f"{mark} {MARKS[mark]}" for mark in marks(table.records)]
    if any(record.protocol.site_images for record in table.records):
        legend.append("Site images: unlabelled images of the test site. With them, this is not domain generalization.")
    sources = sorted({cell.published.source for cell in published})
    legend += [f"Published: from {source}. Its training differs from these runs'." for source in sources]
    titles = [*header, *_titles(table, cells, columns, for_paper), *(["Rank"] if ranks else [])]
    remarks = [*_row_remarks(table, for_paper), *_run_remarks(table, cells)]
    return Sheet(table.title, titles, rows, len(header), [*legend, *_warnings(cells)], remarks)


def difference_sheet(table: Table, cells: pd.DataFrame, baseline: str, for_paper: bool = False) -> Sheet:
    for_paper = for_paper or _is_of_sites(table)
    header, starts = _row_starts(table, cells, for_paper)
    paired = [cell for cell in cells.itertuples() if cell.difference]
    texts = {(cell.row, cell.column): _cell_text(cell, cell.difference, for_paper, "+") for cell in paired}
    rows = [
        [*start, *(Entry(texts.get((row, column), MISSING)) for column in _columns(table))]
        for row, start in starts.items()
        if table.baseline_of(row, baseline)
    ]
    unit = table.records[0].result.unit
    legend = [
        f"Difference in {table.score_name}, in percentage points, paired on identical {unit}s, "
        f"{_intervals(table, cells, for_paper)}"
    ]
    if unpaired := dict.fromkeys(table.names[cell.row] for cell in paired if not cell.difference.by_seed):
        legend.append(f"These have other seeds than the baseline, so seeds are not paired: {'; '.join(unpaired)}.")
    title = f"{table.title}: difference from {table.methods[baseline]}"
    if table.has_site_images:
        legend.append("Each row is compared with the baseline at the same number of site images, if that was tested.")
    legend += _failures(cells)
    return Sheet(title, [*header, *_titles(table, cells, _columns(table), for_paper)], rows, len(header), legend, [])


def other_scores_sheet(table: Table, cells: pd.DataFrame) -> Sheet:
    """For fixed classes: a line for each cell, with the scores that chose nothing."""
    header, starts = _row_starts(table, cells, for_paper=True)
    tests = list(cells[cells.column != MEAN].itertuples())
    offered = OTHER_SCORES | {f"By {_unit(table)}": "accuracy_by_group"}
    del offered["Balanced" if table.is_balanced else "Accuracy"]
    scores = {title: name for title, name in offered.items() if any(over_seeds(cell.runs, name) for cell in tests)}
    rows = []
    for cell in tests:
        summaries = [over_seeds(cell.runs, name) for name in scores.values()]
        texts = [f"{100 * summary.mean:.1f}" if summary else MISSING for summary in summaries]
        rows.append([*starts[cell.row], *map(Entry, [cell.column, *texts])])
    legend = ["In %, as means over seeds. Largest class: the accuracy of always predicting the most common class."]
    if "accuracy_by_group" in scores.values():
        legend.append(f"By {_unit(table)}: accuracy is computed per {_unit(table)}, then averaged.")
    return Sheet(f"{table.title}: other scores", [*header, "Test", *scores], rows, len(header) + 1, legend, [])


def validation_sheet(table: Table, cells: pd.DataFrame) -> Sheet:
    """The accuracy by which each run chose its checkpoint. It has no test score, so it is safe for tuning."""
    header, starts = _row_starts(table, cells, for_paper=False)
    validated = cells.dropna(subset="validation")
    texts = {(cell.row, cell.evaluation): _summary_text(cell.validation) for cell in validated.itertuples()}
    columns = list(dict.fromkeys(e for c in _columns(table) for e in validated.evaluation[validated.column == c]))
    rows = [
        [*starts[row], *(Entry(texts.get((row, column), MISSING)) for column in columns)]
        for row in validated.row.unique()
    ]
    legend = ["Each run's accuracy in % on its own validation data: held-out classes, or the source domains."]
    if any(record.result.metric == "balanced_accuracy" for record in table.records):
        legend.append("Runs that chose their checkpoint by balanced accuracy show that instead.")
    remarks = _run_remarks(table, cells)
    title = table.title.replace(f", {VALIDATION_SPLIT}", "")
    return Sheet(f"{title}: validation", [*header, *columns], rows, len(header), legend, remarks)


def choice_sheet(table: Table, cells: pd.DataFrame, rule: Rule, notes: list[str]) -> Sheet:
    """The settings that the rule chose for each method, target and seed."""
    choices = {
        (cell.name, cell.evaluation, str(run.seed)): run.choice
        for cell in cells[cells.column != MEAN].itertuples()
        for run in cell.runs
    }
    keys = short_keys(sorted({key for choice in choices.values() for key in choice.settings}))
    rows = []
    for place, (settings, score, candidates) in choices.items():
        values = [settings.get(key, "") for key in keys]
        texts = [f"{value:.3g}" if isinstance(value, float) else value_text(value) for value in values]
        rows.append([*map(Entry, [*place, *texts, f"{100 * score:.2f}", str(candidates)])])
    header = ["Method", "Test", "Seed", *keys.values(), "Score", "Candidates"]
    legend = [f"Each seed has the candidate with the best score, which is its {rule.description}."]
    if len({choice.candidates for choice in choices.values()}) > 1:
        legend.append("The numbers of candidates differ, which favours those with more.")
    return Sheet(f"{table.title}: chosen settings", header, rows, len(header) - 2, [*legend, *notes], [])


def class_sheet(column: str, predictions: dict[str, list[np.ndarray]]) -> Sheet:
    """Takes each row's name, with `Record.predictions` of each of its runs."""
    pairs = [(name, *pair) for name, runs in predictions.items() for pair in np.concatenate(runs).tolist()]
    frame = pd.DataFrame(pairs, columns=["name", "label", "prediction"], dtype=object)
    shares = (frame.label == frame.prediction).groupby([frame.label, frame.name]).mean()
    labels, counts = np.unique(next(iter(predictions.values()))[0][:, 0], return_counts=True)
    rows = [
        [class_name, f"{count:,}", *(f"{100 * shares.get((class_name, name), np.nan):.1f}" for name in predictions)]
        for class_name, count in zip(labels.tolist(), counts, strict=True)
    ]
    entries = [[*map(Entry, row)] for row in rows]
    title = f"{column}: accuracy by class, and mistakes"
    return Sheet(title, ["Class", "Images", *predictions], entries, 1, ["Accuracy in %, over all seeds."], [])


def findings(table: Table, cells: pd.DataFrame, baseline: str | None) -> list[str]:
    """What beats the baseline, or else what is best: by the mean if every row has one, or column by column."""
    sentences = []
    for column in [MEAN] if sum(cells.column == MEAN) == len(table.names) else table.columns:
        by_row = {cell.row: cell for cell in cells[cells.column == column].itertuples()}
        verdicts = defaultdict(list)
        is_compared = any(cell.difference for cell in by_row.values())
        failed = _failed(by_row[baseline]) if baseline in by_row else ""
        better = (
            f"Better than {' '.join([table.methods[baseline], *marks(table.in_row(baseline))])}{failed}"
            if baseline
            else ""
        )
        for cell in sorted(by_row.values(), key=lambda cell: -cell.accuracy.mean):
            if cell.failure:
                verdicts["Failed"].append(cell.name)
            elif is_compared and (gain := cell.difference):
                other = by_row[table.baseline_of(cell.row, baseline)]
                is_clear = abs(gain.mean) > difference_margin(gain, cell.accuracy, other.accuracy)
                verdict = (better if gain.mean > 0 else "Worse") if is_clear else "No clear difference"
                verdicts[verdict].append(f"{cell.name} ({100 * gain.mean:+.1f})")
            elif not is_compared and (cell.is_best or len(by_row) == 1):
                verdict = "Only" if len(by_row) == 1 else "Tied with it" if verdicts["Best"] else "Best"
                verdicts[verdict].append(f"{cell.name} ({cell.accuracy.mean:.1%})")
        if is_compared and not verdicts[better]:
            verdicts[better] = ["none"]
        order = ["Only", "Best", "Tied with it", better, "No clear difference", "Worse", "Failed"]
        sentences.append(" ".join([f"{column}.", *(f"{v}: {'; '.join(verdicts[v])}." for v in order if verdicts[v])]))
    return sentences


def _columns(table: Table) -> list[str]:
    return [*table.columns, MEAN] if table.has_mean else table.columns


def _is_of_sites(table: Table) -> bool:
    """Such tables have many columns, and must fit a terminal."""
    return table.has_site_images or (table.is_balanced and table.has_mean)


def _unit(table: Table) -> str:
    """What the intervals are over."""
    units = {record.result.group_unit or record.result.unit for record in table.records}
    return "s or ".join(sorted(units))


def _sizes(table: Table, cells: pd.DataFrame) -> dict[str, int]:
    """How many of the `_unit` each column has."""
    sizes = {cell.column: cell.runs[0].result.by_group.get("n", len(cell.runs[0].ids)) for cell in cells.itertuples()}
    return {column: sizes[column] for column in table.columns}


def _titles(table: Table, cells: pd.DataFrame, columns: list[str], for_paper: bool) -> list[str]:
    sizes = {} if for_paper else _sizes(table, cells)
    return [f"{column} (n = {sizes[column]:,})" if column in sizes else column for column in columns]


def _row_starts(table: Table, cells: pd.DataFrame, for_paper: bool) -> tuple[list[str], dict[str, list[Entry]]]:
    """The columns that say what each row is: its name in the sweep, its norm, and the settings in which rows differ."""
    if table.has_site_images:
        starts = {}
        for row, method in table.methods.items():
            protocol = table.in_row(row)[0].protocol
            site_images = f"{protocol.site_images}{' of one class' if protocol.site_of_one_class else ''}"
            starts[row] = [" ".join([method, *marks(table.in_row(row))]), site_images]
        return ["Method", "Site images"], {row: [*map(Entry, start)] for row, start in starts.items()}
    if for_paper:
        return ["Method"], {cell.row: [Entry(cell.name)] for cell in cells.itertuples()}
    header, starts = ["Norm", *short_keys(table.row_keys).values()], {}
    for row in table.names:
        records = table.in_row(row)
        values = [value_text(records[0].settings.get(key, "")) for key in table.row_keys]
        starts[row] = [" ".join([records[0].norm, *marks(records)]), *values]
    if any(not set(name.split(", ")) <= set(row.split(", ")) for row, name in table.names.items()):
        header, starts = ["Name", *header], {row: [table.names[row], *start] for row, start in starts.items()}
    return header, {row: [*map(Entry, start)] for row, start in starts.items()}


def _summary_text(summary: Summary, sign: str = "") -> str:
    text = f"{100 * summary.mean:{sign}.2f}" + ("" if summary.ci95 is None else f" ± {100 * summary.ci95:.2f}")
    seeds = summary.seed_ci95
    return text if seeds is None else f"{text} ({len(summary.by_seed)} seeds: ± {100 * seeds:.2f})"


def _cell_text(cell: Cell, summary: Summary, for_paper: bool, sign: str = "") -> str:
    if not for_paper:
        return _summary_text(summary, sign) + _failed(cell)
    margin = f" ± {max(100 * summary.margin, 0.1):.1f}" if summary.margin else ""  # never rounded down to 0
    return f"{100 * summary.mean:{sign}.1f}{margin}{_failed(cell)}"


def _failed(cell: Cell) -> str:
    return " (failed)" if cell.failure else ""


def _published_texts(table: Table, cells: list[Cell], for_paper: bool) -> list[str]:
    decimals = 1 if for_paper else 2
    by_column = {cell.column: cell.published for cell in cells if cell.published}
    texts = {
        column: f"{published.accuracy:.{decimals}f}"
        if published.ci95 is None
        else f"{published.accuracy} ± {published.ci95}"
        for column, published in by_column.items()
    }
    if len(by_column) == len(table.columns):
        texts[MEAN] = f"{fmean(published.accuracy for published in by_column.values()):.{decimals}f}"
    return [texts.get(column, "") for column in _columns(table)]


def _intervals(table: Table, cells: pd.DataFrame, for_paper: bool) -> str:
    counts = [f"{n:,}" for n in _sizes(table, cells).values()] if for_paper else ["n"]
    sizes = " / ".join(counts if len(set(counts)) > 1 else counts[:1])
    over = f"± the 95% interval over the {sizes} {_unit(table)}s"
    seeds = sorted({len(summary.by_seed) for summary in cells.accuracy})
    if all(summary.ci95 is None for summary in cells.accuracy):
        return "± the 95% interval over the training seeds, where there are several."
    if seeds == [1]:
        return f"{over}. One training seed each, so the spread over seeds is not known."
    if for_paper:
        return f"{over} and over {' or '.join(map(str, seeds))} training seeds, combined in quadrature."
    return f"{over}. With several training seeds, the interval over those is in parentheses."


def _failures(cells: pd.DataFrame) -> list[str]:
    failed = cells[(cells.failure != "") & (cells.column != MEAN)].drop_duplicates(["row", "evaluation"])
    return [f"Failed, in {cell.name}, {cell.evaluation}, {cell.failure}." for cell in failed.itertuples()]


def _warnings(cells: pd.DataFrame) -> list[str]:
    """Failed runs, and test images that were trained on."""
    notes = _failures(cells)
    for column, of_column in cells[cells.column != MEAN].groupby("column", sort=False):
        if copies := max(run.protocol.test_images_trained_on or 0 for runs in of_column.runs for run in runs):
            notes.append(f"In {column}, {copies:,} test images are copies of training or validation images.")
    return notes


def _row_remarks(table: Table, for_paper: bool) -> list[str]:
    if for_paper:
        labels = {method: label(table.in_row(row)[0], table.row_keys) for row, method in table.methods.items()}
        return [f"{method} is {in_full}." for method, in_full in labels.items() if method != in_full]
    return ["An empty setting is at its default, or does not apply."] if table.row_keys else []


def _run_remarks(table: Table, cells: pd.DataFrame) -> list[str]:
    """What a cell's mean hides: repeats, runs that ended early and pooled precisions. Then what all runs share."""
    notes = []
    for cell in cells[cells.column != MEAN].drop_duplicates(["row", "evaluation"]).itertuples():
        place = f"{table.names[cell.row]}, {cell.evaluation}"
        for repeats in grouped(cell.runs, lambda run: run.seed).values():
            if len(repeats) > 1:
                folders = " and ".join(str(run.folder) for run in repeats)
                notes.append(f"Repeats, averaged and counted as one seed, in {place}: {folders}.")
        if any(run.result.stopped_early for run in cell.runs):
            lengths = ", ".join(f"seed {r.seed} ran {r.result.steps_trained or 'an unknown number'}" for r in cell.runs)
            notes.append(f"Stopped early, in {place}: of {cell.runs[0].result.config.max_steps} steps, {lengths}.")

    records = table.records
    by_precision = grouped(records, lambda record: str(record.settings.get(PRECISION, "32-true")))
    in_columns = table.runs.groupby("column").record.agg(
        lambda of_column: len({r.settings.get(PRECISION) for r in of_column})
    )
    if PRECISION not in table.row_keys and in_columns.max() > 1:
        parts = [
            f"{len(runs)} run(s) in {precision}, with seed(s) {', '.join(map(str, sorted({r.seed for r in runs})))}"
            for precision, runs in sorted(by_precision.items())
        ]
        notes.append(f"Precisions are pooled: {'; '.join(parts)}.")

    shared = [key for key in RECIPE if all(r.settings.get(key) == records[0].settings.get(key) for r in records)]
    if any(record.result.stopped_early for record in records):
        shared = [key for key in shared if key != "trainer.max_steps"]
    notes.append(f"Split: {'; or '.join(sorted({record.protocol.split_text for record in records}))}.")
    if recipe := settings_text(records[0].settings, shared):
        notes.append(f"All runs: {recipe}.")
    return notes

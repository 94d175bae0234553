"""The formats of a report that have figures. Only these wait for matplotlib."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from mnorm.reports import figures, sheets
from mnorm.reports.cells import Part
from mnorm.reports.render import Gallery, Picture, Section
from mnorm.reports.sheets import Sheet
from mnorm.reports.tables import MEAN
from mnorm.runs.folder import RunFolder


def html_sections(parts: Sequence[Part], sheets_of: Callable[[Part], list[Sheet]]) -> list[Section]:
    styles, sections = _styles(parts), []
    for part in parts:
        galleries = [_gallery(figure, styles) for figure in figures.figures_of(part.table, part.cells)]
        sections.append(Section(sheets_of(part), sheets.findings(*part), galleries, list(_by_class(part))))
    return sections


def as_pdf(parts: Sequence[Part], creator: str) -> bytes:
    pages = [(table.title, figure) for table, cells, _ in parts for figure in figures.figures_of(table, cells)]
    return figures.as_pdf(pages, _styles(parts), creator)


def as_svg(parts: Sequence[Part]) -> str:
    panels = [
        panel._replace(title=f"{table.title}: {panel.title}")
        for table, cells, _ in parts
        for panel in figures.accuracy_panels(table, cells)
    ]
    svg = figures.as_svg(panels, _styles(parts)).decode()
    return svg[svg.index("<svg") :]  # an XML declaration may not follow the opening comment


def _styles(parts: Sequence[Part]) -> figures.Styles:
    """The rows take the clearest colours, ahead of the layers."""
    styles = figures.Styles()
    styles |= {name: styles[name] for part in parts for name in part.cells.name}
    return styles


def _gallery(figure: figures.Figure, styles: figures.Styles) -> Gallery:
    pictures = [Picture("svg+xml", figures.as_svg([panel], styles), panel.title) for panel in figure.panels]
    return Gallery(figure.caption, pictures, {name: styles[name] for name in figure.legend})


def _by_class(part: Part) -> Iterator[tuple[Sheet, list[Gallery]]]:
    """For each column with fixed classes: the accuracy by class, and each row's confusion matrix and worst errors."""
    for column, cells in part.cells[part.cells.column != MEAN].groupby("column", sort=False):
        predictions, galleries = {}, []
        for cell in cells.itertuples():
            if of_runs := [pairs for run in cell.runs if (pairs := run.predictions()) is not None]:
                predictions[cell.name] = of_runs
                caption = f"{cell.name}: the confusion matrix over all seeds"
                pictures = [Picture("png", figures.confusion_png(np.concatenate(of_runs)), "confusion")]
                if (mistakes := RunFolder(cell.runs[0].folder).mistakes).is_file():
                    caption += f", and the most confident errors of seed {cell.runs[0].seed}"
                    pictures.append(Picture("jpeg", mistakes.read_bytes(), "errors"))
                galleries.append(Gallery(f"{caption}.", pictures, {}))
        if predictions:
            yield sheets.class_sheet(column, predictions), galleries

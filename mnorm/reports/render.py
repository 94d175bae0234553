"""Lays sheets out for the terminal, Markdown, LaTeX and HTML. In each, users' names stay text."""

import re
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import rich.box
import rich.console
import rich.table
from rich.text import Text

from mnorm.reports.sheets import VERDICTS, Entry, Sheet
from mnorm.reports.templates import render
from mnorm.text import encodable, printable

LATEX = {
    **{sign: rf"\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # at the start of a row, \\ would take these as its own
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "–": "--", "→": r"$\rightarrow$"},
    **{"†": r"$\dagger$", "‡": r"$\ddagger$", "±": r"$\pm$"},
}


class LineStyle(NamedTuple):
    colour: str
    dashes: str


class Picture(NamedTuple):
    format: str  # the second part of its media type
    content: bytes
    title: str


class Gallery(NamedTuple):
    """A figure on the page. Each panel is a picture, so that the page can lay them out for its width."""

    caption: str
    pictures: list[Picture]
    legend: dict[str, LineStyle]


class Section(NamedTuple):
    """All about one table. Only HTML shows pictures."""

    sheets: Sequence[Sheet]
    findings: Sequence[str] = ()
    galleries: Sequence[Gallery] = ()
    by_class: Sequence[tuple[Sheet, list[Gallery]]] = ()


def print_sheets(sheets: Sequence[Sheet]) -> None:
    def shown(text: str, style: str = "") -> Text:
        return Text(encodable(printable(text), sys.stdout), style)

    console = rich.console.Console(highlight=False, force_jupyter=False)
    if not console.is_terminal:
        console.width = 10_000  # output to a file or pipe is not wrapped
    for sheet in sheets:
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for title in sheet.header:
            table.add_column(shown(title), overflow="fold")
        for row in sheet.rows:
            table.add_row(*(shown(entry.text, "bold" if entry.is_bold else "") for entry in row))
        notes = [shown(note, "dim") for note in sheet.legend + sheet.remarks]
        for part in (shown(sheet.title, "bold"), "", table, "", *notes, ""):
            console.print(part)


def as_markdown(sections: Sequence[Section]) -> str:
    contents, parts = [], []
    for section in sections:
        title = section.sheets[0].title
        anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")  # as GitHub makes it from a heading
        contents += [f"- [{_markdown(title)}](#{anchor})", *(f"  - {_markdown(text)}" for text in section.findings)]
        for sheet in section.sheets:
            rows = [[*map(_markdown, sheet.header)], ["---"] * len(sheet.header)]
            rows += [_texts(row, _markdown, "**{}**") for row in sheet.rows]
            table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
            parts += [f"## {_markdown(sheet.title)}", table, "\n".join(map(_markdown, sheet.legend + sheet.remarks))]
    return "\n\n".join(["## Summary", "\n".join(contents), VERDICTS, *parts]) + "\n"


def as_latex(sheets: Sequence[Sheet]) -> str:
    """A float for each sheet, with its legend as the caption. One that is wider than the text is scaled down."""
    lines = [r"% Needs \usepackage{booktabs,graphicx}"]
    for sheet in sheets:
        name = "-".join(re.findall("[a-z0-9]+", sheet.title.lower()))
        alignment = "l" * sheet.labels + "c" * (len(sheet.header) - sheet.labels)
        lines += [
            "",
            *(f"% {printable(remark)}" for remark in sheet.remarks),
            r"\begin{table}",
            r"\centering\small",
            rf"\caption{{{_latex(' '.join([f'{sheet.title}.', *sheet.legend]))}}}",
            rf"\label{{tab:{name}}}",
            r"\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            " & ".join(map(_latex, sheet.header)) + r" \\",
            r"\midrule",
            *(" & ".join(_texts(row, _latex, r"\textbf{{{}}}")) + r" \\" for row in sheet.rows),
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
        ]
    return "\n".join(lines) + "\n"


def as_html(sections: Sequence[Section], is_page: bool) -> str:
    """A whole page with its pictures inside, or only the part that a notebook shows."""
    return render("report.html.j2", sections=sections, verdicts=VERDICTS, is_page=is_page)


def _texts(row: list[Entry], escape: Callable[[str], str], bold: str) -> list[str]:
    return [bold.format(escape(entry.text)) if entry.is_bold else escape(entry.text) for entry in row]


def _markdown(text: str) -> str:  # an underscore inside a word is no emphasis
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def _latex(text: str) -> str:
    return re.sub(r"^-(?=\d)", "$-$", printable(text).translate(str.maketrans(LATEX)))

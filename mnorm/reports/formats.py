"""Lays sheets out for the terminal, Markdown and LaTeX. In each, names stay text."""

import re
import sys
from collections.abc import Callable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mnorm.reports.sheets import Entry, Sheet
from mnorm.reports.summary import METHOD, Contents
from mnorm.runs.printing import encodable

LATEX = {
    **{sign: rf"\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # at the start of a row, \\ would take these as its own
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "–": "--", "†": r"\dag{}", "‡": r"\ddag{}"},
}


def printable(text: str) -> str:
    return "".join(sign if sign.isprintable() else " " for sign in text)


def print_sheets(sheets: Sequence[Sheet]) -> None:
    def shown(text: str) -> str:
        return encodable(printable(text), sys.stdout)

    console = Console(highlight=False, force_jupyter=False)
    if not console.is_terminal:
        console.width = 10_000  # output to a file or pipe is not wrapped
    for sheet in sheets:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for title in sheet.header:
            table.add_column(Text(shown(title)), overflow="fold")
        for row in sheet.rows:
            table.add_row(*(Text(shown(entry.text), "bold" * entry.is_bold) for entry in row))
        console.print(Text(f"{shown(sheet.title)}\n", "bold"), table)
        console.print(Text("\n".join(["", *map(shown, sheet.notes), ""]), "dim"))


def cell_texts(row: list[Entry], escape: Callable[[str], str], bold: str) -> list[str]:
    return [bold.format(escape(entry.text)) if entry.is_bold else escape(entry.text) for entry in row]


def as_markdown(contents: Sequence[Contents], sheets: Sequence[Sheet]) -> str:
    def escape(text: str) -> str:  # an underscore inside a word is no emphasis
        return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))

    lines = []
    for title, findings in contents:
        anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")  # as GitHub makes it from a heading
        lines += [f"- [{escape(title)}](#{anchor})", *(f"  - {escape(finding)}" for finding in findings)]
    parts = ["## Summary", "\n".join(lines), METHOD]
    for sheet in sheets:
        rows = [[*map(escape, sheet.header)], ["---"] * len(sheet.header)]
        rows += [cell_texts(row, escape, "**{}**") for row in sheet.rows]
        table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        parts += [f"## {escape(sheet.title)}", table, "\n".join(map(escape, sheet.notes))]
    return "\n\n".join(parts) + "\n"


def as_latex(sheets: Sequence[Sheet]) -> str:
    def escape(text: str) -> str:
        return printable(text).translate(str.maketrans(LATEX))

    lines = [r"% Needs \usepackage{booktabs}"]
    for sheet in sheets:
        lines += [
            r"\begin{table}",
            r"\centering\small",
            rf"\caption{{{escape(' '.join([f'{sheet.title}.', *sheet.notes]))}}}",
        ]
        lines += [rf"\begin{{tabular}}{{{'l' * len(sheet.header)}}}", r"\toprule"]
        lines += [" & ".join(map(escape, sheet.header)) + r" \\", r"\midrule"]
        lines += [" & ".join(cell_texts(row, escape, r"\textbf{{{}}}")) + r" \\" for row in sheet.rows]
        lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]
    return "\n".join(lines)

"""Lays sheets out for the terminal, Markdown, LaTeX and HTML. In each, names stay text."""

import base64
import html
import re
import sys
from collections.abc import Callable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mnorm.reports.sheets import Entry, Sheet
from mnorm.runs.printing import encodable

LATEX = {
    **{sign: rf"\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # at the start of a row, \\ would take these as its own
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "–": "--", "†": r"\dag{}", "‡": r"\ddag{}"},
}
PAGE_STYLE = "font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem"
# Within one class, so that it does not restyle a notebook.
STYLE = """
.mnorm h2 { margin-top: 2.5rem; font-size: 1.2rem; overflow-wrap: anywhere }
.mnorm div { overflow-x: auto }
.mnorm table { border-collapse: collapse; font-variant-numeric: tabular-nums }
.mnorm th, .mnorm td { padding: .3rem .8rem; text-align: left; border-bottom: 1px solid #ddd }
.mnorm td + td { white-space: nowrap }
.mnorm th { border-bottom: 2px solid }
.mnorm p, .mnorm figcaption { opacity: .75; font-size: .9rem; margin: .3rem 0 }
.mnorm figure { margin: 2rem 0 }
.mnorm img { max-width: 100% }
"""


def _printable(text: str) -> str:
    return "".join(sign if sign.isprintable() else " " for sign in text)


def print_sheets(sheets: Sequence[Sheet]) -> None:
    def shown(text: str) -> str:
        return encodable(_printable(text), sys.stdout)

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


def _texts(row: list[Entry], escape: Callable[[str], str], bold: str) -> list[str]:
    return [bold.format(escape(entry.text)) if entry.is_bold else escape(entry.text) for entry in row]


def as_markdown(sheets: Sequence[Sheet]) -> str:
    def escape(text: str) -> str:  # an underscore inside a word is no emphasis
        return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _printable(text))

    parts = []
    for sheet in sheets:
        rows = [[*map(escape, sheet.header)], ["---"] * len(sheet.header)]
        rows += [_texts(row, escape, "**{}**") for row in sheet.rows]
        table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        parts += [f"## {escape(sheet.title)}", table, "\n".join(map(escape, sheet.notes))]
    return "\n\n".join(parts) + "\n"


def as_latex(sheets: Sequence[Sheet]) -> str:
    def escape(text: str) -> str:
        return _printable(text).translate(str.maketrans(LATEX))

    lines = [r"% Needs \usepackage{booktabs}"]
    for sheet in sheets:
        lines += [
            r"\begin{table}",
            r"\centering\small",
            rf"\caption{{{escape(' '.join([f'{sheet.title}.', *sheet.notes]))}}}",
        ]
        lines += [rf"\begin{{tabular}}{{{'l' * len(sheet.header)}}}", r"\toprule"]
        lines += [" & ".join(map(escape, sheet.header)) + r" \\", r"\midrule"]
        lines += [" & ".join(_texts(row, escape, r"\textbf{{{}}}")) + r" \\" for row in sheet.rows]
        lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]
    return "\n".join(lines)


def as_html(sections: Sequence[tuple[Sequence[Sheet], dict[str, bytes]]]) -> str:
    """Each section is its sheets, and its figures as SVG by their captions."""

    def escape(text: str) -> str:
        return html.escape(_printable(text))

    lines = [f'<style>{STYLE}</style>\n<section class="mnorm">']
    for sheets, figures in sections:
        for sheet in sheets:
            lines += [f"<h2>{escape(sheet.title)}</h2>", "<div><table>"]
            lines += ["<tr>" + "".join(f"<th>{escape(title)}</th>" for title in sheet.header) + "</tr>"]
            for row in sheet.rows:
                lines += ["<tr>" + "".join(f"<td>{text}</td>" for text in _texts(row, escape, "<b>{}</b>")) + "</tr>"]
            lines += ["</table></div>", *(f"<p>{escape(note)}</p>" for note in sheet.notes)]
        for caption, svg in figures.items():
            image = f'<img alt="{escape(caption)}" src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}">'
            lines += [f"<figure>{image}<figcaption>{escape(caption)}</figcaption></figure>"]
    return "\n".join([*lines, "</section>"])


def as_html_page(content: str) -> str:
    lines = ["<!doctype html>", '<html lang="en">', '<meta charset="utf-8">']
    lines += ['<meta name="viewport" content="width=device-width, initial-scale=1">', "<title>mnorm report</title>"]
    return "\n".join([*lines, f'<body style="{PAGE_STYLE}">', "<h1>mnorm report</h1>", content, "</html>", ""])

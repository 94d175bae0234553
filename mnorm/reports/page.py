"""Lays a report out as HTML, with its pictures inside. Names stay text."""

import base64
import html
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mnorm.reports.classes import ByClass
from mnorm.reports.formats import cell_texts, printable
from mnorm.reports.plotting import Figure
from mnorm.reports.sheets import Sheet
from mnorm.reports.summary import METHOD, Contents

PAGE_STYLE = "font: 15px/1.5 system-ui, sans-serif; max-width: 80rem; margin: 2rem auto; padding: 0 1rem"
# Within one class, so that it does not restyle a notebook.
STYLE = """
.mnorm { overflow-wrap: anywhere }
.mnorm h2 { margin-top: 2.5rem; font-size: 1.2rem }
.mnorm .sheet { overflow-x: auto }
.mnorm table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
.mnorm th, .mnorm td { padding: .3rem .6rem; text-align: left; border-bottom: 1px solid #ddd }
.mnorm th { border-bottom: 2px solid }
.mnorm p, .mnorm figcaption { opacity: .75; font-size: .9rem; margin: .3rem 0 }
.mnorm figure { margin: 2rem 0 }
.mnorm .panels { display: flex; flex-wrap: wrap; gap: .5rem 1rem; align-items: flex-start }
.mnorm img { max-width: 100% }
.mnorm .legend span { display: inline-block; margin-right: 1.2rem; font-size: .9rem }
.mnorm .legend i { display: inline-block; width: 1.5rem; margin-right: .4rem; vertical-align: middle }
.mnorm summary { cursor: pointer; margin: .5rem 0 }
"""


class Section(NamedTuple):
    sheets: Sequence[Sheet]
    figures: Sequence[Figure] = ()
    by_class: Sequence[ByClass] = ()


def as_html(contents: Sequence[Contents], sections: Sequence[Section]) -> str:
    lines = [f'<style>{STYLE}</style>\n<section class="mnorm">', *_summary(contents)]
    for number, section in enumerate(sections):
        for place, sheet in enumerate(section.sheets):
            anchor = f' id="table-{number}"' * (place == 0)
            lines += [f"<h2{anchor}>{_escape(sheet.title)}</h2>", *_sheet(sheet)]
        lines += map(_figure, section.figures)
        for sheet, figures in section.by_class:
            lines += [f"<details><summary>{_escape(sheet.title)}</summary>", *_sheet(sheet)]
            lines += [*map(_figure, figures), "</details>"]
    return "\n".join([*lines, "</section>"])


def as_html_page(content: str) -> str:
    lines = ["<!doctype html>", '<html lang="en">', '<meta charset="utf-8">']
    lines += ['<meta name="viewport" content="width=device-width, initial-scale=1">', "<title>mnorm report</title>"]
    return "\n".join([*lines, f'<body style="{PAGE_STYLE}">', "<h1>mnorm report</h1>", content, "</html>", ""])


def _escape(text: str) -> str:
    return html.escape(printable(text))


def _summary(contents: Sequence[Contents]) -> Iterator[str]:
    if contents:
        yield "<h2>Summary</h2><ul>"
        for number, (title, findings) in enumerate(contents):
            items = "".join(f"<li>{_escape(finding)}</li>" for finding in findings)
            yield f'<li><a href="#table-{number}">{_escape(title)}</a><ul>{items}</ul></li>'
        yield f"</ul><p>{METHOD}</p>"


def _sheet(sheet: Sheet) -> Iterator[str]:
    yield '<div class="sheet"><table>'
    yield "<tr>" + "".join(f"<th>{_escape(title)}</th>" for title in sheet.header) + "</tr>"
    for row in sheet.rows:
        yield "<tr>" + "".join(f"<td>{text}</td>" for text in cell_texts(row, _escape, "<b>{}</b>")) + "</tr>"
    yield "</table></div>"
    yield from (f"<p>{_escape(note)}</p>" for note in sheet.notes)


def _figure(figure: Figure) -> str:
    legend = "".join(
        f'<span><i style="border-top: 3px {dashes} {colour}"></i>{_escape(name)}</span>'
        for name, (colour, dashes) in figure.legend.items()
    )
    images = "".join(
        f'<img alt="{_escape(title)}" src="data:image/{kind};base64,{base64.b64encode(content).decode()}">'
        for kind, content, title in figure.pictures
    )
    caption = f"<figcaption>{_escape(figure.caption)}</figcaption>"
    return f'<figure>{caption}<div class="legend">{legend}</div><div class="panels">{images}</div></figure>'

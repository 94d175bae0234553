"""The files that `mnorm report` writes."""

import base64
import csv
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from mnorm.reports import figures
from mnorm.reports.plotting import Line, Panel, draw
from mnorm.reports.records import find_records
from mnorm.reports.tables import build_tables
from tests.command import FEW_SHOT, curve, events

NAME = r"=1+1 <script>x</script> | $a^{$ 50% _b_ & \input [red]"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.figures = set(), "", []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            svg = base64.b64decode(dict(attributes)["src"].removeprefix("data:image/svg+xml;base64,"))
            self.figures.append("".join(ElementTree.fromstring(svg).itertext()))

    def handle_data(self, data):
        self.text += data


def test_a_name_stays_text(mnorm, domain_run):
    domain_run("run", [1, 0], protocol__target=NAME)
    assert NAME in mnorm("report run --output r.html --output r.tex --output r.csv --output r.md --output r.svg")
    assert NAME in "".join(ElementTree.parse("r.svg").getroot().itertext())
    page = Page("r.html")
    assert NAME in page.text
    assert NAME in page.figures[0]
    assert "script" not in page.tags
    assert next(csv.DictReader(Path("r.csv").read_text().splitlines()))["column"] == f"'{NAME}"
    assert r"\$a\textasciicircum{}\{\$ 50\% \_b\_ \& \textbackslash{}input" in Path("r.tex").read_text()
    assert r"\<script\>x\</script\> \| \$a^{\$ 50% \_b\_ \& \\input \[red\]" in Path("r.md").read_text()


def test_the_figures_show_the_runs_own_values(mnorm):
    mnorm("fit", FEW_SHOT, "--model.norm tasknorm_i --trainer.log_every_n_steps 1 --run_dir runs/a")
    mnorm("fit", FEW_SHOT, "--model.norm tasknorm_i --data.train_queries 1 --run_dir runs/b")
    mnorm("test --ckpt_path runs/a/checkpoints/best.ckpt --data.shots 2 --run_dir runs/c")
    mnorm.run("fit", FEW_SHOT, "--trainer.max_time 00:00:00:00 --run_dir runs/cut")
    status, _, err = mnorm.run("report runs --output r.html")
    assert (status, "1 unfinished run(s) left out: runs/cut" in err) == (0, True)
    mnorm("test --ckpt_path runs/cut/checkpoints/last.ckpt --run_dir early")
    assert "metanorm, train_queries=2, weights_of_step=0" in mnorm("report runs early")
    axes = ["3-way 2-shot", "cross-entropy", "queries in a training episode", "shots", "support set", "true moments"]
    assert all(label in figure for label, figure in zip(axes, Page("r.html").figures, strict=True))
    assert not re.search(r'(src|href)="(?!data:)', Path("r.html").read_text())

    (table,) = build_tables(find_records([Path("runs/a"), Path("runs/b")])[0])
    drawn = next(figures._curves(table)).lines["tasknorm_i, train_queries=2"]
    assert list(zip(drawn.x, drawn.y, strict=True)) == curve("runs/a", "train/cross_entropy")
    assert next(figures._by_target_set(table)).lines["tasknorm_i"].x == [3, 6]


def test_the_accuracy_figure_has_the_cells_that_ran_and_their_mean(mnorm, domain_run):
    for norm, target, right in [("cbn", "a", 20), ("cbn", "b", 90), ("tbn", "b", 50)]:
        changes = {"config__model__norm": norm, "protocol__target": target, "transductive": norm == "tbn"}
        domain_run(norm + target, [1] * right + [0] * (100 - right), **changes)
    panel = figures._accuracies(*build_tables(find_records([Path()])[0]))
    assert panel.categories == ["a", "b", "Mean"]
    assert panel.lines["cbn"].y == pytest.approx([20, 90, 55])
    assert panel.lines["tbn †"] == ((1,), (50,), (pytest.approx(9.617, abs=1e-3),))  # Wilson's: 40.38 to 59.62
    for _ in range(2):  # it may overwrite its own file
        mnorm("report . --output accuracy.svg")
    Path("drawing.svg").write_text("<svg/>")
    assert "something other than a report" in mnorm.refused("report . --output drawing.svg")


def test_a_row_keeps_its_colour_where_another_is_missing():
    svg = draw([Panel("", "", "", {"second": Line([0, 1], [0, 1])})], rows=["first", "second"]).decode()
    assert ("#1f77b4" in svg, "#ff7f0e" in svg) == (False, True)  # matplotlib's first and second colour


def test_alpha_is_the_one_that_the_run_logged(mnorm):
    mnorm("fit", FEW_SHOT, "--model.norm tasknorm_i --model.lr 0.1 --run_dir run")  # its last rate is next to 0
    mnorm("test --ckpt_path run/checkpoints/last.ckpt --run_dir last")
    (table,) = build_tables(find_records([Path("last")])[0])
    lines = next(figures._alphas(table)).lines
    assert len(lines) == sum(tag.startswith("alpha/") for tag in events("run").Tags()["scalars"]) == 4
    for layer, line in lines.items():
        assert line.y[line.x.index(3)] == pytest.approx(curve("run", f"alpha/{layer}")[-1][1], abs=1e-4)

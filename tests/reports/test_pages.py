"""The files that `mnorm report` writes."""

import base64
import csv
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from mnorm.reports import figures
from mnorm.reports.plotting import Line, Panel, figure_of, looks_for
from mnorm.reports.records import find_records
from mnorm.reports.tables import build_tables
from tests.command import FEW_SHOT, curve, events

NAME = r"=1+1 <script>x</script> | $a^{$ 50% _b_ & \input [red]"


def svg_text(svg):
    return " ".join(" ".join(ElementTree.fromstring(svg).itertext()).split())


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.figures = set(), "", []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.figures += [""] * (tag == "figure")
        if tag == "img" and (parts := dict(attributes)["src"].split(","))[0] == "data:image/svg+xml;base64":
            self.figures[-1] += svg_text(base64.b64decode(parts[1]))

    def handle_data(self, data):
        self.text += data


def test_a_name_stays_text(mnorm, domain_run):
    domain_run("run", [1, 0], protocol__target=NAME)
    assert NAME in mnorm("report run --output r.html --output r.tex --output r.csv --output r.md --output r.svg")
    assert NAME in svg_text(Path("r.svg").read_text())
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
    assert re.search(r"train_queries +weights_of_step.*\nmetanorm +2 +0 ", mnorm("report runs early"), re.DOTALL)
    axes = ["3-way 2-shot", "cross-entropy", "queries in a training episode", "shots", "support set", "true moments"]
    assert all(label in figure for label, figure in zip(axes, Page("r.html").figures, strict=True))
    assert not re.search(r'(src|href)="(?!data:|#)', Path("r.html").read_text())

    (table,) = build_tables(find_records([Path("runs/a"), Path("runs/b")])[0])
    drawn = next(figures._curves(table)).lines["tasknorm_i, train_queries=2"]
    assert list(zip(drawn.x, drawn.y, strict=True)) == curve("runs/a", "train/cross_entropy")
    assert next(figures._by_target_set(table)).lines["tasknorm_i"].x == [3, 6]


def test_the_accuracy_figure_has_the_cells_that_ran_and_their_mean(mnorm, domain_run):
    for norm, target, right in [("cbn", "a", 20), ("cbn", "b", 90), ("tbn", "b", 50)]:
        changes = {"config__model__norm": norm, "protocol__target": target, "transductive": norm == "tbn"}
        domain_run(norm + target, [1] * right + [0] * (100 - right), **changes)
    panels = {panel.title: panel.points for panel in figures._accuracies(*build_tables(find_records([Path()])[0]))}
    assert {title: points["cbn"].value for title, points in panels.items()} == pytest.approx(
        {"a": 20, "b": 90, "Mean": 55}
    )
    assert [title for title, points in panels.items() if "tbn †" in points] == ["b"]
    assert panels["b"]["tbn †"] == (50, pytest.approx(9.617, abs=1e-3))  # Wilson's: 40.38 to 59.62
    for _ in range(2):  # it may overwrite its own file
        mnorm("report . --output accuracy.svg")
    Path("drawing.svg").write_text("<svg/>")
    assert "something other than a report" in mnorm.refused("report . --output drawing.svg")


def test_a_row_keeps_its_colour_where_another_is_missing():
    figure = figure_of("", [Panel("", "", "", {"second": Line([0, 1], [0, 1])})], looks_for(["first", "second"]))
    svg = figure.pictures[0].content.decode()
    assert figure.legend == {"second": ("#ff7f0e", "solid")}
    assert ("#1f77b4" in svg, "#ff7f0e" in svg) == (False, True)  # matplotlib's first and second colour


def test_the_summary_says_what_beats_the_baseline_and_links_to_the_table(mnorm, domain_run):
    for norm, right in [("frozen", 50), ("gn", 80), ("ln", 51), ("cbn", 20)]:
        domain_run(norm, [1] * right + [0] * (100 - right), config__model__norm=norm)
    mnorm("report . --baseline frozen --output r.html --output r.md")
    finding = "paint. Better than frozen: gn (+30.0). No clear difference: ln (+1.0). Worse: cbn (-30.0)."
    assert finding in Page("r.html").text
    assert finding in Path("r.md").read_text()
    page = Path("r.html").read_text()
    assert re.findall(r'href="#(.*?)"', page) == re.findall(r' id="(.*?)"', page) == ["table-0"]
    mnorm("report . --output r.html")
    assert "paint. Best: gn (80.0%)." in Page("r.html").text


@pytest.mark.parametrize(
    ("frozen", "gn", "finding"),
    [
        ({0: 30, 1: 50}, {0: 50, 1: 70}, "Better than frozen: gn (+20.0)."),  # 20 points with each seed
        ({0: 30, 1: 50}, {0: 50, 2: 70}, "No clear difference: gn (+20.0)."),
        ({0: 30, 1: 50}, {1: 60}, "No clear difference: gn (+20.0)."),
        ({1: 40}, {0: 50, 1: 70}, "No clear difference: gn (+20.0)."),
        ({0: 40, 1: 40}, {2: 60, 3: 60}, "Better than frozen: gn (+20.0)."),
    ],
)
def test_the_summary_counts_the_spread_of_seeds_that_cannot_be_paired(mnorm, domain_run, frozen, gn, finding):
    for norm, by_seed in [("frozen", frozen), ("gn", gn)]:
        for seed, right in by_seed.items():
            scores = [1] * right + [0] * (100 - right)
            domain_run(f"{norm}{seed}", scores, config__model__norm=norm, config__seed_everything=seed)
    mnorm("report . --baseline frozen --output r.md")
    text = Path("r.md").read_text()
    assert finding in text
    assert ("seeds are not paired: gn." in text) == (frozen.keys() != gn.keys())


def test_each_differing_setting_has_a_column_and_long_names_become_numbers(mnorm, domain_run):
    for number, (norm, rate, decay) in enumerate([("gn", 0.1, 0.125), ("gn", 0.25, 0.5), ("ln", 0.1, 0.5)]):
        settings = {"config__model__norm": norm, "config__model__lr": rate, "config__model__weight_decay": decay}
        domain_run(str(number), [1, 0], config__model__head_lr=rate, **settings)
    mnorm("report . --output r.md --baseline", Path("gn #2"))
    text = Path("r.md").read_text()
    assert "| Norm | head_lr | lr | weight_decay | paint" in text
    assert "| gn \\#1 | 0.1 | 0.1 | 0.125 |" in text
    assert "| ln | 0.1 | 0.1 | 0.5 |" in text
    assert "difference from gn \\#2" in text


def test_alpha_is_the_one_that_the_run_logged(mnorm):
    mnorm("fit", FEW_SHOT, "--model.norm tasknorm_i --model.lr 0.1 --run_dir run")  # its last rate is next to 0
    mnorm("test --ckpt_path run/checkpoints/last.ckpt --run_dir last")
    (table,) = build_tables(find_records([Path("last")])[0])
    lines = next(figures._alphas(table)).lines
    assert len(lines) == sum(tag.startswith("alpha/") for tag in events("run").Tags()["scalars"]) == 4
    for layer, line in lines.items():
        assert line.y[line.x.index(3)] == pytest.approx(curve("run", f"alpha/{layer}")[-1][1], abs=1e-4)

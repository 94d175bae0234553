"""The files that `mnorm report` writes."""

import base64
import csv
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from mnorm.reports.cells import cells_of
from mnorm.reports.figures import figures_of
from mnorm.reports.records import find_records
from mnorm.reports.tables import build_tables
from tests.command import DOMAINS, FEW_SHOT, curve, events
from tests.reports.runs import csv_lines

NAME = r"=1+1 <script>x</script> | $a^{$ 50% _b_ & \input [red]"

FORMATS = ("html", "tex", "csv", "md", "svg", "pdf")


def svg_text(svg):
    return " ".join(" ".join(ElementTree.fromstring(svg).itertext()).split())


def panels(*folders):
    """What the figures of one table show, by the label of the y axis and then of the x axis."""
    (table,) = build_tables(find_records(map(Path, folders))[0])
    found = {}
    for figure in figures_of(table, cells_of(table)):
        for panel in figure.panels:
            found.setdefault((panel.y_label, panel.x_label), {})[panel.title] = panel.lines
    return found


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
    assert NAME in mnorm("report run", *(f"--output r.{suffix}" for suffix in FORMATS))
    assert NAME in svg_text(Path("r.svg").read_text())
    page = Page("r.html")
    assert NAME in page.text
    assert NAME in page.figures[0]
    assert "script" not in page.tags
    assert next(csv.DictReader(Path("r.csv").read_text().splitlines()))["column"] == f"'{NAME}"
    assert r"\$a\textasciicircum{}\{\$ 50\% \_b\_ \& \textbackslash{}input" in Path("r.tex").read_text()
    assert r"\<script\>x\</script\> \| \$a^{\$ 50% \_b\_ \& \\input \[red\]" in Path("r.md").read_text()


def test_no_format_holds_a_control_character(mnorm, domain_run):
    domain_run("run", [1, 0], protocol__target="a\x1b[2J\n\udcff", protocol__split_rule="b\x1b\udcff")
    out = mnorm("report run", *(f"--output r.{suffix}" for suffix in FORMATS))
    for text in [out, *(Path(f"r.{suffix}").read_text() for suffix in FORMATS if suffix != "pdf")]:
        assert "\x1b" not in text
        assert "udcff" in text


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"cross_entropy": 33505, "last_train_cross_entropy": 900}, "diverged"),
        ({"chance": 0.9, "interval": [0.83, 0.94]}, "no better"),
    ],
)
def test_a_failed_run_says_so_in_every_format_and_is_never_the_best(mnorm, domain_run, fault, reason):
    for target in "ab":
        for norm, right in [("cbn", 30), ("gn", 90)]:
            changes = {"config__model__norm": norm, "protocol__target": target} | (
                fault if norm + target == "gna" else {}
            )
            domain_run(norm + target, [1] * right + [0] * (100 - right), **changes)
    assert reason in mnorm("report .", *(f"--output r.{suffix}" for suffix in FORMATS))
    assert [reason in line["failure"] for line in csv_lines(mnorm)] == [False, False, True, False]
    assert "gn (failed)" in svg_text(Path("r.svg").read_text())
    for suffix, bold in [("md", r"\*\*(\d\d)"), ("tex", r"textbf{(\d\d)"), ("html", r"<b>(\d\d)")]:
        text = Path(f"r.{suffix}").read_text()
        assert reason in text
        assert text.count("(failed)") >= 2  # its cell, and its row's mean
        assert re.findall(bold, text) == ["30", "30", "90"]  # cbn on a and in the mean, and gn on b
    assert "Best: cbn (30.0%). Failed: gn." in Page("r.html").text
    assert "fail" not in mnorm("report . --validation").lower()


def write_sweep(domain_run):
    for name, norm, counts in [("ERM", "cbn", (50, 52)), ("our_norm", "gn", (70, 72))]:
        for seed, right in enumerate(counts):
            scores, folder = [1] * right + [0] * (100 - right), f"method={name},seed_everything={seed}"
            domain_run(folder, scores, config__model__norm=norm, config__seed_everything=seed)


def test_latex_has_the_sweeps_names_one_interval_a_caption_and_a_label(mnorm, domain_run):
    write_sweep(domain_run)
    mnorm("report . --baseline our_norm --output r.tex")
    text = Path("r.tex").read_text()
    # Over images: t(99) = 1.984 and a deviation of 0.4974 give 9.87. Over seeds: t(1) = 12.706 and an error of 1.
    assert "\nERM & \\textbf{51.0 $\\pm$ 16.1} \\\\\n" in text
    assert "\nour\\_norm & " in text
    assert "\nERM & $-$20.0 $\\pm$ " in text
    assert len(set(re.findall(r"\\caption{.+}\n\\label{(tab:[a-z0-9-]+)}", text))) == 2


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_tables_and_figures_compile_in_a_paper(mnorm, domain_run):
    write_sweep(domain_run)
    domain_run("other", [1, 0], protocol__target=NAME, config__data__sources=["a"], transductive=True)
    mnorm("report . --baseline ERM --select oracle --output r.tex --output r.pdf")
    body = r"\begin{document}\input{r}\noindent\includegraphics[width=\linewidth]{r.pdf}\end{document}"
    Path("paper.tex").write_text(r"\documentclass{article}\usepackage{booktabs,graphicx}" + body)
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper.tex"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "Overfull" not in done.stdout


def test_each_class_has_its_count_and_accuracy(mnorm):
    mnorm.trained(DOMAINS)
    mnorm("report run --output r.html")
    rows = list(csv.DictReader(Path("run/predictions.csv").read_text().splitlines()))
    shown = re.sub(r"\s+", " ", Page("r.html").text)
    for label in {row["label"] for row in rows}:
        right = [row["prediction"] == label for row in rows if row["label"] == label]
        assert f" {label} {len(right)} {100 * sum(right) / len(right):.1f} " in shown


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

    drawn = panels("runs/a", "runs/b")
    lines = drawn["training cross-entropy", "update"]["3-way 1-shot"]
    (line,) = (line for name, line in lines.items() if "train_queries=2" in name)
    assert list(zip(line.x, line.y, strict=True)) == curve("runs/a", "train/cross_entropy")
    assert drawn["accuracy, %", "queries in a training episode"]["3-way 1-shot"]["tasknorm_i"].x == [3, 6]


def test_the_accuracy_figure_has_the_cells_that_ran_and_their_mean(mnorm, domain_run):
    for norm, target, right in [("cbn", "a", 20), ("cbn", "b", 90), ("tbn", "b", 50)]:
        changes = {"config__model__norm": norm, "protocol__target": target, "transductive": norm == "tbn"}
        domain_run(norm + target, [1] * right + [0] * (100 - right), **changes)
    drawn = panels(".")["", "accuracy, %"]
    assert {title: lines["cbn"].y[0] for title, lines in drawn.items()} == pytest.approx({"a": 20, "b": 90, "Mean": 55})
    assert [title for title, lines in drawn.items() if "tbn †" in lines] == ["b"]
    assert drawn["b"]["tbn †"].margins == [pytest.approx(9.617, abs=1e-3)]  # Wilson's: 40.38 to 59.62
    for _ in range(2):  # it may replace its own files
        mnorm("report . --output accuracy.svg --output figures.pdf")
    assert sorted(path.name for path in Path().glob("*.*")) == ["accuracy.svg", "figures.pdf"]


def test_a_row_keeps_its_colour_where_another_is_missing(mnorm, domain_run):
    for norm, target in [("cbn", "a"), ("gn", "a"), ("gn", "b")]:
        domain_run(norm + target, [1, 0], config__model__norm=norm, protocol__target=target, layers={})
    mnorm("report . --output r.html")
    pictures = re.findall(r'base64,(.*?)"', Path("r.html").read_text())
    both, only_gn, _ = (set(re.findall(rb"fill: (#\w+)", base64.b64decode(picture))) for picture in pictures)
    (of_cbn,) = both - only_gn
    assert only_gn < both
    mnorm("report cbna --output r.svg")
    assert of_cbn in Path("r.svg").read_bytes()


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


def test_each_differing_setting_has_a_column(mnorm, domain_run):
    for number, (norm, rate, decay) in enumerate([("gn", 0.1, 0.125), ("gn", 0.25, 0.5), ("ln", 0.1, 0.5)]):
        settings = {"config__model__norm": norm, "config__model__lr": rate, "config__model__weight_decay": decay}
        domain_run(str(number), [1, 0], config__model__head_lr=rate, **settings)
    mnorm("report . --output r.md")
    text = Path("r.md").read_text()
    assert "| Norm | head_lr | lr | weight_decay | paint" in text
    assert "| gn | 0.1 | 0.1 | 0.125 |" in text
    assert "| ln | 0.1 | 0.1 | 0.5 |" in text
    assert "gn, head_lr=0.25, lr=0.25, weight_decay=0.5" in panels(".")["", "accuracy, %"]["paint"]


def test_alpha_is_the_one_that_the_run_logged(mnorm):
    mnorm("fit", FEW_SHOT, "--model.norm tasknorm_i --model.lr 0.1 --run_dir run")  # its last rate is next to 0
    mnorm("test --ckpt_path run/checkpoints/last.ckpt --run_dir last")
    (lines,) = panels("last")["α", "images in the support set"].values()
    assert len(lines) == sum(tag.startswith("alpha/") for tag in events("run").Tags()["scalars"]) == 4
    for layer, line in lines.items():
        assert line.y[line.x.index(3)] == pytest.approx(curve("run", f"alpha/{layer}")[-1][1], abs=1e-4)

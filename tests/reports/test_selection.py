"""`mnorm report --select`, on made-up scores.

domainbed_choices.csv holds random scores, as counts of 32 images, with many ties. Its last column has the answers that
DomainBed's model_selection.py (commit b93c22a) gave for them, with each trial as an `hparams_seed`.
"""

import csv
import shutil
from pathlib import Path

import pytest

from mnorm import report
from tests.command import DOMAINS, results
from tests.reports.runs import csv_lines

TRIALS = list(csv.DictReader(Path(__file__).with_name("domainbed_choices.csv").read_text().splitlines()))
RATES = [0.1, 0.2, 0.3, 0.4]


@pytest.fixture
def run(domain_run):
    def write(folder, test, validation=0, norm="cbn", target="a", seed=0, lr=0.1, sources=None, **changes):
        changes |= {"config__model__norm": norm, "config__model__lr": lr, "config__seed_everything": seed}
        changes |= {"protocol__target": target, "protocol__sources": sources or sorted(set("abc") - {target})}
        changes |= {"config__data__sources": sources, "checkpoint__val_accuracy": validation / 32}
        right = validation if test is None else test
        domain_run(folder, [1] * right + [0] * (32 - right), split="val" if test is None else "test", **changes)

    return write


@pytest.mark.parametrize("folder", ["norm={norm},seed_everything={seed},target={target}/trial={trial}", "{n}"])
def test_each_rule_chooses_what_domainbed_chooses(mnorm, run, folder):
    for number, line in enumerate(TRIALS):
        path, sources = folder.format(n=number, **line), sorted(set("abc") - {line["target"]})
        shared = {"norm": line["norm"], "seed": int(line["seed"]), "lr": RATES[int(line["trial"])]}
        run(path, int(line["test"]), int(line["validation"]), target=line["target"], **shared)
        for source, other, score in zip(sources, sources[::-1], (line["first_fold"], line["second_fold"]), strict=True):
            run(f"{path}/fold={source}", int(score), target=source, sources=[other], **shared)

    for rule in ("source_validation", "leave_one_out", "oracle"):
        rows = report(".", select=rule).rows
        assert [(row.name, row.column) for row in rows] == [(norm, t) for norm in ("cbn", "gn") for t in "abc"]
        for row in rows:
            own = [line for line in TRIALS if (line["norm"], line["target"]) == (row.norm, row.column)]
            chosen = [line for line in own if rule in line["chosen_by"]]
            assert row.accuracy == pytest.approx(sum(int(line["test"]) for line in chosen) / 64)
            assert row.selected == "; ".join(f"seed {c['seed']}: lr={RATES[int(c['trial'])]}" for c in chosen)


def test_a_search_needs_only_its_chosen_trials_tested(mnorm, run):
    for target, best in [("a", 2), ("b", 10)]:
        for trial in range(11):
            folder, is_best = f"norm=cbn,target={target}/trial={trial}", trial == best
            run(folder, 16 if is_best else None, 20 if is_best or trial == 1 else 10, target=target, lr=trial + 1)
    out = mnorm("report . --select source_validation")
    assert [line.split() for line in out.splitlines() if line.startswith("cbn")][1:] == [
        ["cbn", "a", "0", "3", "62.50", "11"],
        ["cbn", "b", "0", "11", "62.50", "11"],
    ]
    for rule in ("oracle", "leave_one_out"):
        assert f"mnorm sweep FILE --select {rule}" in mnorm.refused("report . --select", rule)
    assert "--select" in mnorm.run("report .").err

    run("norm=cbn,target=b/trial=11", None, 30, target="b", lr=12)  # no worse trial takes the place of the untested one
    assert [line["column"] for line in csv_lines(mnorm, "--select source_validation")] == ["a"]
    assert "target=b/trial=11" in mnorm("report . --select source_validation")


@pytest.mark.parametrize(
    ("folder", "names"),
    [
        ("kl_weight={weight},lr={lr}", ["metanorm"]),
        ("loss=w{weight},lr={lr}", ["w0", "w1"]),
        ("kl_weight={weight}/trial={lr}", ["metanorm, kl_weight=0", "metanorm, kl_weight=1"]),
    ],
)
def test_a_method_is_a_norm_a_named_option_or_a_cell_of_a_search(mnorm, run, folder, names):
    for weight in (0, 1):
        for lr in (1, 2):
            run(folder.format(weight=weight, lr=lr), 10, lr, norm="metanorm", lr=lr, config__model__kl_weight=weight)
    assert [row.name for row in report(".", select="source_validation").rows] == names


def test_a_further_test_follows_its_runs_choice(mnorm, few_shot_run):
    for lr, validation, right in [(1, 0.9, 3), (2, 0.5, 7)]:
        shared = {"config__model__lr": lr, "checkpoint__val_accuracy": validation}
        few_shot_run(f"lr={lr}", [right] * 2, **shared)
        shots = {"protocol__shots": 5, "trained_with": {"data.shots": 1}}
        few_shot_run(f"lr={lr}/tests/shots=5", [right + 1] * 2, **shared, **shots)
        mode = {"config__model__query_mode": "class", "trained_with": {"model.query_mode": "all"}}
        few_shot_run(f"lr={lr}/tests/query_mode=class", [right - 1] * 2, **shared, **mode)
    assert [row.accuracy for row in report(".", select="source_validation").rows] == pytest.approx([0.3, 0.4, 0.2])


@pytest.mark.parametrize("metric", ["accuracy", "balanced_accuracy"])
def test_validation_has_the_tested_trial_beside_the_others_in_the_score_that_chose(mnorm, run, metric):
    chosen_by = {"config__model__choose_by": metric}
    run("norm=cbn/trial=0", 31, 24, lr=0.1, **chosen_by)
    run("norm=cbn/trial=1", None, 16, lr=0.2, balanced_accuracy=0.25, **chosen_by)
    rows = report(".", validation=True).rows
    expected = {"cbn, lr=0.1": 0.75, "cbn, lr=0.2": 0.5 if metric == "accuracy" else 0.25}
    assert {row.name: row.val_accuracy for row in rows} == expected
    assert len({(row.table, row.column) for row in rows}) == 1
    assert "96.88" not in mnorm("report . --validation")  # its test


def test_the_oracle_is_labelled_in_every_format(mnorm, run):
    run("a", 10, 20, lr=1)
    run("b", 20, 10, lr=2)
    suffixes = ("md", "tex", "html", "csv", "svg")
    assert "ORACLE" in mnorm("report . --select oracle", *(f"--output r.{suffix}" for suffix in suffixes))
    assert all("ORACLE" in Path(f"r.{suffix}").read_text() for suffix in suffixes)
    assert "--select" in mnorm.refused("report . --select oracle --validation")


@pytest.mark.slow
def test_a_real_run_finds_its_folds_by_their_settings(mnorm):
    mnorm.trained(DOMAINS)
    sources = results("run")["protocol"]["sources"]
    for source in sources:
        others = ",".join(other for other in sources if other != source)
        mnorm("fit", DOMAINS, f"--data.target {source} --data.sources [{others}] --run_dir {source}")
    score = sum(results(source)["accuracy"] for source in sources) / len(sources)
    assert f" {100 * score:.2f} " in mnorm("report . --select leave_one_out").partition("chosen settings")[2]
    assert len(report(".", select="leave_one_out").rows) == 1
    shutil.rmtree(sources[0])
    assert "--select leave_one_out" in mnorm.refused("report . --select leave_one_out")


@pytest.mark.parametrize("rule", ["leave_one_out", "oracle"])
def test_runs_that_choose_by_balanced_accuracy_are_selected_by_it(mnorm, run, rule):
    for lr, right, balanced in [(0.1, 28, 0.5), (0.2, 24, 0.8)]:  # the first always names the largest class
        shared = {"lr": lr, "balanced_accuracy": balanced, "config__model__choose_by": "balanced_accuracy"}
        run(f"{lr}", right, **shared)
        for source, other in ("bc", "cb"):
            run(f"{lr}/fold={source}", right, target=source, sources=[other], **shared)
    (row,) = report(".", select=rule).rows
    assert row.selected == "seed 0: lr=0.2"

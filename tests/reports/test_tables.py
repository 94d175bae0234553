"""What `mnorm report` pools, keeps apart and says, on made-up scores."""

import json
import shutil
from pathlib import Path

import pytest

from tests.command import results
from tests.reports.runs import csv_lines, markdown_rows

OMNIGLOT = {
    "config__dataset": "omniglot",
    "protocol__ways": 5,
    "protocol__queries": 15,
    "protocol__preprocessing__size": 28,
    "protocol__classes": {"train": 1100, "val": 100, "test": 423},
}
PACS = {
    "config__dataset": "pacs",
    "config__model__backbone": None,
    "config__model__pretrained": "timm/resnet18.a1_in1k",
    "protocol__target": "photo",
    "protocol__preprocessing__size": 224,
}


def table(mnorm):
    mnorm("report . --output table.md")
    return markdown_rows(Path("table.md").read_text())


def test_seeds_ties_and_marks(mnorm, few_shot_run):
    for seed, count in enumerate((5, 6, 7)):
        few_shot_run(f"seed{seed}", [count] * 4, config__seed_everything=seed)
    few_shot_run("tbn", [7, 7, 7, 7], config__model__norm="tbn", transductive=True)
    few_shot_run("cbn", [2, 2, 2, 3], config__model__norm="cbn")
    rows = table(mnorm)
    assert rows["Norm"] == ["3-way 1-shot (n = 4)"]
    assert rows["metanorm"] == ["**60.00 ± 0.00 (3 seeds: ± 24.84)**"]
    assert rows["tbn †"] == ["**70.00 ± 0.00**"]
    assert rows["cbn"] == ["22.50 ± 7.96"]  # t(3) = 3.182, and the standard error is 2.5


def test_mean_and_rank_are_for_complete_rows(mnorm, domain_run):
    for norm, target, right in [("cbn", "a", 20), ("cbn", "b", 90), ("ln", "a", 80), ("ln", "b", 89), ("gn", "a", 99)]:
        scores = [1] * right + [0] * (100 - right)
        domain_run(norm + target, scores, config__model__norm=norm, protocol__target=target)
    rows = table(mnorm)
    assert rows["Norm"] == ["a (n = 100)", "b (n = 100)", "Mean", "Rank"]
    assert (rows["cbn"][2][:5], rows["cbn"][3], rows["ln"][3]) == ("55.00", "1.75", "1.25")
    assert rows["gn"][1:] == ["–"] * 3


@pytest.mark.parametrize(("key", "value", "has_mean"), [("precision", "bf16-mixed", True), ("max_steps", 99, False)])
def test_targets_with_another_recipe_have_no_mean(mnorm, domain_run, key, value, has_mean):
    domain_run("a", [1, 0], protocol__target="a")
    domain_run("b", [1, 1], protocol__target="b", **{f"config__trainer__{key}": value})
    header = table(mnorm)["Norm"]
    assert (header[1], "Mean" in header) == (f"b, {key}={value} (n = 2)", has_mean)


def test_a_half_finished_row_has_no_mean_difference(mnorm, domain_run):
    for norm, target, seeds in [("cbn", "a", 3), ("cbn", "b", 3), ("ln", "a", 2), ("ln", "b", 1)]:
        for seed in range(seeds):
            settings = {"config__model__norm": norm, "protocol__target": target, "config__seed_everything": seed}
            domain_run(f"{norm}{target}{seed}", [1, 0, 1], **settings)
    out = mnorm("report . --baseline cbn")
    assert [line.count("–") for line in out.splitlines() if line.startswith("ln ")] == [1, 1]


def test_the_paired_difference_is_tighter_than_either_interval(mnorm, few_shot_run):
    few_shot_run("a", [2, 5, 8, 3], config__model__norm="metabn")
    few_shot_run("b", [3, 6, 9, 5])
    _, ours = csv_lines(mnorm, "--baseline metabn")
    assert (float(ours["difference"]), float(ours["difference_ci95"])) == pytest.approx((0.125, 0.0796), abs=1e-4)
    assert "+12.50 ± 7.96" in mnorm("report . --baseline metabn")
    assert "The rows are: metabn; metanorm" in mnorm.refused("report . --baseline cbn")


@pytest.mark.parametrize(
    ("change", "differs"),
    [
        ({"protocol__fingerprint": "other"}, "table"),
        ({"config__algorithm": "maml"}, "table"),
        ({"split": "val"}, "table"),
        ({"protocol__eval_seed": 5}, "column"),
        ({"protocol__queries": 9}, "column"),
        ({"protocol__training_split": "other"}, "column"),
        ({"protocol__split_fingerprint": "other"}, "column"),
        ({"protocol__skipped_images": ["one"]}, "column"),
        ({"config__model__lr": 0.5}, "row"),
        ({"config__model__norm_options": {"hidden": 3}}, "row"),
        ({"config__trainer__precision": "bf16-mixed"}, "row"),
        ({"trained_with": {"data.shots": 5}}, "row"),
        ({"ranks": 2}, "row"),
        ({"protocol__copies": {"train": 2}, "protocol__split_fingerprint": "other"}, "row"),
        ({"config__data__transform": "Noise@1234"}, "row"),
        ({"callbacks": [{"name": "Pruning", "from_step": 0, "until_step": None}]}, "row"),
        ({"checkpoint__val_accuracy": None}, "row"),
        ({"checkpoint__of_unfinished_run": True}, "row"),
        ({"extensions": [{"step": 2, "from": 2, "to": 4}]}, "row"),
    ],
)
def test_other_data_protocols_and_settings_are_never_pooled(mnorm, few_shot_run, change, differs):
    few_shot_run("a", [1, 2])
    few_shot_run("b", [3, 4], config__seed_everything=1, **change)
    one, other = csv_lines(mnorm)
    assert [key for key in ("table", "row", "column") if one[key] != other[key]] == [differs]


@pytest.mark.parametrize(
    "change",
    [
        {"protocol__training_split": "other", "protocol__split_fingerprint": None},
        {"protocol__copies": {"train": 1, "test": 1}, "protocol__copies_left_out": {"train": 1}},
    ],
)
def test_runs_that_trained_on_other_images_are_never_pooled_on_one_target(mnorm, domain_run, change):
    domain_run("a", [1, 0])
    domain_run("b", [1, 1], config__seed_everything=1, **change)
    assert [line["seeds"] for line in csv_lines(mnorm)] == ["1", "1"]


def test_settings_that_end_alike_are_told_apart(mnorm, few_shot_run):
    few_shot_run("a", [1, 2], config__model__norm_options={"momentum": 0.5})
    few_shot_run("b", [3, 4], config__model__norm_options={}, config__model__momentum=0.5, config__seed_everything=1)
    assert [line["seeds"] for line in csv_lines(mnorm)] == ["1", "1"]


def test_devices_that_change_no_weight_are_pooled(mnorm, few_shot_run):
    few_shot_run("a", [1, 2])
    few_shot_run("b", [3, 4], config__seed_everything=1, hardware__devices=2)
    assert [line["seeds"] for line in csv_lines(mnorm)] == ["2"]


def test_sources_are_named_unless_they_are_all_the_others(mnorm, domain_run):
    for source, target in ("ab", "ba"):
        domain_run(target, [1, 0], protocol__target=target, protocol__sources=[source], config__data__sources=[source])
    domain_run("c", [1, 0], protocol__target="c", protocol__sources=["a", "b"])
    domain_run("d", [1, 0], protocol__target="Mean")
    assert [line["column"] for line in csv_lines(mnorm)] == ["domain Mean", "b → a", "a → b", "c"]


def test_rows_have_the_names_of_their_sweep(mnorm, domain_run):
    for name, weight in [("full", 0.1), ("no%20KL", 0)]:
        for rate in (0.1, 0.25):
            for seed in (0, 1):
                settings = {"config__model__kl_weight": weight, "config__model__lr": rate}
                folder = f"loss={name},lr={rate},seed_everything={seed}"
                domain_run(folder, [1, 0], config__seed_everything=seed, **settings)
    domain_run("norm=ln", [1, 0], config__model__norm="gn")
    names = {line["name"]: line["row"] for line in csv_lines(mnorm)}
    assert list(names) == ["gn", "no KL, lr=0.1", "no KL, lr=0.25", "full, lr=0.1", "full, lr=0.25"]
    assert names["no KL, lr=0.25"] == "metanorm, kl_weight=0, lr=0.25"
    for baseline in ("no KL, lr=0.25", "metanorm, kl_weight=0, lr=0.25"):
        assert "difference from no KL, lr=0.25" in mnorm("report . --baseline", Path(baseline))
    assert "full, lr=0.1" in mnorm.refused("report . --baseline metanorm")


def test_precisions_are_pooled_on_request_and_the_note_says_so(mnorm, few_shot_run):
    half = {"config__trainer__precision": "bf16-mixed"}
    few_shot_run("a", [5, 5])
    few_shot_run("b", [6, 6], config__seed_everything=1, **half)
    few_shot_run("c", [7, 7], config__seed_everything=2, **half)
    few_shot_run("other_rate", [1, 1], config__seed_everything=1, config__model__lr=0.5, **half)
    assert "pooled" not in mnorm("report .")
    pooled = [(line["seeds"], float(line["accuracy"])) for line in csv_lines(mnorm, "--pool_precisions")]
    assert pooled == [("3", 0.6), ("1", 0.1)]
    mnorm("report . --pool_precisions --output table.md")
    note = "pooled: 1 run(s) in 32-true, with seed(s) 0; 3 run(s) in bf16-mixed, with seed(s) 1, 2."
    assert note in Path("table.md").read_text()
    assert mnorm("report b c --pool_precisions") == mnorm("report b c")


@pytest.mark.parametrize(
    ("key", "default"),
    [("precision", 32), ("precision", "32-true"), ("accumulate_grad_batches", 1), ("gradient_clip_algorithm", "norm")],
)
def test_a_default_that_is_spelled_out_is_no_other_setting(mnorm, few_shot_run, key, default):
    few_shot_run("a", [1, 2])
    few_shot_run("b", [3, 4], config__seed_everything=1, **{f"config__trainer__{key}": default})
    assert "(2 seeds" in table(mnorm)["metanorm"][0]


@pytest.mark.parametrize(("norm", "rows"), [("instcal", 2), ("frozen", 1)])
def test_the_hypernetworks_learning_rate_makes_a_row_only_where_it_acts(mnorm, domain_run, norm, rows):
    for seed, rate in enumerate([0.1, 0.2]):
        domain_run(
            str(seed), [1, 0], config__model__norm=norm, config__model__hypernet_lr=rate, config__seed_everything=seed
        )
    assert len(csv_lines(mnorm)) == rows


def test_a_setting_that_goes_with_the_column_is_in_its_title(mnorm, few_shot_run):
    few_shot_run("a", [1, 2], config__model__lr=0.1)
    few_shot_run("b", [3, 4], config__model__lr=0.2, protocol__shots=5)
    assert table(mnorm)["Norm"] == ["3-way 1-shot, lr=0.1 (n = 2)", "3-way 5-shot, lr=0.2 (n = 2)"]


def test_a_copy_is_no_second_seed(mnorm, few_shot_run):
    few_shot_run("a", [1, 2])
    shutil.copytree("a", "copy")
    Path("loop").symlink_to(".")
    assert csv_lines(mnorm)[0]["seeds"] == "1"
    assert "Repeats" not in mnorm("report .")


def test_runs_with_one_seed_and_other_scores_are_repeats(mnorm, few_shot_run):
    few_shot_run("a", [1, 2])
    few_shot_run("again", [3, 4])
    few_shot_run("b", [7, 8], config__seed_everything=1)
    (line,) = csv_lines(mnorm)
    assert (line["seeds"], float(line["accuracy"])) == ("2", pytest.approx(0.5))  # of 0.25 and 0.75, not of three
    assert "counted as one seed, in metanorm, 3-way 1-shot: a and again." in mnorm("report .")


def test_repeats_on_images_get_no_binomial_interval(mnorm, domain_run):
    domain_run("a", [1, 1, 0, 0])
    domain_run("again", [1, 0, 0, 0])
    assert table(mnorm)["metanorm"] == ["37.50 ± 76.17"]  # t(3) = 3.182, and 1, 0.5, 0, 0 have a deviation of 0.4787


def test_a_users_norm_may_have_a_kl_term(mnorm, few_shot_run):
    for norm in ("mine.Norm", "metabn"):
        for weight in (0.1, 1):
            few_shot_run(f"{norm}{weight}", [1, 2], config__model__norm=norm, config__model__kl_weight=weight)
    assert [line["row"] for line in csv_lines(mnorm)] == [
        "metabn",
        "mine.Norm, kl_weight=0.1",
        "mine.Norm, kl_weight=1",
    ]


def test_files_of_weights_are_told_by_content(mnorm, few_shot_run):
    files = [("w.pth", "1" * 64), ("w.pth", "2" * 64), ("x.pth", "3" * 64), ("y.pth", "3" * 64)]
    for seed, (name, digest) in enumerate(files):
        changes = {"config__seed_everything": seed, "config__model__pretrained": name, "pretrained_sha256": digest}
        few_shot_run(str(seed), [1, 2], **changes)
    seeds = {line["row"].partition("pretrained=")[2]: line["seeds"] for line in csv_lines(mnorm)}
    assert seeds == {"w.pth@11111111": "1", "w.pth@22222222": "1", "x.pth": "2"}


def test_seeds_that_stopped_at_other_steps_say_so(mnorm, few_shot_run):
    for seed, steps in enumerate((8, 12)):
        few_shot_run(
            str(seed), [1, 2], config__seed_everything=seed, config__trainer__max_steps=12, steps_trained=steps
        )
    out = mnorm("report .")
    assert "of 12 steps, seed 0 ran 8, seed 1 ran 12." in out
    assert "max_steps=12" not in out


def test_copies_of_training_images_are_noted_and_an_unknown_hash_is_no_other_split(mnorm, few_shot_run):
    few_shot_run("a", [1, 2], protocol__test_images_trained_on=3)
    few_shot_run("old", [3, 4], config__seed_everything=1, protocol__split_fingerprint=None)
    out = mnorm("report .")
    assert "(2 seeds" in out
    assert "3 test images are copies of training or validation images" in out


def test_each_source_is_a_column(mnorm, few_shot_run):
    sources = {
        "dtd": {"first_id": 0, "n": 3, "accuracy": 0.2, "ci95": 0.25},
        "fungi": {"first_id": 3, "n": 2, "accuracy": 0.8, "ci95": 0},
    }
    few_shot_run("a", [1, 2, 3, 8, 8], sources=sources)
    assert [cell[:5] for cell in table(mnorm)["metanorm"]] == ["20.00", "80.00", "50.00"]


@pytest.mark.parametrize(
    ("change", "published"),
    [
        ({}, "0.989"),
        ({"protocol__ways": 20, "protocol__shots": 5, "config__model__norm": "tasknorm_l"}, "0.987"),
        ({"config__model__norm": "tbn", "config__model__query_mode": "class", "protocol__ways": 20}, "0.942"),
        ({"config__model__norm": "tbn", "transductive": True, "protocol__queries": 5}, ""),
        ({"config__model__kl_weight": 0}, ""),
        ({"config__model__norm": "metanorm_gated"}, ""),
        ({"config__model__norm_options": {"scope": "example"}}, ""),
        ({"config__model__pretrained": "timm/resnet18.a1_in1k"}, ""),
        ({"protocol__preprocessing__size": 32}, ""),
        ({"protocol__classes": {"train": 40, "val": 40, "test": 40}}, ""),
        ({"split": "val"}, ""),
    ],
)
def test_a_published_few_shot_figure_needs_the_published_protocol(mnorm, few_shot_run, change, published):
    few_shot_run("a", [9, 10], **OMNIGLOT | change)
    assert csv_lines(mnorm)[0]["published"] == published
    assert ("(published)" in mnorm("report .")) == bool(published)


@pytest.mark.parametrize(
    ("images", "change", "published"),
    [
        (1670, {}, "0.9599"),
        (1670, {"config__model__kl_weight": 0}, "0.8896"),
        (1000, {}, ""),
        (1670, {"protocol__preprocessing__size": 112}, ""),
        (1670, {"config__model__pretrained": "timm/resnet50.a1_in1k"}, ""),
        (1670, {"protocol__sources": ["cartoon"]}, ""),
    ],
)
def test_a_published_domain_figure_needs_the_published_protocol(mnorm, domain_run, images, change, published):
    domain_run("a", [1] * images, **PACS | change)
    assert csv_lines(mnorm)[0]["published"] == published


def test_a_published_figure_appears_once_and_without_our_settings(mnorm, few_shot_run):
    for norm in ("metanorm", "metanorm_direct"):
        for lr in (0.1, 0.2):
            few_shot_run(f"{norm}{lr}", [9, 10], **OMNIGLOT, config__model__norm=norm, config__model__lr=lr)
    rows = table(mnorm)
    assert {row: cells for row, cells in rows.items() if "published" in row} == {
        "MetaNorm (published)": ["", "98.9 ± 0.2"]
    }


def test_validation_shows_no_test_score(mnorm, few_shot_run):
    few_shot_run("a", [1, 2], checkpoint__val_accuracy=0.4321)
    few_shot_run("b", [1, 2], checkpoint__val_accuracy=0.4321, protocol__shots=5, trained_with={"data.shots": 1})
    out = mnorm("report . --validation")
    assert out.count("43.21") == 1
    assert "5-shot" not in out
    assert "15.00" not in out


def test_refusals_lose_nothing(mnorm, few_shot_run):
    Path("results.json").write_text('{"from": "another tool"}')
    assert "No results" in mnorm.refused("report .")
    assert "not a folder" in mnorm.refused("report absent")
    few_shot_run("a", [1, 2])
    assert ".html" in mnorm.refused("report . --output table.docx")
    mnorm("report . --output edited.tex")
    mine = {"README.md": "mine", "paper.pdf": "%PDF-1.4", "edited.tex": Path("edited.tex").read_text() + "% mine"}
    for name, text in (mine | {"a/scores.csv": Path("a/scores.csv").read_text()}).items():
        Path(name).write_text(text)
        assert name in mnorm.refused("report . --output", name)
        assert Path(name).read_text() == text
    Path("a/scores.csv").write_text("id,correct,total,cross_entropy\n0,1,10,1\n")
    assert "does not agree" in mnorm.refused("report .")


@pytest.mark.parametrize(
    "damage",
    [
        lambda stored: stored.pop("protocol"),
        lambda stored: stored["config"]["model"].pop("norm"),
        lambda stored: stored["protocol"].update(preprocessing=[]),
        lambda stored: stored.update(accuracy="high"),
        lambda stored: stored.update(hardware={}),
        lambda stored: stored.update(callbacks=[{}]),
    ],
)
def test_a_damaged_result_gets_one_line(mnorm, few_shot_run, damage):
    few_shot_run("a", [1, 2])
    damage(stored := results("a"))
    Path("a/results.json").write_text(json.dumps(stored))
    (line,) = mnorm.refused("report .").splitlines()
    assert "a/results.json is damaged" in line

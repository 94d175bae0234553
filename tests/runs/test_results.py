"""What a result says of itself: that it failed, what it was trained on, and whether it has been tested."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import mnorm as library
from mnorm.runs.folder import RunFolder
from mnorm.runs.results import read_results
from tests.command import DOMAINS, FEW_SHOT, assert_same_run, results, words
from tests.data_modules import trees


def fit(flags, **arguments):
    _, config, *others = words([flags])
    return library.fit(config, flags=others, **arguments)


@pytest.mark.parametrize(
    ("accuracy", "low", "cross_entropy", "last", "failure"),
    [
        (0.9, 0.8, 0.3, 0.4, None),
        (0.4, 0.3, 1.1, 1.1, "not clearly better than chance"),
        (0.3, 0.2, 1.1, 1.1, "no better than chance"),
        (0.9, 0.8, 300.0, 50.0, "diverged"),
        (0.9, 0.8, 0.3, 300.0, "diverged"),  # after its best checkpoint
        (0.3, 0.2, 300.0, 1.1, "no better than chance"),  # undertrained: only the test's loss is huge
    ],
)
def test_when_a_result_has_failed(mnorm, accuracy, low, cross_entropy, last, failure):
    mnorm.trained(FEW_SHOT)
    values = {"accuracy": accuracy, "interval": (low, 1), "cross_entropy": cross_entropy}
    result = replace(
        read_results(RunFolder(Path("run"))), **values, last_val_cross_entropy=last, last_train_cross_entropy=last
    )
    assert result.chance == pytest.approx(1 / 3)
    assert result.failure == failure
    assert failure in str(result) if failure else "chance" not in str(result)


def test_a_run_whose_loss_explodes_says_so(mnorm):
    assert "diverged" in mnorm("fit", DOMAINS, "--model.norm frozen --model.lr 100 --run_dir run")
    assert math.isfinite(results("run")["cross_entropy"])
    assert (results("run")["diverged"], results("run")["failure"]) == (True, "diverged")
    assert "diverged" in mnorm("test --ckpt_path run/checkpoints/best.ckpt")


def test_a_model_that_always_names_the_largest_class_says_so(mnorm):
    for name, images in (("common", 9), ("rare", 3)):
        trees.tree(Path("mine"), "ab", classes=[name], images=images)
    small = "--model.pretrained null --model.backbone conv4 --model.filters 4 --data.image_size 16 --model.norm ln"
    mnorm(
        "fit --config folder_domains.yaml --data.root mine --data.target a --trainer.max_steps 1 --run_dir run", small
    )
    content = torch.load("run/checkpoints/best.ckpt")
    content["state_dict"]["head.weight"].zero_()
    content["state_dict"]["head.bias"][0] = 1
    torch.save(content, "constant.ckpt")
    result = library.evaluate("constant.ckpt", run_dir="constant")
    assert (result.accuracy, result.chance, results("constant")["at_chance"]) == (0.75, 0.75, True)
    assert "guess" in result.failure
    assert result.failure in str(result)

    useful = replace(result, balanced_above_chance=True)  # the preset chooses by balanced accuracy
    assert (useful.failure, useful.at_chance) == (None, True)
    by_accuracy = replace(result.config, model=result.config.model | {"choose_by": "accuracy"})
    assert "largest class" in replace(useful, config=by_accuracy).failure

    stored = results("constant") | {"format_version": 1}
    Path("constant/results.json").write_text(json.dumps({key: stored[key] for key in stored.keys() - {"chance"}}))
    assert read_results(RunFolder(Path("constant"))).chance == 0.75


def test_the_sources_are_named_unless_they_are_all_other_domains(mnorm):
    mnorm.trained(DOMAINS)
    assert "chalk" not in str(read_results(RunFolder(Path("run"))))
    assert "trained on chalk, ink" in str(fit(f"{DOMAINS} --data.sources [chalk,ink] --trainer.max_steps 1"))


@pytest.mark.parametrize(
    "flags", [DOMAINS, pytest.param(FEW_SHOT, marks=pytest.mark.slow)], ids=["domains", "episodes"]
)
def test_a_run_without_a_test_can_be_tested_later(mnorm, capsys, flags):
    mnorm.trained(flags, "whole")
    capsys.readouterr()
    result = fit(flags, run_dir="run", test=False)
    assert (result.split, result.accuracy) == ("val", results("whole")["checkpoint"]["val_accuracy"])
    assert "Test accuracy" not in capsys.readouterr().out
    assert fit(flags, run_dir="run", test=False) == result
    assert fit(flags, run_dir="run").split == "test"
    assert_same_run("run", "whole")
    assert json.loads(Path("run/results_4_val.json").read_text())["accuracy"] == result.accuracy


def test_another_programs_results_are_not_read(tmp_path):
    (tmp_path / "results.json").write_text('{"format_version": 1, "accuracy": 0.9}')
    assert read_results(RunFolder(tmp_path)) is None

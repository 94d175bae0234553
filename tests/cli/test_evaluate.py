"""`mnorm test` and `mnorm validate`, and checkpoints from others as data."""

import os
from pathlib import Path

import pytest
import torch

from tests.command import DOMAINS, FEW_SHOT, checkpoint, results
from tests.data import trees

BEST = "--ckpt_path run/checkpoints/best.ckpt"


def test_a_checkpoint_needs_nothing_else_and_the_run_stays_as_it_was(mnorm):
    trained = mnorm("fit", FEW_SHOT, "--run_dir run")
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    assert mnorm("test", BEST).splitlines()[-1] == trained.splitlines()[-2]
    assert f"Validation accuracy: {results('run')['checkpoint']['val_accuracy']:.2%}" in mnorm("validate", BEST)
    assert "(no interval, n = 1 episode)" in mnorm("test", BEST, "--data.test_episodes 1")
    mnorm("test", BEST, "--data.ways 4 --data.shots 3 --run_dir other")
    assert (results("other")["protocol"]["ways"], results("other")["protocol"]["shots"]) == (4, 3)
    assert "already holds" in mnorm.refused("test", BEST, "--run_dir run")
    assert {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()} == before


def test_overrides_take_effect_or_are_refused_by_name(mnorm):
    mnorm("fit", FEW_SHOT, "--algorithm maml --run_dir run")
    mnorm("test", BEST, "--model.test_inner_steps 0 --run_dir unadapted")
    assert results("unadapted")["cross_entropy"] != results("run")["cross_entropy"]
    assert "model.norm: metanorm -> cbn" in mnorm.refused("test", BEST, "--model.norm cbn")
    assert "data.split_seed: 0 -> 1" in mnorm.refused("test", BEST, "--data.split_seed 1")
    assert "data.ways" in mnorm.refused("test", BEST, "--data.ways 4")
    assert "--ckpt_path" in mnorm.refused("test", FEW_SHOT)


def test_a_domain_or_split_that_was_trained_on_is_not_tested(mnorm, tmp_path):
    mnorm("fit", DOMAINS, "--data.sources [ink,chalk] --run_dir run")
    assert "other than the target" in mnorm.refused("test", BEST, "--data.target ink")
    assert "target neon" in mnorm("test", BEST, "--data.target neon")

    trees.pacs_lists(trees.pacs(tmp_path / "pacs") / "lists")
    small = "--model.pretrained null --model.backbone conv4 --data.image_size 16 --trainer.max_steps 1"
    mnorm("fit --config pacs_metanorm.yaml --data.root pacs --run_dir pacs_run", small)
    validate = "validate --ckpt_path pacs_run/checkpoints/best.ckpt"
    assert "was trained on that domain" in mnorm.refused(validate, "--data.target photo")
    Path("pacs").rename("moved")
    mnorm(validate, "--data.root moved")
    Path("moved/lists").rename("lists")
    assert "split otherwise" in mnorm.refused(validate, "--data.root moved")


def test_testing_and_resuming_need_no_pretrained_weights(mnorm, resnet_weights):
    Path("weights.pth").symlink_to(resnet_weights)
    mnorm(
        "fit", DOMAINS, "--model.backbone resnet18 --model.pretrained weights.pth --trainer.max_steps 1 --run_dir run"
    )
    Path("weights.pth").unlink()
    assert f"{results('run')['accuracy']:.2%}" in mnorm("test", BEST)
    mnorm("fit --run_dir run --trainer.max_steps 2")
    stored = checkpoint("run")["state_dict"]["network.backbone.bn1.running_var"]
    assert torch.equal(stored, torch.load(resnet_weights)["bn1.running_var"])


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_bad_checkpoints_get_one_line_and_run_nothing(mnorm):
    mnorm("fit", FEW_SHOT, "--run_dir run")
    good, whole = checkpoint("run"), Path("run/checkpoints/last.ckpt").read_bytes()
    middle = len(whole) // 2
    cases = [
        (whole[:middle], "damaged"),
        (whole[:middle] + bytes(2000) + whole[middle + 2000 :], "damaged"),
        (b"<html>", "damaged"),
        (good | {"extra": MakesAFolder()}, "damaged"),
        ({"state_dict": good["state_dict"]}, "not written by `mnorm fit`"),
        (good | {"mnorm_run": {}}, "not written by `mnorm fit`"),
        (good | {"mnorm_format_version": 2}, "format version 2"),
    ]
    for content, message in cases:
        Path("bad.ckpt").write_bytes(content) if isinstance(content, bytes) else torch.save(content, "bad.ckpt")
        for command in ("test", "fit"):
            (line,) = mnorm.refused(command, "--ckpt_path bad.ckpt").splitlines()
            assert message in line
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    "key",
    ["algorithm", "model.norm", "model.backbone", "trainer.callbacks", "trainer.precision", "config", "data.root"],
)
@pytest.mark.parametrize("value", ["planted.Thing", {"class_path": "planted.Thing"}])
def test_a_checkpoint_cannot_name_code_to_import(mnorm, tmp_path, monkeypatch, key, value):
    Path("planted.py").write_text("import os\nos.mkdir('executed')\nclass Thing: ...")
    monkeypatch.syspath_prepend(tmp_path)
    mnorm("fit", FEW_SHOT, "--trainer.max_steps 1 --run_dir run")
    content, (section, _, name) = checkpoint("run"), key.rpartition(".")
    config = content["mnorm_run"]["config"]
    (config[section] if section else config)[name] = value
    content["hyper_parameters"]["_instantiator"] = "planted.Thing"
    torch.save(content, "theirs.ckpt")
    mnorm.run("test --ckpt_path theirs.ckpt")
    mnorm.run("fit --ckpt_path theirs.ckpt --trainer.max_steps 2")
    assert not Path("executed").exists()

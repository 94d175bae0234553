"""`mnorm test` and `mnorm validate`, and checkpoints from others as data."""

import json
import os
import sys
from pathlib import Path

import pytest
import timm
import torch

from mnorm.algorithms import ProtoNet
from mnorm.testing.networks import as_if_trained
from tests.command import DOMAINS, FEW_SHOT, checkpoint, results
from tests.data_modules import trees

BEST = "--ckpt_path run/checkpoints/best.ckpt"
PLANTED = {"class_path": "planted.Thing", "init_args": {"size": 2}}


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


@pytest.mark.slow
def test_overrides_take_effect_or_are_refused_by_name(mnorm):
    mnorm.trained(f"{FEW_SHOT} --algorithm maml --model.test_inner_steps 2")
    mnorm("test", BEST, "--model.test_inner_steps 0 --run_dir unadapted")
    assert results("unadapted")["cross_entropy"] != results("run")["cross_entropy"]
    assert "model.norm: metanorm -> cbn" in mnorm.refused("test", BEST, "--model.norm cbn")
    assert "data.split_seed: 0 -> 1" in mnorm.refused("test", BEST, "--data.split_seed 1")
    assert "data.ways" in mnorm.refused("test", BEST, "--data.ways 4")
    assert "--ckpt_path" in mnorm.refused("test", FEW_SHOT)


@pytest.mark.slow
def test_a_domain_or_split_that_was_trained_on_is_not_tested(mnorm, tmp_path):
    mnorm("fit", DOMAINS, "--data.sources [ink,chalk] --run_dir run")
    assert "data.target is ink" in mnorm.refused("test", BEST, "--data.target ink")
    assert "target neon" in mnorm("test", BEST, "--data.target neon")

    trees.pacs_lists(trees.pacs(tmp_path / "pacs") / "lists")
    small = "--model.pretrained null --model.backbone conv4 --data.image_size 16 --trainer.max_steps 1"
    mnorm("fit --config pacs_metanorm.yaml --data.root pacs --run_dir pacs_run", small)
    validate = "validate --ckpt_path pacs_run/checkpoints/best.ckpt"
    assert "was trained on that domain" in mnorm.refused(validate, "--data.target photo")
    Path("pacs").rename("moved")
    mnorm(validate, "--data.root moved")
    Path("moved/lists").rename("lists")
    assert "split differently" in mnorm.refused(validate, "--data.root moved")


@pytest.mark.slow
def test_testing_and_resuming_need_no_pretrained_weights(mnorm):
    weights = as_if_trained(timm.create_model("test_resnet")).state_dict()
    torch.save(weights, "weights.pth")
    flags = "--model.backbone test_resnet --model.pretrained weights.pth --model.norm_options.hidden 4"
    mnorm("fit", DOMAINS, flags, "--trainer.max_steps 1 --run_dir run")
    Path("weights.pth").unlink()
    assert f"{results('run')['accuracy']:.2%}" in mnorm("test", BEST)
    mnorm("fit --run_dir run --trainer.max_steps 2")
    assert torch.equal(checkpoint("run")["state_dict"]["network.bn1.running_var"], weights["bn1.running_var"])


@pytest.mark.slow
def test_other_sources_of_meta_dataset_can_be_tested(mnorm, meta_dataset_root):
    few = "--data.train_sources [dtd] --data.val_sources [dtd] --data.test_sources [dtd] --data.num_workers 0"
    small = "--model.pretrained null --model.norm metabn --data.image_size 16"
    one_task = "--data.batch_size 1 --trainer.accumulate_grad_batches 1 --trainer.max_steps 1 --run_dir records"
    one_task += " --data.val_episodes 1 --data.test_episodes 1"
    mnorm("fit --config metadataset_protonet.yaml --data.root", meta_dataset_root, few, small, one_task)
    other_sources = "--data.test_sources [mnist,aircraft] --data.val_sources [mscoco] --run_dir other"
    mnorm("test --ckpt_path records/checkpoints/best.ckpt", other_sources)
    assert list(results("other")["sources"]) == ["aircraft", "mnist"]


def test_the_other_documented_overrides_are_accepted(mnorm):
    mnorm.trained(DOMAINS)
    changes = "--data.skip_broken true --data.eval_batch_size 5 --data.eval_seed 1 --data.image_size 20"
    mnorm("test", BEST, changes, "--run_dir other")
    assert len(results("other")["trained_with"]) == 4


def test_classes_that_chose_the_checkpoint_are_not_tested(mnorm, tmp_path):
    for split, classes in (("train", "ab"), ("val", "cd"), ("test", "ef")):
        trees.tree(tmp_path / "mine" / split, classes=list(classes), images=6)
    small = "--model.pretrained null --data.image_size 16 --data.ways 2 --data.val_episodes 1 --data.test_episodes 1"
    mnorm("fit --config folder_fewshot.yaml --data.root mine --trainer.max_steps 1 --run_dir run", small)
    for old, new in (("val", "was"), ("test", "val"), ("was", "test")):
        Path("mine", old).rename(Path("mine", new))
    assert "split differently" in mnorm.refused("test", BEST)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_bad_checkpoints_get_one_line_and_run_nothing(mnorm):
    mnorm.trained(FEW_SHOT)
    good, whole = checkpoint("run"), Path("run/checkpoints/last.ckpt").read_bytes()
    middle = len(whole) // 2
    cases = [
        (whole[:middle], "damaged"),
        (whole[:middle] + bytes(2000) + whole[middle + 2000 :], "damaged"),
        (b"<html>", "damaged"),
        (good | {"extra": MakesAFolder()}, "damaged"),
        ({"state_dict": good["state_dict"]}, "not written by `mnorm fit`"),
        (good | {"mnorm_run": {}}, "not written by `mnorm fit`"),
        (good | {"mnorm_format_version": 99}, "format version 99"),
    ]
    for content, message in cases:
        Path("bad.ckpt").write_bytes(content) if isinstance(content, bytes) else torch.save(content, "bad.ckpt")
        for command in ("test", "fit"):
            (line,) = mnorm.refused(command, "--ckpt_path bad.ckpt").splitlines()
            assert message in line
    assert not Path("executed").exists()


@pytest.fixture
def planted(mnorm, tmp_path, monkeypatch):
    """A module that leaves a folder when it is imported, and a function that saves a checkpoint which names it."""
    Path("planted.py").write_text("import os\nos.mkdir('executed')\nfrom mnorm.algorithms import ProtoNet as Thing")
    monkeypatch.syspath_prepend(tmp_path)
    mnorm.trained(FEW_SHOT)

    def plant(key, value):
        content, (section, _, name) = checkpoint("run"), key.rpartition(".")
        config = content["mnorm_run"]["config"]
        (config[section] if section else config)[name] = value
        torch.save(content, "theirs.ckpt")

    yield plant
    sys.modules.pop("planted", None)


def test_a_checkpoints_plug_in_is_imported_only_with_trust(mnorm, planted):
    planted("algorithm", "planted.Thing")
    for command in ("test", "fit", "predict --output out.csv ."):
        assert "--trust planted" in mnorm.refused(command, "--ckpt_path theirs.ckpt")
    assert not Path("executed").exists()
    mnorm("test --ckpt_path theirs.ckpt --trust planted")
    assert Path("executed").exists()


@pytest.mark.parametrize("key", ["algorithm", "dataset", "model.norm", "model.backbone", "model.norm_options"])
def test_a_checkpoint_that_names_code_is_refused(mnorm, planted, key):
    for value in ("planted.Thing", PLANTED, {"hidden": PLANTED}, {"hidden": json.dumps(PLANTED)}):
        planted(key, value)
        assert mnorm.run("test --ckpt_path theirs.ckpt").status == 2, value
        assert not Path("executed").exists()


def test_a_checkpoints_callbacks_are_ignored(mnorm, planted):
    planted("trainer.callbacks", PLANTED)
    mnorm("test --ckpt_path theirs.ckpt")
    assert not Path("executed").exists()


def test_loading_a_model_does_not_call_what_the_checkpoint_names(planted):
    content = checkpoint("run")
    content["hyper_parameters"]["_instantiator"] = "planted.Thing"
    torch.save(content, "theirs.ckpt")
    torch.testing.assert_close(ProtoNet.load_from_checkpoint("theirs.ckpt").state_dict(), content["state_dict"])
    assert not Path("executed").exists()

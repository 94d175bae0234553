"""Every preset is valid. The slow tests run each on real images, or else on generated ones under the real names."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import mnorm as library
from mnorm.config.files import PRESETS, presets, written_settings
from mnorm.config.parser import parse
from mnorm.config.request import Request
from tests.command import checkpoint, first_gradients, results
from tests.data_modules import trees

BASES = {"pretraining.yaml": ["omniglot_maml.yaml"]}  # for a preset that goes after another
ONE_STEP = "--trainer.max_steps 1 --model.norm_options.hidden 4"
EPISODES = "--data.val_episodes 1 --data.test_episodes 2 --data.batch_size 1"
SMALL_IMAGES = "--data.image_size 32"
TWO_BATCHES = "--trainer.limit_val_batches 2 --trainer.limit_test_batches 2 --data.batch_size 6"


def flags_for(preset, request):
    dataset = preset.partition("_")[0]
    if dataset == "generated":
        return [
            "--data.classes 25 --data.images_per_class 10",
            TWO_BATCHES if preset == "generated_domains.yaml" else EPISODES,
        ]
    real = request.getfixturevalue("real_data")
    if dataset == "pacs":
        return ["--data.root", real, SMALL_IMAGES, TWO_BATCHES]
    if dataset == "officehome":
        return [
            "--data.root",
            trees.officehome(request.getfixturevalue("tmp_path"), real / "lists"),
            SMALL_IMAGES,
            TWO_BATCHES,
        ]
    if dataset == "folder":
        target = "--data.target webcam" if re.search("domains|sites", preset) else "--data.subfolders own_class"
        rest = EPISODES if "fewshot" in preset else f"{TWO_BATCHES} --data.batch_size 12"
        return ["--data.root", real / "office31_84px.zip", target, SMALL_IMAGES, rest]
    if dataset == "domainnet":
        return ["--data.root", request.getfixturevalue("domainnet_root"), "--data.queries 2", SMALL_IMAGES, EPISODES]
    if dataset == "metadataset":
        root = request.getfixturevalue("meta_dataset_root")
        return ["--data.root", root, SMALL_IMAGES, EPISODES, "--trainer.accumulate_grad_batches 1"]
    return ["--data.root", real, EPISODES, SMALL_IMAGES if dataset == "miniimagenet" else ""]


def test_a_users_file_does_not_replace_the_base_of_a_preset(mnorm):
    expected = library.load_config("pacs_metanorm_short.yaml")
    Path("pacs_metanorm.yaml").write_text("data: {batch_size: 1}")
    assert library.load_config("pacs_metanorm_short.yaml") == expected


def test_a_users_config_extends_a_preset_or_a_file_beside_it(mnorm):
    Path("study").mkdir()
    Path("study/folder_fewshot.yaml").write_text("extends: folder_fewshot.yaml\ndata: {shots: 3, ways: 4}")
    Path("study/mine.yaml").write_text("extends: folder_fewshot.yaml\nmodel: {norm: gn}\ndata.shots: 2")
    same = "fit --config folder_fewshot.yaml --model.norm gn --data.shots 2 --data.ways 4 --print_config"
    assert mnorm("fit --config study/mine.yaml --print_config") == mnorm(same)

    for name, base in (("a", "b.yaml"), ("b", "a.yaml"), ("c", "absent.yaml")):
        Path(f"{name}.yaml").write_text(f"extends: {base}")
    assert "leads back" in mnorm.refused("fit --config a.yaml")
    assert "c.yaml extends absent.yaml" in mnorm.refused("fit --config c.yaml")


def test_every_key_of_a_preset_is_a_setting(mnorm):
    """A preset's unknown keys are left out, so that it serves another algorithm. A user's copy of it is checked."""
    shutil.copytree(PRESETS, "copies")
    for preset in presets():
        first = [*BASES.get(preset, [])]
        parsed = parse(Request.of([*first, preset], {}, [], []))
        parsed.check()
        assert library.load_config([*first, f"copies/{preset}"]) == parsed.config


def test_the_preset_of_the_paper_runs_the_papers_form_in_every_layer():
    model = library.load_config("pacs_metanorm_paper.yaml").model
    assert (model["norm"], model["norm_options"]) == ("metanorm_direct", None)


@pytest.mark.slow
@pytest.mark.parametrize("preset", presets())
def test_a_preset_runs(mnorm, request, resnet_weights, preset):
    settings = written_settings(presets()[preset])
    flags = [*flags_for(preset, request), ONE_STEP if "metanorm" in settings["model.norm"] else "--trainer.max_steps 1"]
    if preset.endswith("_pretrained.yaml"):
        first = "fit --config miniimagenet_pretraining.yaml --run_dir lightning_logs/pretraining --trainer.max_steps 1"
        mnorm(first, *flags_for(preset, request))
    elif settings.get("model.pretrained"):
        flags += ["--model.pretrained", resnet_weights]
    bases = [f"--config {base}" for base in BASES.get(preset, [])]
    out = mnorm("fit", *bases, f"--config {preset} --run_dir run", *flags)
    result = results("run")
    _, correct, total, losses = np.loadtxt("run/scores.csv", delimiter=",", skiprows=1).T
    assert (result["n"], result["accuracy"]) == (len(total), pytest.approx(np.mean(correct / total)))
    assert len(set(losses)) > len(losses) / 2  # the outputs follow the images
    gradients = first_gradients("run")
    assert gradients
    assert [name for name, gradient in gradients.items() if not 0 < gradient.norm() < np.inf] == []
    assert checkpoint("run")["hyper_parameters"]["spec"]["classes"]
    assert (
        result["protocol"]["pretraining_saw_test_classes"]
        == preset.startswith("metadataset")
        == ("may have seen" in out)
    )
    if preset.startswith("metadataset"):
        assert [source["n"] for source in result["sources"].values()] == [2] * 13
        assert f"  cifar100: {result['sources']['cifar100']['accuracy']:.2%}" in out
    else:
        assert mnorm("test --ckpt_path run/checkpoints/best.ckpt").splitlines()[-1] in out.splitlines()[-3:-1]


@pytest.mark.slow
def test_imagenet_weights_on_miniimagenet_warn_and_are_recorded(mnorm, real_data, resnet_weights):
    flags = "--data.train_ways 5 --model.norm frozen --trainer.max_steps 1 --run_dir run --model.pretrained"
    out = mnorm(
        "fit --config miniimagenet_protonet.yaml --data.root", real_data, SMALL_IMAGES, EPISODES, flags, resnet_weights
    )
    assert "WARNING" in out
    assert "may have seen the test classes" in out.splitlines()[-2]
    assert results("run")["protocol"]["pretraining_saw_test_classes"]
    assert torch.equal(
        checkpoint("run")["state_dict"]["standardize.std"].flatten(), torch.tensor([0.229, 0.224, 0.225])
    )

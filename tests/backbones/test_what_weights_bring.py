"""Weights bring their standardization, their architecture and, where it fits, their head."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from torch.testing import assert_close

import mnorm as library
from mnorm.algorithms import DomainGeneralization
from mnorm.algorithms.optimization import fine_tuning_rate
from mnorm.backbones.factory import create_backbone
from tests.data_modules import trees


def without_head():
    network = torchvision.models.resnet18()
    network.fc = torch.nn.Identity()
    return network


def spec(classes):
    return {"setting": "domains", "sources": [""], "classes": classes, "preprocessing": {"channels": 3, "size": 32}}


def timm_folder(path, **description):
    network = timm.create_model("test_resnet", num_classes=3)
    timm.models.save_for_hf(network, path, safe_serialization=True)
    config = json.loads((path / "config.json").read_text())
    config["pretrained_cfg"] |= description
    (path / "config.json").write_text(json.dumps(config))
    return network


@pytest.mark.parametrize("backbone", [torchvision.models.resnet18, without_head])
def test_torchvisions_networks_get_imagenets_standardization(resnet_weights, backbone):
    standardize = create_backbone(backbone, str(resnet_weights), 3, 32, 0).standardize
    published = torchvision.models.ResNet18_Weights.IMAGENET1K_V1.transforms()
    assert_close(standardize.mean.flatten(), torch.tensor(published.mean))
    assert_close(standardize.std.flatten(), torch.tensor(published.std))


def test_a_timm_folder_brings_its_standardization_and_its_named_head(tmp_path):
    original = timm_folder(tmp_path, mean=[0.1, 0.2, 0.3], std=[1, 2, 3], label_names=["c", "a", "b"]).eval()
    model = DomainGeneralization(spec(["A", "b", "c"]), norm="native", pretrained=str(tmp_path)).eval()
    images = torch.rand(2, 3, 32, 32)
    standardized = (images - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / torch.tensor([1, 2, 3]).view(3, 1, 1)
    assert_close(model(images), original(standardized)[:, [1, 2, 0]])
    for others in (["a", "b", "d"], ["a", "b"]):
        assert not DomainGeneralization(spec(others), norm="native", pretrained=str(tmp_path)).keeps_head


def test_a_head_without_names_has_its_classes_as_image_folder_sorts_them(tmp_path):
    torch.save(state := timm.create_model("test_resnet", num_classes=2).state_dict(), tmp_path / "mine.pth")
    weights = {"backbone": "test_resnet", "pretrained": str(tmp_path / "mine.pth")}
    model = DomainGeneralization(spec(["ant", "Bee"]), norm="frozen", **weights)
    assert_close(model.head.weight.detach(), state["fc.weight"][[1, 0]])


def test_a_run_outlives_the_folder_of_its_weights(mnorm):
    timm_folder(Path("weights"))
    trees.tree(Path("photos"), classes=2, images=4)
    flags = "--data.image_size 32 --data.batch_size 4 --model.probe_images 4 --trainer.max_steps 1 --run_dir run"
    assert "a new head is trained" in mnorm(
        "fit --config folder_classes --data.root photos --model.pretrained weights", flags
    )
    shutil.rmtree("weights")
    mnorm("test --ckpt_path run/checkpoints/best.ckpt")
    assert len(library.Classifier("run/checkpoints/best.ckpt").predict("photos")) == 8
    assert DomainGeneralization.load_from_checkpoint("run/checkpoints/best.ckpt").architecture == "test_resnet"


@pytest.mark.parametrize(
    "preset", ["pacs_metanorm", "folder_classes", "folder_domains", "folder_fewshot", "folder_sites"]
)
def test_no_preset_gives_a_vit_the_rate_of_a_resnet(preset):
    rate = library.load_config(preset, model={"norm": "native"}).model["lr"]
    assert (rate or fine_tuning_rate(timm.create_model("test_vit"))) <= 2e-5


def test_predict_advises_its_own_flag_for_a_file_of_another_network(mnorm):
    torch.save(timm.create_model("test_vit").state_dict(), "vit.pth")
    trees.tree(Path("photos"), classes=2)
    predict = "predict --support photos --pretrained vit.pth --image_size 32 --output labels.csv photos"
    assert "--architecture" in mnorm.refused(predict)
    assert "Classified 6" in mnorm(predict, "--architecture test_vit")

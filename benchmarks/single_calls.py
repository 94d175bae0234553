"""Work that is no training step: one prediction, and reading a table or drawing a site's images as those grow."""

from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image

import mnorm
from benchmarks.measuring import Machine, Stopwatch, timed
from data_modules import FolderSites
from data_modules.storage.reading import read_images
from mnorm.algorithms import DomainGeneralization

IMAGE_SIZE = 112


def predict_one_image(machine: Machine, network_alone: bool = False) -> Stopwatch:
    """With the network of the PACS preset, from a PIL image of 227 px. The `network_alone` gets a ready tensor."""
    flags = (
        f"--data.image_size {IMAGE_SIZE} --model.backbone resnet18 --trainer.max_steps 1 --trainer.limit_val_batches 1"
    )
    settings: dict[str, Any] = {
        "model": {"pretrained": "timm/resnet18.a1_in1k", "norm": "metanorm_gated", "norm_options": {"layers": 10}}
    }
    run = mnorm.fit(
        "generated_domains", flags=flags.split(), run_dir=mkdtemp(dir=machine.scratch), test=False, **settings
    )
    if network_alone:
        return _forward(DomainGeneralization.load_from_checkpoint(run.checkpoint), machine)
    classifier = mnorm.Classifier(run.checkpoint, device=machine.device)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (227, 227, 3), np.uint8))
    return timed(lambda: classifier.predict(image), machine, steps=100, warm_up=10)


def timms_resnet(machine: Machine) -> Stopwatch:
    return _forward(timm.create_model("resnet18"), machine)


@torch.no_grad()
def _forward(network: torch.nn.Module, machine: Machine) -> Stopwatch:
    network.to(machine.device).eval()
    image = torch.rand(1, 3, IMAGE_SIZE, IMAGE_SIZE, device=machine.device)
    return timed(lambda: network(image), machine, steps=100, warm_up=10)


def draw_site_images(machine: Machine, images: int) -> Stopwatch:
    """For each test batch of a site with so many images."""
    root = _write_images(
        machine, [f"{site}/{n % 2}/{n}.ppm" for site, count in (("a", 40), ("b", images)) for n in range(count)]
    )
    data = FolderSites(root=str(root), image_size=8, target="b")
    return timed(lambda: data.evaluation_batches("test"), machine, steps=3, warm_up=1)


def read_table(machine: Machine, rows: int) -> Stopwatch:
    """As in CheXpert: each path starts with the table's own folder, and all files have one name."""
    paths = [f"Chest/train/patient{number:06}/study1/frontal.ppm" for number in range(rows)]
    table = _write_images(machine, paths) / "Chest" / "train.csv"
    table.write_text("\n".join(["path,label", *(f"{path},{number % 2}" for number, path in enumerate(paths))]))
    return timed(lambda: read_images(table, machine.scratch), machine, steps=1, warm_up=0)


def _write_images(machine: Machine, paths: list[str]) -> Path:
    root, rng = Path(mkdtemp(dir=machine.scratch)), np.random.default_rng(0)
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(b"P6 4 4 255\n" + rng.bytes(48))
    return root

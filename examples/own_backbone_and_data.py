"""Your own network and torch Dataset: train on two domains, test on a third, and classify an image file.

python own_backbone_and_data.py                      # under a minute on 2 cores
python own_backbone_and_data.py --model.norm frozen  # any flag of `mnorm fit`
"""

import sys

import numpy as np
from PIL import Image, ImageDraw
from torch import nn
from torch.utils.data import Dataset

import mnorm


class Shapes(Dataset):
    """Synthetic shapes under three kinds of light. An item is (image, label, domain), and the same on every read."""

    classes = ("circle", "square", "triangle")
    domains = ("day", "dusk", "night")

    def __len__(self) -> int:
        return 900

    def __getitem__(self, index: int) -> tuple[Image.Image, int, int]:
        label, domain, rng = index % 3, index // 3 % 3, np.random.default_rng(index)
        image = Image.new("RGB", (32, 32), tuple(rng.integers(160, 256, 3).tolist()))
        circle = (*rng.uniform(12, 20, 2), rng.uniform(7, 11))
        ImageDraw.Draw(image).regular_polygon(circle, (24, 4, 3)[label], rng.uniform(0, 360), fill="black")
        brightness = (1.0, 0.7, 0.45)[domain]
        return image.point(lambda value: value * brightness), label, domain


def small_network() -> nn.Module:
    """Any module with BatchNorm2d layers that maps images (B, 3, H, W), from 0 to 1, to features (B, D)."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 32)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


if __name__ == "__main__":
    network, shapes = small_network(), Shapes()
    result = mnorm.fit(
        "folder_domains.yaml",
        dataset=shapes,
        model={"backbone": network, "norm": "metanorm", "lr": 1e-2, "head_lr": 1e-2, "hypernet_lr": 1e-3},
        data={"target": "night", "image_size": 32},
        trainer={"max_steps": 200},
        flags=sys.argv[1:],
    )

    assert result.checkpoint is not None

    # A checkpoint stores weights but no code, so the objects are passed again.
    mnorm.evaluate(result.checkpoint, "val", dataset=shapes, model={"backbone": network})

    image, label, _ = shapes[7]
    image.save(photo := result.checkpoint.parents[1] / "at_night.png")
    (row,) = mnorm.Classifier(result.checkpoint, backbone=network).predict(photo)
    print(f"A {shapes.classes[label]} at night is classified as a {row.label}, with probability {row.probability:.2f}.")

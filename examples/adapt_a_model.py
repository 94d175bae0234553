"""Trains a ResNet-18 on synthetic shapes in a plain PyTorch loop, and adapts it to the same shapes in fog.

    python adapt_a_model.py trial

The folder then holds old_lab/, new_lab/ and weights.pt, on which you can try `mnorm adapt` too.
"""

import argparse
import random
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.models import resnet18

import mnorm

SIZE, EPOCHS = 64, 5
CORNERS = {"triangle": 3, "square": 4, "circle": 30}
TRANSFORM = transforms.Compose(
    [transforms.ToTensor(), transforms.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))]
)


def draw_lab(folder: Path, per_class: int, fog: float) -> None:
    """Writes <class>/<number>.png: bright shapes on a dark ground, behind that share of fog."""
    for name, corners in CORNERS.items():
        (folder / name).mkdir(parents=True)
        for number in range(per_class):
            image = Image.new("RGB", (SIZE, SIZE), tuple(random.choices(range(80), k=3)))
            x, y, radius = random.randint(26, 38), random.randint(26, 38), random.randint(18, 24)
            colour = tuple(random.choices(range(150, 256), k=3))
            ImageDraw.Draw(image).regular_polygon((x, y, radius), corners, random.randint(-15, 15), colour)
            image = Image.blend(image, Image.new("RGB", image.size, "lightgrey"), fog)
            image.save(folder / name / f"{number}.png")


def trained_on(folder: Path) -> nn.Module:
    model = resnet18(num_classes=len(CORNERS))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-4)
    for _ in range(EPOCHS):
        for images, labels in DataLoader(ImageFolder(folder, TRANSFORM), batch_size=20, shuffle=True):
            optimizer.zero_grad()
            cross_entropy(model(images), labels).backward()
            optimizer.step()
    return model.eval()


@torch.no_grad()
def accuracy(model: nn.Module, folder: Path) -> float:
    batches = DataLoader(ImageFolder(folder, TRANSFORM), batch_size=64)
    is_right = torch.cat([model(images).argmax(1) == labels for images, labels in batches])
    return is_right.float().mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder for the images and the weights")
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists already. Name a new folder.")
    old_lab, new_lab = folder / "old_lab", folder / "new_lab"

    random.seed(0)
    torch.manual_seed(0)
    draw_lab(old_lab, per_class=60, fog=0)
    draw_lab(new_lab, per_class=20, fog=0.75)
    model = trained_on(old_lab)
    torch.save(model.state_dict(), folder / "weights.pt")

    result = mnorm.adapt(model, new_lab, source=old_lab, transform=TRANSFORM)  # it reads no label of new_lab
    result.save_report(folder / "report.html")
    print(result)
    print(f"Accuracy in fog: {accuracy(model, new_lab):.0%} before, and {accuracy(result.model, new_lab):.0%} after")

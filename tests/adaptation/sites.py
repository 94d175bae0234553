"""A small classifier of stripes, and synthetic sites that it fails at."""

import functools
from pathlib import Path

import torch
from PIL import Image
from torch import nn

CLASSES = ["across", "down", "slanted"]
SIZE = 16


def stripes(count, seed, labels=None):
    """(count, 3, SIZE, SIZE) floats from 0 to 1, and their labels. A class is a direction."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 3 if labels is None else torch.tensor(labels)
    y, x = torch.meshgrid(torch.arange(SIZE), torch.arange(SIZE), indexing="ij")
    phases, strengths, lights = torch.rand(3, count, 1, 1, 1, generator=generator)
    waves = (torch.stack([1.1 * y, 1.1 * x, 0.8 * (x + y)])[labels, None] + 6 * phases).sin()
    noise = 0.04 * torch.randn(count, 3, SIZE, SIZE, generator=generator)
    return (0.45 + 0.1 * lights + (0.2 + 0.1 * strengths) * waves + noise).clamp(0, 1), labels


def foggy(images):
    return 0.72 + 0.2 * images


class Stripes(nn.Module):
    def __init__(self, norm=nn.BatchNorm2d):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(3, 8, 3, bias=False), norm(8), nn.ReLU()),
            *(nn.Conv2d(8, 8, 3, 2, bias=False), norm(8), nn.ReLU()),
            *(nn.Conv2d(8, 8, 3, bias=False), norm(8), nn.ReLU()),
        )
        self.head = nn.Linear(8, 3)

    def forward(self, images):
        return self.head(self.body(images).mean((2, 3)))


@functools.cache
def _trained_weights():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = Stripes()
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for step in range(60):
        images, labels = stripes(24, seed=1000 + step)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model.state_dict()


def trained():
    model = Stripes()
    model.load_state_dict(_trained_weights())
    return model.eval()


def accuracy(model, images, labels):
    with torch.no_grad():
        return (model(images).argmax(1) == labels).float().mean().item()


def as_picture(image):
    return Image.fromarray((255 * image).round().byte().permute(1, 2, 0).numpy())


def save_folder(folder, images, labels):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (path := Path(folder, CLASSES[label], f"{number:03}.png")).parent.mkdir(parents=True, exist_ok=True)
        as_picture(image).save(path)

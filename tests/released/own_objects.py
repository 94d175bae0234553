"""A user's script, with a transform and a network that have no import path. One layer cannot be converted."""

import torch
from torch import nn
from torchvision import transforms

import mnorm


class Doubling(nn.BatchNorm1d):
    def forward(self, features):
        return 2 * super().forward(features)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.AdaptiveAvgPool2d(2), nn.Flatten(), Doubling(8))


def fit(run_dir, max_steps):
    transform = transforms.Compose([transforms.RandomInvert(0.3)])
    return mnorm.fit(
        "generated_domains.yaml",
        run_dir=run_dir,
        model={"backbone": network(), "norm": "in", "schedule": "constant"},
        data={"classes": 3, "images_per_class": 5, "image_size": 8, "batch_size": 6, "transform": transform},
        trainer={"max_steps": max_steps, "val_check_interval": 2, "precision": 64, "accelerator": "cpu"},
    )

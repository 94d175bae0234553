"""A user's file with one plug-in of each kind. The tests copy it into the working directory."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from mnorm.algorithms import ProtoNet
from mnorm.norms import Moments, Norm, instance_moments


class MixNorm(Norm):
    def __init__(self, batch_norm, start=0.0):
        super().__init__(batch_norm)
        self.logit = nn.Parameter(torch.tensor(float(start)))

    def moments(self, activations, context):
        own, stored, share = instance_moments(activations), self.stored_moments(), self.logit.sigmoid()
        if context.with_kl:
            context.add_kl(share.square())
        return Moments(share * own.mean + (1 - share) * stored.mean, share * own.var + (1 - share) * stored.var)


class Net(nn.Sequential):
    def __init__(self, width=4):
        super().__init__(
            nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
        )


class Tempered(ProtoNet):
    test_options = ("temperature",)

    def __init__(self, spec, temperature=1.0, **kwargs):
        super().__init__(spec, **kwargs)
        self.temperature = temperature

    def classify(self, images, task):
        prediction = super().classify(images, task)
        return prediction._replace(logits=prediction.logits / self.temperature)


class Patterns(Dataset):
    """Twelve classes of noisy patterns, in three domains."""

    domains = ("a", "b", "c")

    def __init__(self, noise=40):
        self.noise = noise

    def __len__(self):
        return 12 * 3 * 4

    def __getitem__(self, index):
        label, domain = index % 12, index // 12 % 3
        pattern = np.random.RandomState(label).uniform(0, 255, (8, 8, 3)) / (1 + domain)
        pixels = pattern + np.random.RandomState(index).normal(0, self.noise, pattern.shape)
        return pixels.clip(0, 255).astype(np.uint8), label, domain

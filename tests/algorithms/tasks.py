"""Small models and batches for every algorithm."""

import pytest
import torch
from torch import nn

from data_modules import DataSpec, Episode, ImageBatch
from mnorm import algorithms
from mnorm.algorithms import EpisodicAlgorithm, SiteAdaptation
from mnorm.norms import NORMS
from mnorm.testing.networks import as_if_trained, perturbed

# Pretraining trains on no task, and test_pretraining.py has its tests.
ALGORITHMS = {name: kind for name, kind in algorithms.ALGORITHMS.items() if name != "pretraining"}
WAYS = 3
METANORM_FORMS = {
    "anchored": ("metanorm", {"hidden": 4}),
    "by_example": ("metanorm", {"hidden": 4, "scope": "example"}),
    "gated": ("metanorm_gated", {"hidden": 4, "layers": 3, "kl_target": "computed"}),
}


def is_episodic(algorithm):
    return issubclass(ALGORITHMS[algorithm], EpisodicAlgorithm)


# CNAPs has 20 million weights, so most of its cases are slow tests.
EVERY_ALGORITHM = [pytest.param(name, marks=[pytest.mark.slow] * (name == "cnaps")) for name in ALGORITHMS]
EPISODIC = [case for case in EVERY_ALGORITHM if is_episodic(*case.values)]


def image_size(algorithm):
    return 32 if algorithm == "cnaps" else 16


def is_refused(algorithm, norm):
    """Written out apart from the product's own rule, so that a change to either is noticed."""
    if is_episodic(algorithm):
        return norm in ("dsbn", "dson") or (algorithm, norm) == ("cnaps", "none")
    return algorithm == "domain_generalization" and norm in ("rn", "metabn", "tasknorm_i", "tasknorm_l", "tasknorm_r")


def pairings():
    return [(algorithm, norm) for algorithm in ALGORITHMS for norm in NORMS if not is_refused(algorithm, norm)]


def spec_for(algorithm, size=None):
    return DataSpec(
        setting="few_shot" if is_episodic(algorithm) else ALGORITHMS[algorithm].settings[0],
        preprocessing={"size": size or image_size(algorithm), "channels": 3},
        classes=list("abc"),
        sources=list("xyz"),
        ways=[WAYS],
    )


def model_for(algorithm, norm, **options):
    """In float64 and a general state."""
    options = {"filters": 16, "pretrained": None, "backbone": "conv4"} | options
    if algorithm == "cnaps" or norm.startswith("ibn"):
        options["backbone"] = "resnet18" if algorithm == "cnaps" else "test_resnet"
    if norm.startswith("metanorm"):
        options.setdefault("norm_options", {"hidden": 4})
    if algorithm == "maml":
        options = {"inner_lr": 0.02, "test_inner_steps": 2} | options

    class Used(ALGORITHMS[algorithm]):
        def prepare_backbone(self, backbone):
            return super().prepare_backbone(as_if_trained(backbone))

    # At less, a ResNet's last map is 1×1, which instance norm erases.
    size = 64 if options["backbone"] == "test_resnet" or (algorithm, norm) == ("cnaps", "in") else None
    return perturbed(Used(spec_for(algorithm, size), norm=norm, **options).double(), 0.002)


def smoothed(model):
    """Without the corners of ReLU and max-pooling, across which a small change of the input flips a gradient."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.ReLU):
                setattr(module, name, nn.Softplus(beta=5))
            elif isinstance(child, nn.MaxPool2d):
                setattr(module, name, nn.AvgPool2d(1, child.stride))  # a true average would make noise images alike
    return model


def images(count, size):
    return torch.rand(count, 3, size, size, dtype=torch.float64)


def episode(size=16, shots=(1, 3, 2), number=0):
    """With uneven shots, and labels in no order."""
    labels = torch.repeat_interleave(torch.tensor(shots)).flip(0)
    queries = torch.arange(2 * len(shots)) % len(shots)
    return Episode(images(len(labels), size), labels, images(len(queries), size), queries, len(shots), None, number, 7)


def batch_for(model):
    size = model.spec["preprocessing"]["size"]
    if isinstance(model, EpisodicAlgorithm):
        return [episode(size)]
    batch = ImageBatch(images(6, size), torch.arange(6) // 2, torch.arange(6) % 3, torch.arange(6), meta_target=0)
    return batch._replace(site_images=images(3, size)) if isinstance(model, SiteAdaptation) else batch


def for_training(batch):
    """A site's episodes are scored one by one, and trained on as a list."""
    return batch if getattr(batch, "site_images", None) is None else [batch]


def loss_of(model, batch):
    losses = model.losses(for_training(batch))
    return losses.cross_entropy + 0.5 * sum(losses.layer_kl.values()) + losses.penalty

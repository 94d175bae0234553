"""The networks that a user already has: published ones, and ones that a plain loop has fine-tuned on one source."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

import timm
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torchvision.transforms import v2

from benchmarks.adapting.images import IMAGENET, Images, imagenet, site_folder
from mnorm.adaptation.heads import logistic_regression
from mnorm.backbones.factory import size_options

HELD_OUT = 232  # source images that the network never sees, to play a site that is like the source
STEPS, BATCH_SIZE, PROBE_IMAGES = 100, 32, 500
LEARNING_RATES = {"resnet18.tv_in1k": 2e-4, "resnet18.a1_in1k": 1e-3, "convnext_atto.d2_in1k": 1e-4}


class Network(NamedTuple):
    """A classifier, its source, and the sites that it is taken to.

    Attributes:
        source: A folder below the benchmark's data.
        sites: Folders beside it. For ImageNet, the names of corruptions.
        chose_defaults: Whether these pairs had a part in choosing the method and its constants.
    """

    weights: str
    training: Literal["fine-tuned", "probed", "published"]
    source: str
    sites: tuple[str, ...]
    size: int
    chose_defaults: bool

    @property
    def name(self) -> str:
        return f"{self.weights} on {self.source}"

    def images(self, data: Path, site: str | None = None) -> Images:
        """Those of a site, or by default those of the source."""
        source = data / self.source
        if self.source == IMAGENET:
            return imagenet(source, self.size, site)
        return site_folder(source.with_name(site or source.name), source, self.size)

    def model(self, data: Path, saved_models: Path) -> Any:
        """In evaluation mode. It is trained once, and then read from `saved_models`."""
        options = size_options(self.weights, self.size)
        if self.training == "published":
            return timm.create_model(self.weights, pretrained=True, **options).eval()
        images = self.images(data).take(slice(HELD_OUT, None))
        torch.manual_seed(0)
        model = timm.create_model(self.weights, pretrained=True, num_classes=int(images.labels.max()) + 1, **options)
        path = saved_models / f"{self.name.replace('/', '_')}.pt"
        if not path.exists():
            train = _fit_head if self.training == "probed" else _fine_tune
            train(model, images, self.weights)
            saved_models.mkdir(parents=True, exist_ok=True)
            torch.save(model.state_dict(), path)
        model.load_state_dict(torch.load(path))
        return model.eval()


def standardized(pixels: Tensor, model: Any) -> Tensor:
    values = v2.functional.normalize(pixels / 255, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    return values.contiguous(memory_format=torch.channels_last)


def _fine_tune(model: Any, images: Images, weights: str) -> None:
    head = set(model.get_classifier().parameters())
    backbone = [parameter for parameter in model.parameters() if parameter not in head]
    rates = [LEARNING_RATES[weights], 3e-3]
    optimizer = torch.optim.AdamW([{"params": backbone}, {"params": list(model.get_classifier().parameters())}])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, total_steps=STEPS, pct_start=0.1)
    augment = v2.Compose([v2.RandomResizedCrop(images.pixels.shape[-1], (0.7, 1)), v2.RandomHorizontalFlip()])
    model.train()
    for _ in range(STEPS):
        batch = images.take(torch.randperm(len(images.labels))[:BATCH_SIZE])
        pixels = torch.stack([augment(image) for image in batch.pixels])
        optimizer.zero_grad()
        cross_entropy(model(standardized(pixels, model)), batch.labels).backward()
        optimizer.step()
        schedule.step()


def _fit_head(model: Any, images: Images, weights: str) -> None:
    images = images.take(slice(PROBE_IMAGES))
    model.eval()
    with torch.no_grad():
        batches = standardized(images.pixels, model).split(BATCH_SIZE)
        features = torch.cat([model.forward_head(model.forward_features(batch), pre_logits=True) for batch in batches])
    head = model.get_classifier()
    weight, bias = logistic_regression(features.double(), images.labels, head.out_features)
    head.load_state_dict({"weight": weight, "bias": bias})


RESNET, RESNET_A1, RESNET_50 = "resnet18.tv_in1k", "resnet18.a1_in1k", "resnet50.a1_in1k"
CONVNEXT = "convnext_atto.d2_in1k"
VIT, DINO = "vit_small_patch16_224.augreg_in21k_ft_in1k", "vit_small_patch14_dinov2.lvd142m"
CELLS = ("white_cells/barcelona", ("bccd", "cellavision", "jiangxi"))
AERIAL = ("aerial/aid", ("uc_merced", "rsscn7"))
PHOTOS = ("PACS/photo", ("art_painting", "cartoon", "sketch"))
PAINTINGS = ("PACS/art_painting", ("photo", "cartoon", "sketch"))
OFFICE = ("office31/amazon", ("dslr", "webcam"))
FIRST_CORRUPTIONS = (IMAGENET, ("noise", "blur", "low_contrast"))
OTHER_CORRUPTIONS = (IMAGENET, ("jpeg", "pixelate", "dim_and_yellow"))

NETWORKS = [
    Network(RESNET, "fine-tuned", *CELLS, 112, chose_defaults=True),
    Network(CONVNEXT, "fine-tuned", *CELLS, 112, chose_defaults=True),
    Network(DINO, "probed", *CELLS, 112, chose_defaults=True),
    Network(RESNET, "fine-tuned", *PHOTOS, 112, chose_defaults=True),
    Network(CONVNEXT, "fine-tuned", *PHOTOS, 112, chose_defaults=True),
    Network(RESNET, "fine-tuned", *AERIAL, 112, chose_defaults=True),
    Network(RESNET, "published", *FIRST_CORRUPTIONS, 160, chose_defaults=True),
    Network(CONVNEXT, "published", *FIRST_CORRUPTIONS, 160, chose_defaults=True),
    Network(VIT, "published", *FIRST_CORRUPTIONS, 128, chose_defaults=True),
    Network(RESNET_A1, "fine-tuned", *PAINTINGS, 112, chose_defaults=False),
    Network(CONVNEXT, "fine-tuned", *AERIAL, 112, chose_defaults=False),
    Network(RESNET_A1, "fine-tuned", *OFFICE, 84, chose_defaults=False),
    Network(DINO, "probed", *OFFICE, 84, chose_defaults=False),
    Network(RESNET_A1, "published", *OTHER_CORRUPTIONS, 224, chose_defaults=False),
    Network(RESNET_50, "published", *OTHER_CORRUPTIONS, 160, chose_defaults=False),
]

"""The peers, used as their own tutorials use them, on the network, data and episodes of the same work."""

import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import higher
import timm
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchvision.transforms import v2
from torchvision.transforms.functional import to_tensor

from benchmarks.measuring import Machine, Stopwatch
from data_modules import PACS, MiniImageNet, Omniglot
from data_modules.settings.few_shot import FewShotDataModule
from mnorm.backbones.weights import IMAGENET

WAYS = 5


def conv4(channels: int, filters: int) -> nn.Sequential:
    """The usual four blocks. Without running statistics, batch norm is `tbn`."""
    layers: list[nn.Module] = []
    for inputs in (channels, filters, filters, filters):
        convolution = nn.Conv2d(inputs, filters, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(filters, track_running_stats=False), nn.ReLU(True), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten())


def easyfsl_protonet(machine: Machine, steps: int, warm_up: int) -> Stopwatch:
    """5 shots and 15 queries, read from JPEGs. EasyFSL's own sampler does not run on current torch."""
    from easyfsl.methods import PrototypicalNetworks  # only this peer needs the benchmarks extra

    classes = _training_files(MiniImageNet(root=str(machine.data)))
    model = PrototypicalNetworks(conv4(3, 32)).to(machine.device)
    optimizer, stopwatch = torch.optim.Adam(model.parameters()), Stopwatch(machine.device, warm_up)
    for _ in range(warm_up + steps):
        files = [random.sample(of_class, 20) for of_class in random.sample(classes, WAYS)]
        images = torch.stack([torch.stack([_read_colour(file) for file in row]) for row in files])
        support, support_labels, queries, query_labels = _split(images.to(machine.device), shots=5)
        stopwatch.batch_arrived()
        optimizer.zero_grad()
        model.process_support_set(support, support_labels)
        cross_entropy(model(queries), query_labels).backward()
        optimizer.step()
        stopwatch.step_ended()
    return stopwatch


def higher_maml(machine: Machine, steps: int, warm_up: int) -> Stopwatch:
    """16 tasks of 1 shot and 1 query. As in higher's example, the images are decoded beforehand."""
    classes = [
        torch.stack([_read_ink(file) for file in row]) for row in _training_files(Omniglot(root=str(machine.data)))
    ]
    model = nn.Sequential(conv4(1, 64), nn.Linear(64, WAYS)).to(machine.device)
    adapted = [p for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear) for p in layer.parameters()]
    inner, outer = torch.optim.SGD(adapted, lr=0.4), torch.optim.Adam(model.parameters())
    stopwatch = Stopwatch(machine.device, warm_up)
    for _ in range(warm_up + steps):
        tasks = [_split(images.to(machine.device), shots=1) for images in _draw_tasks(classes, 16)]
        stopwatch.batch_arrived()
        outer.zero_grad()
        for support, support_labels, queries, query_labels in tasks:
            with higher.innerloop_ctx(model, inner, copy_initial_weights=False) as (learner, optimizer):
                optimizer.step(cross_entropy(learner(support), support_labels))
                (cross_entropy(learner(queries), query_labels) / len(tasks)).backward()
        outer.step()
        stopwatch.step_ended()
    return stopwatch


def timm_loop(machine: Machine, steps: int, warm_up: int) -> Stopwatch:
    """A plain float32 loop on PACS: timm's ResNet-18 with batch norm, DomainBed's augmentation, and AdamW."""
    augment = [v2.RandomResizedCrop(224, (0.7, 1)), v2.RandomHorizontalFlip(), v2.ColorJitter(0.3, 0.3, 0.3, 0.3)]
    as_input = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(IMAGENET["mean"], IMAGENET["std"])]
    transform = v2.Compose([*augment, v2.RandomGrayscale(), *as_input])
    index = PACS(root=str(machine.data), target="sketch").scanned
    model = timm.create_model("resnet18", num_classes=len(index.class_names)).to(machine.device)
    optimizer, stopwatch = torch.optim.AdamW(model.parameters()), Stopwatch(machine.device, warm_up)
    for _ in range(warm_up + steps):
        drawn = random.sample(range(len(index.sources)), 48)
        images = torch.stack([transform(Image.open(index.sources[number]).convert("RGB")) for number in drawn])
        stopwatch.batch_arrived()
        optimizer.zero_grad()
        cross_entropy(model(images.to(machine.device)), torch.tensor(index.labels[drawn]).to(machine.device)).backward()
        optimizer.step()
        stopwatch.step_ended()
    return stopwatch


def _training_files(data: FewShotDataModule) -> list[list[Path]]:
    files = defaultdict(list)
    for label, source in zip(data.scanned.labels.tolist(), data.scanned.sources, strict=True):
        files[label].append(Path(source))
    return [files[label] for label in {task_class.label for task_class in data.classes["train"]}]


def _read_colour(file: Path) -> Tensor:
    return to_tensor(Image.open(file).convert("RGB").resize((84, 84)))


def _read_ink(file: Path) -> Tensor:
    return to_tensor(ImageOps.invert(Image.open(file).convert("L")).resize((28, 28), Image.Resampling.LANCZOS))


def _draw_tasks(classes: list[Tensor], count: int) -> Iterator[Tensor]:
    for _ in range(count):
        rows = [images[torch.randperm(len(images))[:2]] for images in random.sample(classes, WAYS)]
        yield torch.stack([row.rot90(random.randrange(4), (2, 3)) for row in rows])


def _split(images: Tensor, shots: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(ways, shots + queries, C, H, W) -> support images and labels, query images and labels."""
    labels = torch.arange(WAYS, device=images.device)[:, None].expand(images.shape[:2])
    support, queries = slice(shots), slice(shots, None)
    return (
        images[:, support].flatten(0, 1),
        labels[:, support].flatten(),
        images[:, queries].flatten(0, 1),
        labels[:, queries].flatten(),
    )

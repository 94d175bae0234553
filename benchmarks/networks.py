"""A network's forward and backward pass alone, on random images: no data, no optimizer."""

import re
from collections.abc import Callable
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch._inductor import config, metrics
from torch._inductor.utils import run_and_get_code
from torch.utils._python_dispatch import TorchDispatchMode

import mnorm
from benchmarks.measuring import Machine, Stopwatch, timed
from mnorm.algorithms.cuda_graphs import replayed

IMAGES, DOMAINS = 48, 3


def resnet(machine: Machine, metanorm: bool, size: int, steps: int, warm_up: int, replay: bool = False) -> Stopwatch:
    return timed(_resnet_step(machine.device, metanorm, size, replay), machine, steps, warm_up)


def resnet_operations(metanorm: bool) -> int:
    """How many operations one step dispatches. Views and allocations, which launch nothing, are not counted."""
    step = _resnet_step("cpu", metanorm, 32)
    step()
    with _Counting() as counting:
        step()
    return counting.operations


def resnet_kernels(metanorm: bool) -> int:
    """The fused loops that the compiler makes of one step for the CPU, and its calls of library kernels."""
    torch.compiler.reset()
    metrics.reset()
    with config.patch(force_disable_caches=True):
        _, modules = run_and_get_code(_resnet_step("cpu", metanorm, 224, replay=True))
    calls = re.findall(r"^ +(?:buf\d+ = )?(?:extern_kernels|torch\.ops)\.", "\n".join(modules), re.MULTILINE)
    return metrics.generated_kernel_count + len(calls)


def versa_convolutions(machine: Machine, steps: int, warm_up: int) -> Stopwatch:
    """The convolutions of one step of omniglot_versa.yaml: 16 tasks, each of 5 support images and 75 queries."""
    shapes = [(1, 28), (64, 14), (64, 7), (64, 4)]
    layers = [nn.Conv2d(channels, 64, 3, padding=1, bias=False).to(machine.device) for channels, _ in shapes]
    passes = [
        (layer, _maps(images, channels, side, machine.device).requires_grad_(channels > 1), gradient)
        for images in (5, 75)
        for layer, (channels, side) in zip(layers, shapes, strict=True)
        for gradient in [_maps(images, 64, side, machine.device)]
    ]

    def step() -> None:
        for layer, maps, gradient in passes * 16:
            torch.autograd.grad(layer(maps), [layer.weight, maps][: 1 + maps.requires_grad], gradient)

    return timed(step, machine, steps, warm_up)


def _resnet_step(device: str, metanorm: bool, size: int, replay: bool = False) -> Callable[[], None]:
    """With the MetaNorm of pacs_metanorm.yaml and its KL term, or with torch's BatchNorm2d in training mode."""
    network: Any = timm.create_model("resnet18", num_classes=0, zero_init_last=False).to(device)
    images, domains = _maps(IMAGES, 3, size, device), torch.arange(IMAGES, device=device) % DOMAINS
    with torch.no_grad():
        network(images[:2])  # so that it has running statistics, as pretrained weights do
    if metanorm:
        model = mnorm.load_config("pacs_metanorm.yaml").model
        network = mnorm.convert(network, model["norm"], **model["norm_options"])

    def loss() -> Tensor:
        if not metanorm:
            return network(images).mean()
        output = network.domains(images, domains, 0, domain_count=DOMAINS)
        return output.features.mean() + output.kl

    def step() -> None:
        torch.compiler.cudagraph_mark_step_begin()
        network.zero_grad()
        (replayed(loss) if replay else loss)().backward()

    return step


def _maps(images: int, channels: int, side: int, device: str) -> Tensor:
    return torch.randn(images, side, side, channels, device=device).permute(0, 3, 1, 2)  # channels-last


class _Counting(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__
        self.operations += not (function.is_view or "empty" in name or name == "_unsafe_view")
        return function(*args, **kwargs or {})

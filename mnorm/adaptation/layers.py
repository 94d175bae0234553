"""Finds the layers at which a network can be corrected, by what they do and not by what they are called.

A layer qualifies if it has a `weight` and a `bias` for each channel, and ends by applying them. Norms of every kind do,
and so do linear layers and convolutions with a bias. A scale and a shift of such a layer's output can be written into
those two tensors. So the corrected network has the same class, the same keys and the same speed as the original.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mnorm.adaptation.outputs import private_copy, scores_of

# Gets a layer's output. It may return other values, which then take the output's place.
Visitor = Callable[["Layer", Tensor], Tensor | None]
Place = tuple[str, str]  # the `name` and the `reader` of a layer


class ImageMoments(NamedTuple):
    """For each of N images and C channels: the mean of the values, and the mean of their squares. Both are (N, C)."""

    means: Tensor
    squares: Tensor

    def only(self, images: Tensor) -> "ImageMoments":
        return ImageMoments(self.means[images], self.squares[images])


class Layer(NamedTuple):
    """A layer that can be corrected.

    Attributes:
        name: Its path in the network.
        reader: If it has an activation built in, the path of the child that reads its values first. Otherwise empty.
        image_axis, channel_axis: Of its output.
        is_norm: Whether its weight is one number for each channel.
        rows_per_image: Along the image axis. More than 1 where an image is cut into windows.
    """

    name: str
    reader: str
    image_axis: int
    channel_axis: int
    is_norm: bool
    rows_per_image: int

    def moments(self, values: Tensor) -> ImageMoments:
        images, channels = values.shape[self.image_axis] // self.rows_per_image, values.shape[self.channel_axis]
        values = values.float().movedim((self.image_axis, self.channel_axis), (0, -1))
        values = values.reshape(images, -1, channels)
        return ImageMoments(values.mean(1).cpu(), values.square().mean(1).cpu())

    def correct(self, model: nn.Module, values: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        """Makes the layer give values · scale + shift from now on, and returns that. Both are (C,)."""
        module: Any = model.get_submodule(self.name)
        scale, shift = scale.to(values.device), shift.to(values.device)
        module.weight.mul_(_along_axis(scale, 0, module.weight))
        module.bias.copy_(module.bias * scale + shift)
        scale, shift = (_along_axis(vector, self.channel_axis, values) for vector in (scale, shift))
        return torch.addcmul(shift, values, scale).to(values.dtype)


@torch.no_grad()
def find_layers(model: nn.Module, image: Tensor) -> list[Layer]:
    """The layers in the order in which they run. `image` is one input of the model, without the batch's axis.

    With a weight of zero, a layer that qualifies gives its bias at every position. A trial looks for that pattern.
    """
    trial = private_copy(model)
    candidates = _with_weight_and_bias(trial)
    for module in candidates.values():
        module.weight.zero_()
        module.bias.copy_(torch.linspace(-3, 7, len(module.bias)))  # any activation would change some of these
    with_two, with_three = (_patterns_found(trial, candidates, image, count) for count in (2, 3))

    layers: dict[str, Layer] = {}
    for (name, reader), (shape, channel_axis) in with_two.items():
        other_shape, _ = with_three.get((name, reader), (shape, channel_axis))
        growing_axes = [axis for axis, size in enumerate(shape) if size != other_shape[axis]]
        if len(growing_axes) == 1 and name not in layers:
            image_axis, is_norm = growing_axes[0], candidates[name].weight.ndim == 1
            layers[name] = Layer(name, reader, image_axis, channel_axis, is_norm, shape[image_axis] // 2)
    return list(layers.values())


def _with_weight_and_bias(model: nn.Module) -> dict[str, Any]:
    """The modules that store both tensors themselves, share them with no other, and are no part of another such."""
    found: dict[str, Any] = {}
    for name, module in model.named_modules():
        tensors = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
        weight, bias = tensors.get("weight"), tensors.get("bias")
        if weight is None or bias is None or name.startswith(tuple(f"{outer}." for outer in found)):
            continue
        if bias.ndim == 1 and weight.shape[:1] == bias.shape:
            found[name] = module
    uses = Counter(id(module.weight) for module in found.values())
    return {name: module for name, module in found.items() if uses[id(module.weight)] == 1}


def _patterns_found(
    trial: nn.Module, candidates: dict[str, Any], image: Tensor, count: int
) -> dict[Place, tuple[torch.Size, int]]:
    """Runs `count` images. For each place that shows its layer's bias, and runs once: its shape and channel axis."""
    calls: dict[Place, list[tuple[torch.Size, int | None]]] = defaultdict(list)

    def look(place: Place, values: Tensor) -> None:
        calls[place].append((values.shape, _axis_of_pattern(values, candidates[place[0]].bias)))

    places = [(name, "") for name in candidates]
    places += [(name, f"{name}.{child}") for name, module in candidates.items() for child, _ in module.named_children()]
    with _hooked(trial, {place: place for place in places}, look):
        scores_of(trial, image.repeat(count, *[1] * image.ndim))
    only_calls = {place: its_calls[0] for place, its_calls in calls.items() if len(its_calls) == 1}
    return {place: (shape, axis) for place, (shape, axis) in only_calls.items() if axis is not None}


def _axis_of_pattern(values: Tensor, bias: Tensor) -> int | None:
    for axis, size in enumerate(values.shape):
        if size == len(bias) and (values - _along_axis(bias, axis, values)).abs().max() < 0.01:
            return axis
    return None


def _along_axis(vector: Tensor, axis: int, like: Tensor) -> Tensor:
    """(C,) -> a view that broadcasts against `like`, with its values along `axis`."""
    return vector.view([-1 if number == axis else 1 for number in range(like.ndim)])


@contextmanager
def visiting(model: nn.Module, layers: list[Layer], visit: Visitor) -> Iterator[None]:
    """Within this block, `visit` gets the output of each layer as it runs."""
    with _hooked(model, {(layer.name, layer.reader): layer for layer in layers}, visit):
        yield


@contextmanager
def _hooked(model: nn.Module, labels: dict[Place, Any], visit: Callable[[Any, Tensor], Any]) -> Iterator[None]:
    """Calls `visit` with a place's label and its values."""

    def on_output(label: Any) -> Callable[..., Any]:
        return lambda module, inputs, output: visit(label, output) if isinstance(output, Tensor) else None

    def on_input(label: Any) -> Callable[..., Any]:
        return lambda module, inputs: visit(label, inputs[0]) if len(inputs) == 1 else None

    with ExitStack() as hooks:
        for (name, reader), label in labels.items():
            if reader:
                hooks.enter_context(model.get_submodule(reader).register_forward_pre_hook(on_input(label)))
            else:
                hooks.enter_context(model.get_submodule(name).register_forward_hook(on_output(label)))
        yield

"""The steps of the augmentations. Each takes a batch on any device, and never reads from the device.

Images are (B, C, S, S) uint8, and `values` are (B, N) float32: the numbers that were drawn for each image.
"""

import torch
from torch import Tensor
from torch.nn.functional import conv2d, grid_sample, pad
from torchvision.transforms.v2 import functional

KERNEL_SIDE = 5  # smaller random kernels are padded with zeros to this size


def crop_and_flip(images: Tensor, values: Tensor) -> Tensor:
    """Enlarges a box to the whole image, bilinearly. Values: its top, left, height and width, and 1 for a flip."""
    size = images.shape[-1]
    if images.is_cpu and len(images) == 1:  # the loader's case. torchvision is quicker, and differs only in rounding
        top, left, height, width, flip = map(int, values[0])
        images = functional.resized_crop(images[0], top, left, height, width, [size, size])[None]
        return functional.horizontal_flip(images) if flip else images
    start, length = values[:, :2, None], values[:, 2:4, None]
    centres = (torch.arange(size, device=images.device) + 0.5) * length / size
    rows, columns = (2 * (start + centres.clamp(min=0.5).minimum(length - 0.5)) / size - 1).unbind(1)
    columns = torch.where(values[:, 4:] > 0, columns.flip(1), columns)
    grid = torch.stack(torch.broadcast_tensors(columns[:, None, :], rows[:, :, None]), dim=-1)
    return grid_sample(images.float(), grid, padding_mode="border", align_corners=False).round().to(torch.uint8)


def grey(images: Tensor, values: Tensor) -> Tensor:
    return functional.rgb_to_grayscale(images, num_output_channels=images.shape[1])


# Colour jitter, as torchvision defines it, but with an amount for each image.


def brightness(images: Tensor, factor: Tensor) -> Tensor:
    return (images * _per_channel(factor)).clamp(0, 255).to(torch.uint8)


def contrast(images: Tensor, factor: Tensor) -> Tensor:
    return _blend(functional.rgb_to_grayscale(images).float().mean((1, 2, 3), keepdim=True), images, factor)


def saturation(images: Tensor, factor: Tensor) -> Tensor:
    return _blend(functional.rgb_to_grayscale(images).float(), images, factor)


def hue(images: Tensor, turn: Tensor) -> Tensor:
    """Turns the colour wheel by a share of a full circle."""
    if images.shape[1] == 1:
        return images
    red, green, blue = images.float().split(1, dim=1)
    top = red.maximum(green).maximum(blue)
    span = top - red.minimum(green).minimum(blue)
    of_green_or_blue = torch.where(top == green, 2 * span + blue - red, 4 * span + red - green)
    sixths = torch.where(top == red, green - blue, of_green_or_blue) / span.clamp(min=1) + 6 * _per_channel(turn)
    phase = torch.cat([sixths + 5, sixths + 3, sixths + 1], dim=1).remainder(6)
    return (top - span * phase.minimum(4 - phase).clamp(0, 1)).round().to(torch.uint8)


# Styles, which make new domains out of the training images.


def random_convolution(images: Tensor, kernels: Tensor) -> Tensor:
    """Keeps shapes, and replaces colours and fine textures (Xu et al., ICLR 2021). Values: a (C, C, 5, 5) kernel."""
    weight = kernels.reshape(-1, images.shape[1], KERNEL_SIDE, KERNEL_SIDE)
    side_by_side = _padded(images.float(), KERNEL_SIDE // 2).flatten(0, 1)[None]
    return _as_uint8(_stretched(conv2d(side_by_side, weight, groups=len(images)).reshape(images.shape)))


def edges(images: Tensor, values: Tensor) -> Tensor:
    """Dark outlines, by Sobel's filter, on a plain ground. Values: the ink's strength, and the ground's colour."""
    light = _padded(images.float().mean(1, keepdim=True), 1)
    across, down = light[..., 2:] - light[..., :-2], light[..., 2:, :] - light[..., :-2, :]
    across = across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]
    down = down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]
    ink = (_per_channel(values[:, :1]) * _stretched(across.hypot(down))).clamp(max=1)
    return _as_uint8(_per_channel(values[:, 1:]) * (1 - ink))


def solarize(images: Tensor, threshold: Tensor) -> Tensor:
    return torch.where(images >= _per_channel(threshold), 255 - images, images)


def posterize(images: Tensor, bits: Tensor) -> Tensor:
    return images & (256 - (8 - _per_channel(bits)).exp2()).round().to(torch.uint8)


def shuffle_channels(images: Tensor, order: Tensor) -> Tensor:
    return images.gather(1, _per_channel(order).long().expand_as(images))


def _per_channel(values: Tensor) -> Tensor:
    return values[..., None, None]


def _blend(other: Tensor, images: Tensor, factor: Tensor) -> Tensor:
    return other.addcmul(images - other, _per_channel(factor)).clamp(0, 255).to(torch.uint8)


def _padded(images: Tensor, width: int) -> Tensor:
    return pad(images, [width] * 4, mode="replicate")


def _stretched(maps: Tensor) -> Tensor:
    """Each from 0 to 1. A range below one grey level is rounding noise, and stays near 0."""
    low, high = maps.amin((1, 2, 3), keepdim=True), maps.amax((1, 2, 3), keepdim=True)
    return (maps - low) / (high - low).clamp(min=1)


def _as_uint8(images: Tensor) -> Tensor:
    return (255 * images).round().to(torch.uint8)

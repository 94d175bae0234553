"""Measures how far a site is from the source, and moves its moments part of the way back, layer by layer.

This is MetaNorm's idea of inferring a domain's moments from a few images, without anything to train. What a site's
images owe to their classes must stay, so they are compared with source images in the same mix of classes.
"""

from collections.abc import Iterator
from statistics import median

import torch
from torch import Tensor, nn

from mnorm.adaptation.layers import ImageMoments, Layer, visiting
from mnorm.adaptation.outputs import Outputs, private_copy, run
from mnorm.adaptation.source import LayerSource, Source

HALF_TRUSTED_SHIFT = 0.4  # at this shift, half of a correction's strength is used
MIX_DOUBTED_SHIFT = 2.0  # a large shift can pass for a class. At this one, the site's mix of classes is half believed
VARIANCE_FLOOR = 0.003  # of the source's variance, so that a dead channel is not amplified without limit


def shift_of(site: dict[str, ImageMoments], layers: list[Layer], source: Source) -> float:
    """The part of the site's means that neither its classes nor chance explain: the median over the norm layers.

    It is 0 for images like the source's. At 1, the site is as far from the source as one image is from its class.
    """
    distances = []
    for layer in layers:
        if layer.is_norm:
            means, normal = site[layer.name].means, source.layers[layer.name]
            distances.append(normal.distance(means.mean(0), normal.nearest_mix(means.mean(0))))
    by_chance = 1 / len(means) + (1 / source.images if source.images else 0)
    return max(median(distances) - by_chance, 0.0)


def corrections(
    model: nn.Module, layers: list[Layer], head: str | None, source: Source, site: Tensor, shift: float
) -> Iterator[tuple[nn.Module, Outputs]]:
    """Corrected copies of the model, each with its answers on the site's images. No one way suits every network."""
    # At most half way, since the next layer sees what is left of the shift, and corrects that too.
    trust = 0.5 * shift**2 / (shift**2 + HALF_TRUSTED_SHIFT**2)
    yield _corrected(model, layers, head, source, site, shift, trust)

    norms = layers[:1] + [layer for layer in layers[1:] if layer.is_norm]
    if norms != layers:
        yield _corrected(model, norms, head, source, site, shift, trust)

    # A change of light or contrast can be undone where it enters.
    yield _corrected(model, layers[:1], head, source, site, shift, trust=1.0)


@torch.no_grad()
def _corrected(
    model: nn.Module, layers: list[Layer], head: str | None, source: Source, site: Tensor, shift: float, trust: float
) -> tuple[nn.Module, Outputs]:
    corrected = private_copy(model)
    doubt = shift / (shift + MIX_DOUBTED_SHIFT)

    def correct(layer: Layer, values: Tensor) -> Tensor:
        scale, offset = scale_and_offset(layer.moments(values), source.layers[layer.name], trust, doubt)
        return layer.correct(corrected, values, scale, offset)

    with visiting(corrected, layers, correct):
        outputs = run(corrected, site, head, at_once=len(site))  # each layer needs the moments of all images
    return corrected, outputs


def scale_and_offset(site: ImageMoments, source: LayerSource, trust: float, doubt: float) -> tuple[Tensor, Tensor]:
    """One layer's correction, each (C,).

    Args:
        trust: How much of the way to go, from 0 to 1.
        doubt: How far to distrust the site's mix of classes, and to take even shares in its place.
    """
    site_mean = site.means.mean(0)
    site_variance = (site.squares.mean(0) - site_mean.square()).clamp(min=0)

    mix = source.nearest_mix(site_mean)
    mix = torch.lerp(mix, torch.full_like(mix, 1 / len(mix)), doubt)
    source_mean, source_variance = source.moments_of(mix)
    variance_ratio = (site_variance / source_variance + VARIANCE_FLOOR) / (1 + VARIANCE_FLOOR)

    # James and Stein's shrinkage: what chance alone would give is not corrected. Fog moves the variances alone.
    distance = max(source.distance(site_mean, mix), variance_ratio.log().square().mean().item())
    over_chance = len(site.means) * distance
    trust *= max(1 - 1 / (over_chance + 1e-9), 0)

    scale = variance_ratio ** (-trust / 2)
    assumed_mean = torch.lerp(source_mean, site_mean, trust)
    return scale, source_mean - scale * assumed_mean

"""From a model and a site's images to the model to use there."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from mnorm.adaptation.correction import corrections, shift_of
from mnorm.adaptation.layers import Layer, find_layers
from mnorm.adaptation.outputs import AnswerSummary, Outputs, find_head, private_copy, run
from mnorm.adaptation.source import Source, measure_source, observe, source_of_batch_norms
from mnorm.adaptation.verdict import Verdict, are_blank, judge, objection_to_images
from mnorm.errors import ConfigError

MOST_SITE_IMAGES = 128  # they go through the network together, and more change the moments little
MOST_SOURCE_IMAGES = 160
LEAST_SOURCE_IMAGES = 8


@dataclass(frozen=True)
class Adaptation:
    """A model before and after its correction, and which of the two to use.

    Attributes:
        original, corrected: Copies in evaluation mode. They are the same one if no correction was tried.
        before, after: Their answers on the site's images.
        head: The name of their last linear layer, if they end with one.
        shift: How far the site is from the source. NaN if that could not be measured.
        is_blank: (N,), the site's images that were left out of the correction.
        on_source: The original's answers on the source's images, if those were given.
    """

    original: nn.Module
    corrected: nn.Module
    before: Outputs
    after: Outputs
    head: str | None
    verdict: Verdict
    shift: float
    is_blank: Tensor
    on_source: Outputs | None = None

    @property
    def model(self) -> nn.Module:
        return self.corrected if self.verdict.is_adapted else self.original

    @property
    def outputs(self) -> Outputs:
        return self.after if self.verdict.is_adapted else self.before


@contextmanager
def measuring() -> Iterator[None]:
    """Plain eager calls, so that hooks run and moments stay in float32. The caller's random numbers are kept."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))  # or the copies' weights could never be trained
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and importing it would take seconds
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@measuring()
def summarize_source(model: nn.Module, images: Tensor) -> Source:
    """What `adapt_model` needs of these source images. `model` must be in evaluation mode."""
    layers, head = _layers_and_head(model, images)
    return measure_source(model, layers, head, images)[0]


@measuring()
def adapt_model(
    model: nn.Module,
    site: Tensor,
    source: Tensor | Source | None,
    own_correction: Callable[[Tensor], nn.Module] | None = None,
) -> Adaptation:
    """Images are batches as the model takes them. The model is not changed.

    Args:
        source: Its images, their summary, or None for what the model's batch norms remember.
        own_correction: For a model that was trained to adapt itself: from site images to the adapted model.
    """
    original = private_copy(model)
    layers, head = _layers_and_head(original, site)
    on_source = None
    if isinstance(source, Tensor):
        if len(source) < LEAST_SOURCE_IMAGES:
            raise ConfigError(f"The source has only {len(source)} image(s). Give {LEAST_SOURCE_IMAGES} or more.")
        source, on_source = measure_source(original, layers, head, source)

    is_blank = are_blank(site, source.contrast if source else 0)
    before, moments = observe(original, layers, head, site)
    unchanged = Adaptation(original, original, before, before, head, Verdict.BLANK, torch.nan, is_blank, on_source)
    if is_blank.float().mean() >= 0.5:
        return unchanged
    if len(site) == 1:
        return replace(unchanged, verdict=Verdict.ONE_IMAGE)
    usable = ~is_blank
    moments = {name: of_layer.only(usable) for name, of_layer in moments.items()}

    source = source or source_of_batch_norms(original, moments, classes=before.logits.shape[1])
    layers = [layer for layer in layers if layer.name in source.layers]
    if not layers:
        raise ConfigError(
            f"{type(model).__name__} has no batch norm statistics of its training images to compare the site with. "
            f"Give about {MOST_SOURCE_IMAGES} training images as --source, or source= in Python. They need no labels."
        )
    shift = shift_of(moments, layers, source)
    if objection := objection_to_images({layer.name: moments[layer.name] for layer in layers}, source, shift):
        return replace(unchanged, verdict=objection, shift=shift)

    if own_correction is None:
        candidates = corrections(original, layers, head, source, site[usable], shift)
        corrected, after = max(candidates, key=lambda candidate: _information(candidate[1]))
    else:
        corrected = own_correction(site[usable])
        after = run(corrected, site[usable], head)
    verdict = judge(before.only(usable), after, source, shift)
    if is_blank.any():
        after = run(corrected, site, head)
    return replace(unchanged, corrected=corrected, after=after, verdict=verdict, shift=shift)


def _layers_and_head(model: nn.Module, images: Tensor) -> tuple[list[Layer], str | None]:
    head = find_head(model, images[[0, -1]])
    layers = [layer for layer in find_layers(model, torch.zeros_like(images[0])) if layer.name != head]
    if not any(layer.is_norm for layer in layers):
        raise ConfigError(
            f"{type(model).__name__} has no norm layer that can be corrected. That takes a batch norm, LayerNorm or "
            "GroupNorm that has a weight and a bias, and runs once for an image. If its norms were fused into its "
            "convolutions, give the model as it was before."
        )
    return layers, head


def _information(outputs: Outputs) -> float:
    return AnswerSummary.of(outputs.logits).information if outputs.logits.isfinite().all() else -torch.inf

"""Takes an algorithm with fixed classes to a new site, by the summary of its source that its checkpoints hold."""

from typing import Any

import torch
from torch import Tensor

from mnorm.adaptation.adapting import Adaptation, adapt_model, measuring, summarize_source
from mnorm.adaptation.outputs import find_head, private_copy, run
from mnorm.adaptation.source import Source
from mnorm.adaptation.verdict import Verdict, are_blank
from mnorm.errors import ConfigError
from mnorm.norms import Moments, Output

SUPPORT_IMAGES = 32  # of the source, for a norm that cannot work without a support set


@measuring()
def stored_source(model: Any, weights: dict[str, Tensor], images: Tensor) -> dict[str, Any] | None:
    """What a checkpoint with these `weights` stores of its source's `images`, which are floats from 0 to 1.

    None for a model that cannot be adapted, such as one whose norm has a branch for each domain.
    """
    model = private_copy(model)
    model.load_state_dict(weights)
    stored: dict[str, Any] = {}
    if model.norm.kind.needs_support:
        model = model.at_site(images[:SUPPORT_IMAGES])
        moments = {layer: list(of_layer) for layer, of_layer in model.site.moments.items()}
        stored["support"] = {"moments": moments, "size": model.site.size}
    try:
        return stored | {"summary": summarize_source(model, images).as_dict()}
    except ConfigError:
        return None


@measuring()
def adapt_algorithm(model: Any, site: Tensor, source_images: Tensor | None = None) -> Adaptation:
    """As `adapt_model`, where `source_images` take the place of the stored summary. Images are floats from 0 to 1."""
    model = private_copy(model)
    own_correction = model.at_site if model.adapts_itself else None
    stored = model.source if source_images is None else stored_source(model, model.state_dict(), source_images)
    if stored is not None:
        if support := stored.get("support"):  # to leave such a model as it is means to give it the source's moments
            moments = {
                layer: Moments(*(values.to(model.device) for values in pair))
                for layer, pair in support["moments"].items()
            }
            model.site = Output(None, torch.zeros(()), {}, moments, support["size"])
        return adapt_model(model, site, Source.from_dict(stored["summary"]), own_correction)
    if own_correction is not None:
        return _unchecked(model, site)
    if source_images is not None:
        return adapt_model(model, site, source_images)  # which says why it cannot be done
    raise ConfigError(
        "This checkpoint holds no summary of its training images, so a site cannot be compared with them. "
        "Give some of those images as --source. They need no labels."
    )


def _unchecked(model: Any, site: Tensor) -> Adaptation:
    """Without the source, only blank images can be told from good ones."""
    is_blank = are_blank(site, source_contrast=0)
    if is_blank.all():
        raise ConfigError("All of the site's images are blank. Give images that show something.")
    corrected = model.at_site(site[~is_blank])
    original = corrected if model.norm.kind.needs_support else model
    head = find_head(corrected, site[[0, -1]])
    before, after = run(original, site, head), run(corrected, site, head)
    return Adaptation(original, corrected, before, after, head, Verdict.ADAPTED_UNCHECKED, torch.nan, is_blank)

"""Folds a norm whose moments are constants into the convolution before it, so that it costs nothing at prediction."""

import copy
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from mnorm.algorithms import Algorithm
from mnorm.norms import Norm, norm_layers
from mnorm.norms.context import Context
from mnorm.norms.moments import Moments
from mnorm.norms.operations import Pooling

TOLERANCE = 1e-4  # relative to the logits' size
Run = Callable[[Algorithm], Tensor]  # the logits of two or more fixed images


@torch.no_grad()
def folded(model: Algorithm, run: Run) -> Algorithm:
    """A copy of `model` for prediction, or `model` itself if the copy would give other logits.

    That happens where a convolution's output also bypasses its norm, as in a pre-activation ResNet.
    """
    if model.network.transductive:
        return model
    expected, result = run(model), copy.deepcopy(model)
    for convolution, layer, (mean, var) in _foldable(result, run):
        convolution.weight, convolution.bias = fuse_conv_bn_weights(
            convolution.weight, convolution.bias, mean.flatten(), var.flatten(), 0.0, layer.weight, layer.bias
        )
        layer.transform = _only_pool  # type: ignore[method-assign]
    return result.requires_grad_(False) if (run(result) - expected).norm() <= TOLERANCE * expected.norm() else model


def _foldable(model: Algorithm, run: Run) -> list[tuple[nn.Conv2d, Norm, Moments]]:
    """Each norm that runs once, straight after a convolution, with the same moments for all images and positions."""
    layers, outputs, found = norm_layers(model.network), list[tuple[nn.Conv2d, Tensor]](), []

    def observe(context: Context, activations: Tensor, moments: Moments) -> None:
        is_constant = moments.mean.shape == moments.var.shape == (1, activations.shape[1], 1, 1)
        if is_constant and outputs and outputs[-1][1].is_set_to(activations):
            found.append((outputs[-1][0], layers[context.layer], moments))

    with ExitStack() as hooks:
        for module in model.network.modules():
            if isinstance(module, nn.Conv2d) and isinstance(module.weight, nn.Parameter):  # not pruned or the like
                hooks.enter_context(module.register_forward_hook(lambda own, _, maps: outputs.append((own, maps))))
        model.network.conversion.slot.observer = observe
        run(model)
        model.network.conversion.slot.observer = None
    calls = Counter(convolution for convolution, _ in outputs)
    return [fold for fold in found if calls[fold[0]] == 1]


def _only_pool(activations: Tensor, context: Context, max_pool: Pooling | None) -> Tensor:
    return activations if max_pool is None else max_pool(activations)

"""AdaBN and Tent, used as `mnorm.adapt` is: adapted once to a few images, and then fixed."""

import copy

import torch
from torch import Tensor, nn

TENT_STEPS = 5


def adabn(model: nn.Module, site: Tensor, share: float) -> nn.Module:
    """Each batch norm's statistics go `share` of the way to the site's (Li et al. 2017; Schneider et al. 2020)."""
    model = copy.deepcopy(model)

    def update(layer: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
        assert layer.running_mean is not None
        assert layer.running_var is not None
        variance, mean = torch.var_mean(inputs[0], (0, 2, 3), correction=0)
        layer.running_mean.lerp_(mean, share)
        layer.running_var.lerp_(variance, share)

    hooks = [layer.register_forward_pre_hook(update) for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    with torch.no_grad():
        model(site)
    for hook in hooks:
        hook.remove()
    return model


def tent(model: nn.Module, site: Tensor, lr: float, share: float) -> nn.Module:
    """After `adabn`, Adam lowers the entropy of the answers through the norms' γ and β (Wang et al. 2021)."""
    model = adabn(model, site, share).requires_grad_(False)
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d | nn.LayerNorm)]
    optimizer = torch.optim.Adam([weight.requires_grad_() for layer in norms for weight in layer.parameters()], lr)
    for _ in range(TENT_STEPS):
        optimizer.zero_grad()
        logits = model(site)
        entropy = -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()
        entropy.backward()
        optimizer.step()
    return model

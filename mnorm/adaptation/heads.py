"""Fits a linear head to labelled features, from scratch or starting at a trained one."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy


@torch.enable_grad()
def logistic_regression(
    features: Tensor, labels: Tensor, classes: int, logits: Tensor | float = 0
) -> tuple[Tensor, Tensor]:
    """(N, D) and (N,) -> the W, (classes, D), and b, (classes,), that minimize Σ cross-entropy + (‖W‖² + ‖b‖²) / 2.

    The penalty on b keeps it finite for a class that has no image. W·x + b is added to the `logits` of an earlier head.
    """
    weight = features.new_zeros(classes, features.shape[1], requires_grad=True)
    bias = features.new_zeros(classes, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        penalty = (weight.square().sum() + bias.square().sum()) / 2
        value = cross_entropy(features @ weight.T + bias + logits, labels) + penalty / len(labels)
        value.backward()
        return value

    optimizer.step(loss)
    return weight.detach(), bias.detach()


def head_change(features: Tensor, logits: Tensor, labels: Tensor, temperature: float = 1) -> tuple[Tensor, Tensor]:
    """What to add to a head's weight, (classes, D), and bias, (classes,). Classes without examples get zeros."""
    classes, places = labels.unique(return_inverse=True)
    weight, bias = torch.zeros(logits.shape[1], features.shape[1]), torch.zeros(logits.shape[1])
    calibrated = logits[:, classes].double() / temperature
    fitted_weight, fitted_bias = logistic_regression(features.double(), places, len(classes), calibrated)
    weight[classes], bias[classes] = temperature * fitted_weight.float(), temperature * fitted_bias.float()
    return weight, bias


@torch.no_grad()
def move_head(head: nn.Linear, features: Tensor, logits: Tensor, labels: Tensor, temperature: float = 1) -> None:
    """Moves a head toward labelled examples, in place. It had given `logits`, (N, classes), for `features`, (N, D)."""
    changes = head_change(features, logits, labels, temperature)
    for tensor, change in zip((head.weight, head.bias), changes, strict=True):
        is_one_logit = head.out_features == 1  # which is the second class's less the first's
        tensor += (change.diff(dim=0) if is_one_logit else change).to(tensor)

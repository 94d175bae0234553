"""Whether a user's classes differ in just what an augmentation would change."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

TELLING_SHARE = 0.75  # of the way from chance to a perfect score


def colour_tells_classes(images: Tensor, labels: Tensor) -> bool:
    """(N, C, S, S) uint8 and (N,) -> whether an image's mean colour nearly gives its class.

    It does where the classes are colours, or the sizes of a thing on a plain ground. A zoom would confuse those.
    """
    colours, (classes, class_of) = images.mean((2, 3), dtype=torch.float64), labels.unique(return_inverse=True)
    members = one_hot(class_of).double()
    means = members.T @ colours / members.sum(0)[:, None]
    deviations = colours - means[class_of]
    spread = deviations.T @ deviations / len(colours) + torch.eye(colours.shape[1])  # at least one level
    offsets = colours[:, None] - means
    distances = (offsets @ spread.inverse() * offsets).sum(2)  # Mahalanobis', as in linear discriminant analysis
    is_right = (distances.argmin(1) == class_of).double()
    balanced_accuracy, chance = (members.T @ is_right / members.sum(0)).mean().item(), 1 / len(classes)
    return balanced_accuracy > chance + TELLING_SHARE * (1 - chance)

"""The small networks' dropout, against torch's and against the binomial distribution."""

import math

import pytest
import torch
from torch.testing import assert_close

from mnorm.backbones.dropout import Dropout


def assert_share(events, expected):
    """Within four standard errors."""
    assert abs(events.double().mean() - expected) < 4 * math.sqrt(expected * (1 - expected) / events.numel())


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_values_are_dropped_independently_and_the_rest_scaled_as_by_torch(p):
    torch.manual_seed(0)
    maps = (1 + torch.rand(51, 31, 15, 13)).requires_grad_()  # not a multiple of four values
    output = Dropout(p)(maps)
    dropped = output == 0
    assert_close(output[~dropped], maps[~dropped] / (1 - p), rtol=1e-5, atol=0)
    assert_close(torch.autograd.grad(output.sum(), maps)[0], output / maps)
    assert_share(dropped, p)
    for neighbours in dropped[:, :28].unfold(1, 2, 2), dropped.unfold(0, 2, 2), dropped.unfold(3, 2, 2):
        assert_share(neighbours.all(-1), p**2)
    assert_share(dropped & (Dropout(p)(maps) == 0), p**2)


def test_torchs_seed_decides_the_mask_whatever_the_layout_and_precision():
    masks, maps = [], torch.ones(2, 3, 4, 5)
    for own in (maps, maps.contiguous(memory_format=torch.channels_last), maps.bfloat16(), maps.double()):
        torch.manual_seed(0)
        masks.append((output := Dropout(0.5)(own)).float())
        assert output.dtype == own.dtype
    assert_close(masks[1:], masks[:-1], rtol=0, atol=0)


@pytest.mark.parametrize(("p", "training"), [(0.5, False), (1, True)])
def test_otherwise_it_is_torchs(p, training):
    ours, maps, outputs = Dropout(p), torch.rand(2, 3, 4, 5), []
    for layer in (ours, torch.nn.Dropout(p)):
        torch.manual_seed(0)
        outputs.append(layer.train(training)(maps))
    assert torch.equal(*outputs)

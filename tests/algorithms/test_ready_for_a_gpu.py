"""What can be known of a GPU without one: a step stays on the device, never waits for it, and is one graph."""

import contextlib

import pytest
import torch
from torch.testing import assert_close

from tests.algorithms.tasks import (
    ALGORITHMS,
    METANORM_FORMS,
    batch_for,
    for_training,
    is_episodic,
    loss_of,
    model_for,
    pairings,
)
from tests.devices import ON_META, staying_on_the_device

CASES = {f"{algorithm}-{norm}": (algorithm, norm, {}) for algorithm, norm in pairings() if norm != "metanorm"} | {
    f"{algorithm}-metanorm-{form}": (algorithm, norm, {"norm_options": options})
    for algorithm in ALGORITHMS
    for form, (norm, options) in METANORM_FORMS.items()
}


def is_quick(algorithm, norm, options):
    is_gated = norm == "metanorm_gated" and bool(options)
    return (is_gated and algorithm != "cnaps") or (algorithm, norm) in [
        ("protonet", "tbn"),
        ("site_adaptation", "metanorm_site"),
    ]


def two_episodes_or_a_batch(algorithm, model):
    batch = batch_for(model)
    return [batch[0]._replace(support_domains=torch.arange(6) % 3)] * 2 if is_episodic(algorithm) else batch


@pytest.mark.parametrize(
    ("algorithm", "norm", "options"),
    [pytest.param(*case, id=name, marks=[pytest.mark.slow] * (not is_quick(*case))) for name, case in CASES.items()],
)
def test_a_step_stays_on_the_device_and_reads_nothing_back(algorithm, norm, options, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # it does not know that device
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    model = model_for(algorithm, norm, **options).train().to(ON_META)
    batch = model.transfer_batch_to_device(two_episodes_or_a_batch(algorithm, model), ON_META, 0)
    with staying_on_the_device():
        model.training_step(for_training(batch), 0).backward()
        with torch.no_grad():
            assert model.eval().scores(batch).correct.is_meta
    assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda values: bool(values.sum() > 0), "reads"),
        (lambda values: values[values > 0], "reads"),
        (lambda values: values.cpu(), "reads"),
        (lambda values: values[torch.arange(2)], "mixes"),
        (lambda values: torch.ones(()).to(values.device), "mixes"),
        (lambda values: torch.tensor([1.0], device=values.device), "copies"),
        (lambda values: values.new_tensor([1.0]), "copies"),
    ],
)
def test_that_check_notices(fault, message):
    with pytest.raises(AssertionError, match=message), staying_on_the_device():
        fault(torch.ones(3, device=ON_META))


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "norm", "options"), CASES.values(), ids=CASES)
def test_the_backbone_of_every_pairing_compiles_to_one_graph(algorithm, norm, options):
    torch.compiler.reset()
    options = options | ({"test_inner_steps": 1} if algorithm == "maml" else {})
    losses = []
    for compiled in (False, True):
        torch.manual_seed(0)
        model = model_for(algorithm, norm, filters=4, **options).train()
        if compiled:
            model.network.compile(fullgraph=True, backend="eager")
        losses.append(loss_of(model, two_episodes_or_a_batch(algorithm, model)))
    assert_close(*losses)

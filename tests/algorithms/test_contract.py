"""What every registered algorithm must do, with every norm that it accepts."""

import copy

import pytest
import pytorch_lightning as pl
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

from mnorm import ConfigError
from mnorm.norms import NORMS
from mnorm.testing.gradients import keeping_buffers, keeping_stopped_moments
from tests.algorithms.tasks import (
    ALGORITHMS,
    EPISODIC,
    EVERY_ALGORITHM,
    batch_for,
    episode,
    image_size,
    images,
    is_episodic,
    is_refused,
    loss_of,
    model_for,
    pairings,
    smoothed,
    spec_for,
)
from tests.gradients import assert_gradients_match

QUICK_NORMS = ("metanorm", "metanorm_gated", "tasknorm_i", "tbn", "dsbn", "mixstyle")
QUICK_FOR_SITES = ("metanorm_site", "adabn", "metabn", "dsbn")


def is_heavy(algorithm, norm):
    return algorithm == "cnaps" or norm not in (QUICK_FOR_SITES if algorithm == "site_adaptation" else QUICK_NORMS)


every_pairing = pytest.mark.parametrize(
    ("algorithm", "norm"),
    [pytest.param(*pair, marks=[pytest.mark.slow] * is_heavy(*pair)) for pair in pairings()],
)


@every_pairing
def test_gradients_match_finite_differences_and_reach_every_parameter(algorithm, norm):
    options = {"first_order": False, "inner_steps": 2} if algorithm == "maml" else {}
    model = smoothed(model_for(algorithm, norm, **options)).train()
    batch = batch_for(model)
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    loss = keeping_buffers(model, keeping_stopped_moments(model, lambda: loss_of(model, batch)))
    assert_gradients_match(loss, trainable, may_be_zero=("bias_mean", "bias_generator"))


@every_pairing
def test_evaluation_is_inductive_repeatable_and_changes_nothing(algorithm, norm):
    model = model_for(algorithm, norm).eval()
    batch, other, state = batch_for(model), batch_for(model), copy.deepcopy(model.state_dict())
    queries = batch[0].query_images if is_episodic(algorithm) else batch.images

    def first_logits(queries):
        if not is_episodic(algorithm):
            return model.logits(batch._replace(images=queries))[0]
        return model(batch[0]._replace(query_images=queries)).logits[0]

    with torch.inference_mode():
        together = first_logits(queries)
        model.scores(other)
        assert torch.equal(first_logits(queries), together)
        alone = first_logits(queries[:1])
        assert torch.allclose(alone, together, rtol=1e-8, atol=1e-8) != NORMS[norm].transductive
        assert (model.query_dependence(batch) > 1e-8) == NORMS[norm].transductive  # among noise
    assert together.grad_fn is None
    assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(("algorithm", "norm"), [(a, n) for a in ALGORITHMS for n in NORMS if is_refused(a, n)])
def test_a_pairing_that_cannot_work_is_refused_with_the_reason(algorithm, norm):
    with pytest.raises(
        ConfigError, match=f"The norm {norm} (has a branch|would take away|takes its moments from a support set)"
    ):
        ALGORITHMS[algorithm](spec_for(algorithm), norm=norm)


@pytest.mark.parametrize("algorithm", EVERY_ALGORITHM)
def test_the_norm_changes_no_other_initial_weight(algorithm):
    states = []
    for norm in ("cbn", "metanorm", "metanorm_direct", "metanorm_gated"):
        torch.manual_seed(1)
        states.append(ALGORITHMS[algorithm](spec_for(algorithm), norm=norm, pretrained=None).state_dict())
    for state in states[1:]:
        assert_close({key: state[key] for key in states[0]}, states[0], rtol=0, atol=0)


@pytest.mark.parametrize("algorithm", EVERY_ALGORITHM)
def test_test_validate_and_predict_work_under_a_default_trainer(algorithm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = model_for(algorithm, "metanorm").eval()
    batch = batch_for(model)
    loader, trainer = DataLoader([batch], batch_size=None), pl.Trainer(accelerator="cpu")
    with torch.no_grad():
        logits = model(batch[0]).logits if is_episodic(algorithm) else model.logits(batch)
    labels = batch[0].query_labels if is_episodic(algorithm) else batch.labels
    accuracy = pytest.approx(float((logits.argmax(1) == labels).double().mean()))

    assert trainer.test(model, loader)[0]["test/accuracy"] == accuracy
    assert trainer.validate(model, loader)[0]["val/accuracy"] == accuracy
    (predicted,) = trainer.predict(model, loader)
    assert_close(predicted[0] if is_episodic(algorithm) else predicted, logits.softmax(1))


@pytest.mark.parametrize("algorithm", EPISODIC)
def test_a_batch_of_episodes_is_the_mean_of_each_alone_in_any_order(algorithm):
    model, size = model_for(algorithm, "metanorm").train(), image_size(algorithm)
    first, second = episode(size), episode(size, shots=(2, 2, 1))._replace(seed=8)
    expected = (loss_of(model, [first]) + loss_of(model, [second])) / 2
    assert_close(loss_of(model, [first, second]), expected)
    assert_close(loss_of(model, [second, first]), expected)


@pytest.mark.parametrize("algorithm", EPISODIC)
def test_any_number_of_ways_but_for_maml(algorithm):
    model, task = model_for(algorithm, "metabn").eval(), episode(image_size(algorithm), shots=(1, 2, 1, 4, 1))
    if algorithm == "maml":
        with pytest.raises(ConfigError, match="has 3 ways and cannot take 5"):
            model(task)
    else:
        assert model(task).logits.shape == (10, 5)


@pytest.mark.parametrize("algorithm", EPISODIC)
def test_a_failed_episode_leaves_nothing_behind(algorithm):
    model, task = model_for(algorithm, "tasknorm_i").eval(), episode(image_size(algorithm))
    expected, parameters, random_state = model(task).logits, list(model.parameters()), torch.get_rng_state()
    hook = list(model.network.layers().values())[2].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(task)
    hook.remove()
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    assert torch.equal(model(task).logits, expected)


@pytest.mark.parametrize("algorithm", EPISODIC)
@pytest.mark.parametrize("mode", ["example", "class"])
def test_query_modes_feed_the_groups_apart(algorithm, mode):
    model, task = model_for(algorithm, "tbn", query_mode=mode).eval(), episode(image_size(algorithm))
    with torch.no_grad():
        logits, dependence = model(task).logits, model.query_dependence([task])
        model.query_mode, group = "all", [1] if mode == "example" else [1, 4]
        assert_close(logits[group], model(task._replace(query_images=task.query_images[group])).logits)
    assert (dependence > 0) == (mode == "class")


@pytest.mark.parametrize("algorithm", EVERY_ALGORITHM)
def test_a_step_in_bfloat16_is_finite(algorithm):
    model = model_for(algorithm, "metanorm").float().train()
    with torch.autocast("cpu"):
        loss = loss_of(model, batch_for(model))
    loss.backward()
    assert loss.dtype == torch.float32
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


def test_uint8_and_float_images_are_the_same_to_a_model():
    model, pixels = model_for("domain_generalization", "cbn").eval(), (255 * images(2, 16)).to(torch.uint8)
    assert_close(model(pixels), model(pixels.double() / 255))

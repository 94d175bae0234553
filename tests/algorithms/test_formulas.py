"""Each algorithm against a plain version of its paper."""

import copy

import pytest
import timm
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from mnorm import ConfigError
from mnorm.algorithms import MAML
from mnorm.algorithms.base import seeded
from mnorm.algorithms.optimization import parameter_groups, rate_factor
from mnorm.backbones.convnet import DESIGNS, ConvNet
from tests.algorithms.tasks import episode, loss_of, model_for, spec_for


def class_means(features, labels):
    return torch.stack([features[labels == label].mean(0) for label in range(int(labels.max()) + 1)])


def features(model, images):
    return model.network(model.standardize(images))


def test_protonet_logits_are_negative_squared_distances_to_class_means():
    model, task = model_for("protonet", "frozen").eval(), episode()
    means = class_means(features(model, task.support_images), task.support_labels)
    assert_close(model(task).logits, -(torch.cdist(features(model, task.query_images), means) ** 2))


def test_protonet_logits_with_a_cosine_scale():
    model, task = model_for("protonet", "frozen", cosine_scale=7).eval(), episode()
    means = class_means(features(model, task.support_images), task.support_labels)
    cosines = torch.cosine_similarity(features(model, task.query_images)[:, None], means, dim=2)
    assert_close(model(task).logits, 7 * cosines)
    with pytest.raises(ConfigError, match="cosine_scale"):
        model_for("protonet", "frozen", cosine_scale=0)


def plain_maml(model, task, steps):
    """torch's own layers and optimizer, on a copy: the query logits after `steps` steps, and that copy."""
    network = ConvNet(DESIGNS["conv4"], 3, 16, 16).double()
    network.load_state_dict(model.network.state_dict())
    learner = nn.Sequential(network, copy.deepcopy(model.head)).train()
    adapted = [p for m in learner.modules() if isinstance(m, nn.Conv2d | nn.Linear) for p in m.parameters()]
    optimizer = torch.optim.SGD(adapted, lr=model.inner_lr)
    for _ in range(steps):
        cross_entropy(learner(task.support_images), task.support_labels).backward()
        optimizer.step()
        learner.zero_grad()
    return learner(task.query_images), learner


@pytest.mark.parametrize(("training", "steps"), [(True, 2), (False, 3)])
def test_maml_is_sgd_on_the_convolutions_and_head(training, steps):
    model, task = model_for("maml", "tbn", inner_steps=2, test_inner_steps=3).train(training), episode()
    assert_close(model(task).logits, plain_maml(model, task, steps)[0])


def test_first_order_maml_takes_the_gradient_at_the_adapted_weights():
    model, task = model_for("maml", "tbn", inner_steps=2).train(), episode()
    logits, learner = plain_maml(model, task, 2)
    expected = torch.autograd.grad(cross_entropy(logits, task.query_labels), list(learner.parameters()))
    assert_close(torch.autograd.grad(loss_of(model, [task]), list(model.parameters())), expected)
    model.first_order = False
    second_order = torch.autograd.grad(loss_of(model, [task]), list(model.parameters()))
    assert not torch.allclose(second_order[0], expected[0], rtol=1e-2)


def test_maml_hands_queries_the_moments_of_the_adapted_network():
    model, task = model_for("maml", "metabn", test_inner_steps=2).eval(), episode()
    task = task._replace(query_images=task.support_images)  # then metabn and batch norm agree
    assert_close(model(task).logits, plain_maml(model, task, 2)[0])


def test_maml_refuses_other_ways_in_training_and_slows_the_hypernetworks():
    with pytest.raises(ConfigError, match="fixed number of ways"):
        MAML(spec_for("maml") | {"ways": [5, 60]})
    assert MAML(spec_for("maml"), lr=0.01).optimization.hypernet_lr == pytest.approx(0.001)


@pytest.mark.parametrize("training", [True, False])
def test_versa_agrees_with_sampling_whole_classifiers(training):
    draws = 40_000
    model, task = model_for("versa", "frozen", samples=draws).train(training), episode()
    with torch.no_grad():
        for part in (model.weight_log_var, model.bias_log_var):
            part[-1].bias -= 1
        model.weight_mean[-1].weight *= 100  # so that the classes differ
        means = class_means(features(model, task.support_images), task.support_labels)
        weights = torch.normal(*(v.expand(draws, -1, -1) for v in posterior(model, means, "weight")))
        biases = torch.normal(*(v.expand(draws, -1, -1) for v in posterior(model, means, "bias")))
        logits = (weights @ features(model, task.query_images).T + biases).mT  # (draws, queries, ways)
        expected = (logits.softmax(-1) if training else logits.exp()).mean(0).log()
        assert_close(model(task).logits, expected, rtol=0, atol=0.05)


def posterior(model, means, part):
    return getattr(model, f"{part}_mean")(means), (getattr(model, f"{part}_log_var")(means) / 2).exp()


def test_cnaps_is_a_stock_resnet_with_film_after_the_norms_of_its_blocks():
    model, task = model_for("cnaps", "frozen").eval(), episode(32)
    resnet = timm.create_model("resnet18", num_classes=0).double().eval()
    resnet.load_state_dict(model.network.state_dict())
    for generator in model.film_generators:
        nn.init.normal_(generator.gain, std=0.1)
    with seeded(0, model.device):
        film = model.adapt(task.support_images, task.support_labels, task.ways).film
    for stage, vectors in enumerate(film, 1):
        names = [f"layer{stage}.{block}.bn{number}" for block in (0, 1) for number in (1, 2)]
        for name, pair in zip(names, vectors.view(4, 2, -1, 1, 1), strict=True):
            resnet.get_submodule(name).register_forward_hook(lambda _, __, out, p=pair: out * (1 + p[0]) + p[1])

    means = class_means(resnet(model.standardize(task.support_images)), task.support_labels)
    weight, bias = means + model.weight_generator(means), model.bias_generator(means).T
    assert_close(model(task).logits, resnet(model.standardize(task.query_images)) @ weight.T + bias)


def test_cnaps_trains_only_the_norms_own_part_of_the_backbone_and_penalizes_its_gains():
    model, task = model_for("cnaps", "tasknorm_i").train(), episode(32)
    trained = {name.rpartition(".")[2] for name, p in model.network.named_parameters() if p.requires_grad}
    assert trained == {"scale", "offset"}
    assert model.set_encoder.conversion.norm.name == "tasknorm_i"
    losses, queries = model.losses([task]), len(task.query_labels)
    gains = sum(generator.gain.square().sum() for generator in model.film_generators)
    published = losses.cross_entropy * queries / 16 + 0.001 * gains
    assert_close((losses.cross_entropy + losses.penalty) * queries / 16, published)


@pytest.mark.parametrize("steps", [20, 250])
def test_one_cycle_is_torchs(steps):
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, steps, pct_start=0.1)
    for step in range(steps):
        assert rate_factor(step, "one_cycle", steps, 1) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


def test_halving_and_the_shortest_cycles():
    assert [rate_factor(step, "halving", 10_000, 2000) for step in (0, 1999, 2000, 4000)] == [1, 1, 0.5, 0.25]
    assert all(0 < rate_factor(step, "one_cycle", steps, 1) <= 1 for steps in range(1, 12) for step in range(steps + 1))
    assert rate_factor(0, "one_cycle", 1, 1) > 0.01  # a run of one step should move


def test_each_part_gets_its_rate_and_only_matrices_decay():
    model = model_for("domain_generalization", "metanorm", lr=1.0, head_lr=2.0, hypernet_lr=3.0)
    groups = parameter_groups(model, model.network, model.optimization.learning_rates, weight_decay=0.1)
    settings = {p: (group["lr"], group["weight_decay"]) for group in groups for p in group["params"]}
    block = model.network.block1
    assert len(settings) == len(list(model.parameters()))
    assert [settings[p] for p in (block.conv.weight, block.norm.weight)] == [(1, 0.1), (1, 0)]
    assert [settings[p] for p in (model.head.bias, block.norm.form.f_mu.first.weight)] == [(2, 0), (3, 0.1)]

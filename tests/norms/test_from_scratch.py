"""MetaNorm on a network whose running statistics have seen no data."""

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import WeightAveraging
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import mnorm
from mnorm.algorithms import MAML, ProtoNet
from tests.algorithms.tasks import episode, spec_for

FORMS = ["metanorm", "metanorm_gated", "metanorm_direct"]


def new_layer(**options):
    return mnorm.convert(nn.BatchNorm2d(4), "metanorm", hidden=2, **options)


def images():
    return 10 + torch.randn(32, 4, 4, 4)


def trained_on_tasks(steps, **options):
    network = new_layer(**options)
    optimizer = torch.optim.SGD(network.parameters(), 1e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        network.query(images(), network.support(images())).features.tanh().square().mean().backward()
        optimizer.step()
    return network.eval()


def test_a_network_trained_on_tasks_alone_refuses_single_images_and_its_advice_works():
    trained, reloaded = trained_on_tasks(1), new_layer().eval()
    batch = images()
    assert_close(reloaded(batch), nn.BatchNorm2d(4).eval()(batch))  # untrained, it is still the original
    reloaded.load_state_dict(trained.state_dict())
    for network in (trained, reloaded):
        with pytest.raises(mnorm.ConfigError, match=r"no running statistics.*net\.support.*scope='example'"):
            network(batch)
        assert network.query(batch, network.support(images())).features.mean().abs() < 0.3
    assert trained_on_tasks(30, scope="example")(batch).mean().abs() < 0.3


def test_training_on_single_images_too_gives_the_running_statistics():
    trained, reloaded = trained_on_tasks(1).train(), new_layer()
    for _ in range(50):
        trained.domains(images(), torch.zeros(32))
    reloaded.load_state_dict(trained.state_dict())
    assert all(network.eval()(images()).mean().abs() < 0.3 for network in (trained, reloaded))


@pytest.mark.parametrize("avg_fn", [None, get_ema_avg_fn(0.9)])
def test_averaged_weights_remember_that_they_began_from_scratch(avg_fn):
    network, resumed = new_layer(), new_layer()
    averaged = AveragedModel(network, avg_fn=avg_fn, use_buffers=True)
    for _ in range(4):
        averaged.update_parameters(network)
    resumed.load_state_dict(averaged.module.state_dict())
    resumed.domains(images(), torch.zeros(32))
    assert_close(resumed.backbone.running_mean, torch.ones(4), rtol=0, atol=0.05)  # a tenth of the way to 10


def test_lightnings_weight_averaging_ends_with_the_mean_of_the_weights():
    class Record(pl.Callback):
        def on_train_batch_end(self, trainer, model, *_):
            history.append(parameters_to_vector(model.parameters()).detach())

    model = ProtoNet(spec_for("protonet"), norm="metanorm", norm_options={"hidden": 2}, filters=2, lr=0.1)
    history, quiet = [], {"logger": False, "enable_checkpointing": False, "limit_val_batches": 0}
    trainer = pl.Trainer(accelerator="cpu", max_steps=3, callbacks=[Record(), WeightAveraging()], **quiet)
    trainer.fit(model, DataLoader(range(3), collate_fn=lambda _: [episode()]))
    assert_close(parameters_to_vector(model.parameters()), torch.stack(history).mean(0))
    assert all(layer.from_scratch == 1 for layer in model.network.layers().values())


def test_a_huge_hidden_width_is_refused():
    with pytest.raises(mnorm.ConfigError, match="hidden.*4,096"):
        mnorm.convert(nn.BatchNorm2d(4), "metanorm", hidden=10**9)


@pytest.mark.parametrize("name", FORMS)
def test_an_untrained_layer_trains_as_torchs_batch_norm(name):
    original = nn.BatchNorm2d(4).double()
    network, weights = mnorm.convert(original, name, hidden=2), torch.randn(32, 4, 4, 4)
    for _ in range(2):
        batch = images().double().requires_grad_()
        outputs = network.domains(batch, torch.zeros(32)).features, original(batch)
        assert_close(*((output, torch.autograd.grad((output * weights).sum(), batch)) for output in outputs))
    assert_close(network.eval()(batch), original.eval()(batch))


def test_gated_support_sets_update_the_running_moments_as_in_torch():
    original = nn.BatchNorm2d(4)
    network = mnorm.convert(original, "metanorm_gated")
    for support in (images(), images()):
        network.query(images() + 3, network.support(support))
        original(support)
    assert_close((network.running_mean, network.running_var), (original.running_mean, original.running_var))


@pytest.mark.parametrize("name", FORMS)
def test_it_learns_at_a_high_rate_with_batch_norm_after_a_linear_layer(name):
    prototypes, labels = torch.randn(4, 3, 6, 6), torch.arange(32) // 8
    trunk = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()]
    original = nn.Sequential(*trunk, nn.Linear(64, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4))
    network = mnorm.convert(original, name)
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    for _ in range(60):
        output = network.domains(prototypes[labels] + torch.randn(32, 3, 6, 6), torch.arange(32) % 2)
        optimizer.zero_grad()
        (nn.functional.cross_entropy(output.features, labels) + 1e-3 * output.kl).backward()
        optimizer.step()
    labels = labels.repeat(8)
    assert (network.eval()(prototypes[labels] + torch.randn(256, 3, 6, 6)).argmax(1) == labels).float().mean() > 0.95


def test_mamls_inner_loop_takes_the_same_steps_in_training_and_at_test():
    options = {"norm_options": {"hidden": 2, "scope": "example"}, "filters": 2, "test_inner_steps": 1}
    model, task = MAML(spec_for("maml"), norm="metanorm", **options).double(), episode()
    at_test, in_training = (
        model.train(mode).adapt(task.support_images, task.support_labels, 3) for mode in (False, True)
    )
    assert_close(at_test.weights, in_training.weights)

"""SGD, the weight average, the linear probe, and the further options of ProtoNets and MAML."""

import copy

import pytest
import pytorch_lightning as pl
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torchvision.transforms import v2

import mnorm as library
from data_modules import GeneratedDomains
from data_modules.sampling.loading import BatchSlice
from mnorm.algorithms import DomainGeneralization
from mnorm.algorithms.domain_generalization import logistic_regression
from mnorm.backbones.factory import create_backbone
from tests.algorithms.tasks import episode, loss_of, model_for
from tests.command import DOMAINS, FEW_SHOT, assert_same_run, checkpoint, results, words
from tests.gradients import assert_gradients_match
from tests.runs.faults import fault
from tests.runs.processes import run_process
from tests.runs.test_devices import EXACT, assert_close_runs

ALL_FOR_DOMAINS = (
    f"{DOMAINS} --model.optimizer sgd --model.average_decay 0.6 --model.probe_images 20 --data.augment styles"
)
ALL_FOR_MAML = (
    f"{FEW_SHOT} --algorithm maml --model.equal_head true --model.learn_inner_lr true --model.test_inner_steps 1 "
    "--model.average_decay 1 --data.augment jitter --data.batch_size 2 --data.test_episodes 2 --model.norm metabn"
)


class Watch(pl.Callback):
    """Keeps the state before training and after each update, and the gradients between."""

    def __init__(self):
        self.states, self.gradients = [], []

    def on_train_batch_start(self, trainer, model, *_):
        self.states = self.states or [copy.deepcopy(model.state_dict())]

    def on_before_optimizer_step(self, trainer, model, _):
        self.gradients.append(model.head.weight.grad.clone())

    def on_train_batch_end(self, trainer, model, outputs, batch, index):
        if (index + 1) % trainer.accumulate_grad_batches == 0:
            self.states.append(copy.deepcopy(model.state_dict()))


def fitted(passes=1, **options):
    data, watch = GeneratedDomains(target="ink", classes=3, images_per_class=7, image_size=16, batch_size=12), Watch()
    torch.manual_seed(0)
    model = DomainGeneralization(data.spec, norm="cbn", backbone="conv4", filters=4, lr=0.1, **options)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = pl.Trainer(max_steps=4, precision=64, accumulate_grad_batches=passes, callbacks=[watch], **quiet)
    trainer.fit(model, data)
    return model, watch, data


def test_sgd_follows_its_formula():
    _, watch, _ = fitted(optimizer="sgd", momentum=0.5, weight_decay=0.01)
    weight, velocity = watch.states[0]["head.weight"], 0
    for gradient in watch.gradients:
        velocity = 0.5 * velocity + gradient + 0.01 * weight
        weight = weight - 0.1 * velocity
    assert_close(watch.states[-1]["head.weight"], weight)


@pytest.mark.parametrize(
    ("decay", "passes", "shares"), [(1, 2, [1 / 4] * 4), (0.6, 1, [0.18, 0.18, 0.24, 0.4]), (0, 1, [0, 0, 0, 1])]
)
def test_the_average_is_the_weighted_mean_of_the_updates_and_does_not_change_them(decay, passes, shares):
    model, watch, _ = fitted(passes, average_decay=decay)
    assert_close(watch.states, fitted(passes)[1].states, rtol=0, atol=0)
    for name in ("head.weight", "network.block2.norm.running_var"):
        expected = sum(share * state[name] for share, state in zip(shares, watch.states[1:], strict=True))
        assert_close(model.state_dict()[name], expected)


def test_the_logistic_regression_reaches_its_optimum_even_for_a_class_without_images():
    features, labels = torch.randn(30, 5).double(), torch.arange(30) % 2
    weight, bias = logistic_regression(features, labels, 3)
    residuals = torch.eye(3).double()[labels] - (features @ weight.T + bias).softmax(1)
    assert_close((weight, bias), (residuals.T @ features, residuals.sum(0)), rtol=0, atol=2e-3)


def test_the_head_starts_from_the_probe_of_the_first_images():
    model, watch, data = fitted(probe_images=50)
    model.load_state_dict(watch.states[0])
    batch = data.training_batches()(BatchSlice(0, range(50)))
    features = model.eval().network(model.standardize(batch.images)).detach()
    assert_close(
        (model.head.weight, model.head.bias), logistic_regression(features, batch.labels, 3), rtol=0, atol=1e-4
    )
    assert watch.states[1]["network.block1.norm.num_batches_tracked"] == 1


def test_the_scaled_distance_and_the_network_without_its_last_relu():
    model, task = model_for("protonet", "frozen", backbone="conv4_no_last_relu", distance_scale=3).eval(), episode()
    support, queries = (model.network(model.standardize(x)) for x in (task.support_images, task.query_images))
    means = torch.stack([support[task.support_labels == label].mean(0) for label in range(3)])
    scale = model.log_scale.exp()
    assert_close(model(task).logits, -scale * (queries[:, None] - means).square().mean(2))
    assert scale.item() == pytest.approx(3, rel=0.02)
    assert_gradients_match(lambda: loss_of(model, [task]), {"scale": model.log_scale})

    plain, signed = (create_backbone(name, None, 3, 16, 8).network for name in ("conv4", "conv4_no_last_relu"))
    signed.load_state_dict(plain.state_dict())
    images = torch.randn(90, 3, 16, 16)
    assert signed(images).min() < 0
    assert_close(signed(images).relu(), plain(images))


@pytest.mark.parametrize("equal_head", [True, False])
def test_only_with_an_equal_head_the_order_of_the_classes_does_not_matter(equal_head):
    model, task, order = model_for("maml", "metabn", equal_head=equal_head).eval(), episode(), torch.tensor([2, 0, 1])
    with torch.inference_mode():
        renamed = model(task._replace(support_labels=order[task.support_labels])).logits
        assert torch.allclose(renamed[:, order], model(task).logits) == equal_head


def test_learned_inner_learning_rates_scale_each_tensors_step():
    model, task = model_for("maml", "frozen", learn_inner_lr=True, test_inner_steps=1, filters=4).eval(), episode()
    model.log_inner_lr.data = torch.arange(1.0, 7).double().log()  # four convolutions, the head's weight and its bias
    loss = cross_entropy(model.head(model.network(model.standardize(task.support_images))), task.support_labels)
    (gradient,) = torch.autograd.grad(loss, model.head.weight)
    adapted = model.adapt(task.support_images, task.support_labels, 3).weights["head.weight"]
    assert_close(adapted, model.head.weight - 5 * model.inner_lr * gradient)


def test_mamls_options_have_exact_gradients_with_the_tasks_packed():
    options = {"equal_head": True, "learn_inner_lr": True, "first_order": False, "inner_steps": 2, "filters": 4}
    model, batch = model_for("maml", "metabn", **options).train(), [episode(), episode()]
    assert_close(loss_of(model, batch), sum(loss_of(model, [task]) for task in batch) / 2)
    weights = {name: value for name, value in model.named_parameters() if "conv" in name or "inner_lr" in name}
    assert_gradients_match(lambda: loss_of(model, batch), weights)


@pytest.mark.parametrize(
    ("flags", "step", "during"),
    [(ALL_FOR_DOMAINS, 2, "val"), (ALL_FOR_DOMAINS, 2, "train"), (ALL_FOR_MAML, 0, "train")],
)
@pytest.mark.slow
def test_they_resume_exactly_and_the_average_is_what_is_tested(mnorm, flags, step, during):
    mnorm.trained(flags, "unbroken")
    assert mnorm.run("fit", flags, "--run_dir run", fault("Signal", step=step, during=during)).status == 143
    mnorm("fit --run_dir run --data.num_workers 1")
    assert_same_run("run", "unbroken")
    saved = checkpoint("run")
    assert not torch.equal(saved["state_dict"]["head.weight"], saved["unaveraged_state_dict"]["head.weight"])
    best = library.evaluate("run/checkpoints/best.ckpt", "val")
    assert best.accuracy == results("run")["checkpoint"]["val_accuracy"]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [f"{ALL_FOR_DOMAINS} --model.norm in --data.image_size 32", ALL_FOR_MAML])
def test_two_ranks_give_the_weights_of_one(mnorm, flags):
    mnorm("fit", flags, EXACT, "--run_dir one")
    run_process("fit", flags, EXACT, "--run_dir two --trainer.devices 2")
    assert_close_runs("two", "one")


def test_a_users_transform_is_needed_to_resume_but_not_to_test(mnorm):
    config, *flags = words([DOMAINS, "--model.norm cbn --trainer.max_steps 1"])[1:]

    def fit(transform):
        return library.fit(config, flags=flags, run_dir="run", data={"transform": transform})

    result = fit(v2.RandomInvert(1))
    assert result.cross_entropy != library.fit(config, flags=flags).cross_entropy
    assert library.evaluate(result.checkpoint).accuracy == result.accuracy
    assert fit(v2.RandomInvert(1)) == result
    with pytest.raises(library.ConfigError, match="data.transform: <"):
        fit(v2.RandomInvert(0.5))
    mnorm("fit", DOMAINS, "--model.norm cbn --trainer.max_steps 1 --data.transform torch.bitwise_not --run_dir same")
    assert results("same")["cross_entropy"] == result.cross_entropy
    assert "--trust torch" in mnorm.refused("fit --run_dir same --trainer.max_steps 2")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.optimizer adam", "model.optimizer"),
        ("--model.average_decay 2", "model.average_decay"),
        ("--model.distance_scale 1 --model.cosine_scale 10", "Choose one classifier"),
        ("--data.transform flip", "--data.augment"),
        ("--data.transform torchvision.transforms.v2.RandomInvert", "an object such as"),
    ],
)
def test_refusals(mnorm, flags, message):
    assert message in mnorm.refused("fit", FEW_SHOT, flags)

"""What makes training and evaluation quick changes none of their numbers."""

import copy
from functools import partial

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.functional import conv2d
from torch.testing import assert_close

from data_modules.sampling.loading import copy_beside_compute
from mnorm.algorithms import ALGORITHMS, episodic, maml
from mnorm.algorithms.maml_learner import can_pack
from mnorm.backbones.task_convolution import TaskConv2d
from mnorm.norms import norm_layers
from mnorm.testing.gradients import keeping_buffers
from mnorm.testing.networks import perturbed
from tests.algorithms.tasks import EPISODIC, episode, image_size, loss_of, model_for, pairings, spec_for
from tests.command import DOMAINS, FEW_SHOT, checkpoint, curve
from tests.gradients import assert_same_to_second_order

PACKABLE = ("tbn", "metabn", "tasknorm_i", "metanorm", "metanorm_direct", "metanorm_gated")


@pytest.mark.parametrize(("stride", "size"), [(1, (5, 4)), (2, (5, 4))])
def test_packed_tasks_are_convolved_as_each_alone(stride, size):
    layer = TaskConv2d(2, 3, stride)

    def plain(maps, weight):
        tasks = zip(maps.chunk(4, dim=1), weight.chunk(4), strict=True)
        return [torch.cat([conv2d(*task, stride=stride, padding=1) for task in tasks], dim=1)]

    inputs = torch.randn(2, 8, *size).double(), torch.randn(12, 2, 3, 3).double()
    assert_same_to_second_order(
        lambda maps, weight: [torch.func.functional_call(layer, {"weight": weight}, maps)], plain, *inputs
    )


@pytest.mark.parametrize(
    "norm",
    [
        norm if norm in (*PACKABLE, "cbn") else pytest.param(norm, marks=pytest.mark.slow)
        for algorithm, norm in pairings()
        if algorithm == "maml" and "ibn" not in norm
    ],
)
@pytest.mark.parametrize(("backbone", "first_order"), [("conv4", False), ("conv4", True), ("conv4_finn", False)])
def test_maml_on_a_batch_is_the_loop_over_its_tasks(norm, backbone, first_order):
    model = model_for("maml", norm, backbone="conv4", filters=4, first_order=first_order, inner_steps=2).train()
    if backbone != "conv4":
        model = ALGORITHMS["maml"](**model.hparams | {"backbone": backbone}).double()
    looped, batch = copy.deepcopy(model), [episode(shots=shots) for shots in ((1, 3, 2), (2, 2, 2), (4, 1, 1))]
    assert can_pack(model.network, batch) == (norm in PACKABLE)
    alone = [partial(loss_of, looped, [task]) for task in batch]
    if norm != "tasknorm_r":  # whose running moments pass from one task to the next
        alone = [keeping_buffers(looped, loss) for loss in alone]
    losses = [loss_of(model, batch), sum(loss() for loss in alone) / 3]
    assert_close(*losses)
    assert_close(
        *(torch.autograd.grad(loss, list(m.parameters())) for loss, m in zip(losses, (model, looped), strict=True))
    )


def gradients_of(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("options", [{"kl_target": "computed", "layers": 2}, {"kl_target": "inferred"}], ids=str)
@pytest.mark.parametrize("at_once", [2, 3])
def test_gated_tasks_from_scratch_leave_the_mean_of_their_statistics_however_they_are_packed(
    options, at_once, monkeypatch
):
    monkeypatch.setattr(maml, "PACKED_ON_A_CPU", at_once)
    arguments = {"norm_options": options | {"hidden": 4}, "first_order": False, "inner_lr": 0.02, "kl_weight": 0.5}
    model = perturbed(ALGORITHMS["maml"](spec_for("maml"), norm="metanorm_gated", filters=4, **arguments).double(), 0.1)
    batch = [episode() for _ in range(3)]
    assert all(layer.tracks_statistics for layer in norm_layers(model).values())
    assert len(model.groups(batch)[0]) == at_once
    alone = [copy.deepcopy(model) for _ in batch]
    for own, task in zip([model, *alone], [batch, *([task] for task in batch)], strict=True):
        own.training_step(task, 0).backward()
    for read in (gradients_of, lambda own: dict(own.named_buffers()), lambda own: own.loss_terms):
        mean = {name: sum(read(own)[name] for own in alone) / 3 for name in read(model)}
        assert_close(read(model), mean, check_dtype=False)


@pytest.mark.parametrize("algorithm", EPISODIC)
@pytest.mark.parametrize("norm", ["cbn", "metanorm_gated"])
def test_an_update_that_is_differentiated_group_by_group_is_the_whole_one(algorithm, norm, monkeypatch):
    monkeypatch.setattr(maml, "PACKED_ON_A_CPU", 2)
    model = model_for(algorithm, norm, filters=4, kl_weight=0.5).train()
    whole, batch = copy.deepcopy(model), [episode(image_size(algorithm))._replace(seed=seed) for seed in range(3)]
    losses = model.training_step(batch, 0), loss_of(whole, batch)
    for loss in losses:
        (0.25 * loss).backward()  # as when gradients are accumulated
    assert_close(*losses)
    assert_close(model.loss_terms["train/loss"], losses[1].detach())
    assert_close(gradients_of(model), gradients_of(whole))
    assert_close(model.state_dict(), whole.state_dict())


def test_only_one_episodes_activations_are_kept():
    model, maps, alive = model_for("versa", "metabn").train(), [], []

    def note(layer, inputs, output):
        maps.append(StorageWeakRef(output.untyped_storage()))
        alive.append(sum(not own.expired() for own in maps))

    model.network.block1.conv.register_forward_hook(note)
    model.training_step([episode() for _ in range(3)], 0)
    assert alive == [1, 2] * 3  # a support set's, and then its queries' too


@pytest.mark.parametrize("algorithm", EPISODIC)
@pytest.mark.parametrize(("norm", "most_at_once"), [("metanorm", 4), ("tbn", 6)])
def test_evaluation_streams_the_queries_unless_they_must_see_each_other(algorithm, norm, most_at_once, monkeypatch):
    model, task = model_for(algorithm, norm).eval(), episode(image_size(algorithm), shots=(1, 1, 1))
    with torch.no_grad():
        together, sizes = model(task).logits, []
        monkeypatch.setattr(episodic, "QUERIES_AT_ONCE", 4)
        model.network.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
        assert_close(model(task).logits, together)
    assert max(sizes) == most_at_once


@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
def test_the_optimizer_is_fused_and_gradients_are_clipped(mnorm, precision):
    flags = "--trainer.max_steps 1 --trainer.gradient_clip_val 1.0e-3 --run_dir run --trainer.precision"
    mnorm("fit", DOMAINS, flags, precision)
    (optimizer,) = checkpoint("run")["optimizer_states"]
    assert all(group["fused"] for group in optimizer["param_groups"])
    # After one step, Adam's mean is a tenth of the gradient.
    means = torch.cat([state["exp_avg"].flatten() for state in optimizer["state"].values()])
    assert float(10 * means.norm()) == pytest.approx(1e-3, rel=1e-2)


def test_the_wait_for_data_is_logged(mnorm):
    mnorm("fit", FEW_SHOT, "--trainer.log_every_n_steps 2 --run_dir run")
    assert [(step, 0 < share < 1) for step, share in curve("run", "time/data_wait")] == [(2, True), (4, True)]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [FEW_SHOT, DOMAINS], ids=["few_shot", "domains"])
def test_a_compiled_run_is_the_plain_one_and_resumes_without_it(mnorm, flags):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    for name in ("true", "false"):
        mnorm("fit", flags, f"--trainer.precision 64 --model.compile {name} --run_dir {name}")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
    assert not torch._dynamo.utils.counters["graph_break"]
    assert_close(checkpoint("true")["state_dict"], checkpoint("false")["state_dict"], rtol=1e-5, atol=1e-6)
    assert "resumed at step 4" in mnorm("fit --run_dir true --trainer.max_steps 5")


def test_second_order_maml_cannot_be_compiled(mnorm):
    flags = "--algorithm maml --model.first_order false --model.compile true"
    assert "--model.compile false" in mnorm.refused("fit", FEW_SHOT, flags)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_batch_arrives_whole_on_a_gpu():
    task = episode()
    (moved,) = copy_beside_compute([task], torch.device("cuda", 0))
    assert moved.query_images.is_cuda
    assert torch.equal(moved.query_images.cpu(), task.query_images)

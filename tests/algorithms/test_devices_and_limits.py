"""What the algorithms assume of devices and precisions, as far as a CPU can check it, and the limits on sizes."""

import copy

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import MixedPrecision
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from mnorm import ConfigError
from mnorm.algorithms import ALGORITHMS
from mnorm.algorithms.base import seeded
from mnorm.norms import Norm, Role
from mnorm.norms.domains import Domains
from mnorm.norms.operations import normalize
from mnorm.testing.networks import perturbed
from tests.algorithms.tasks import EVERY_ALGORITHM, batch_for, episode, is_episodic, loss_of, model_for, spec_for
from tests.command import DOMAINS, FEW_SHOT, checkpoint
from tests.runs.processes import run_process


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.kernels.add(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("device", "is_used"), [("cpu", True), ("meta", False)])
def test_batch_norms_kernel_is_borrowed_only_on_devices_where_it_is_known_to_be_right(device, is_used):
    maps, *terms = (torch.ones(size, 3, size, size, device=device) for size in (2, 1, 1, 1, 1))
    with Recorder() as recorder:
        normalize(maps.requires_grad_(), *terms, None).sum().backward()
    assert ("native_batch_norm_backward" in recorder.kernels) == is_used


def test_the_generator_of_mps_is_seeded_and_restored(monkeypatch):
    stand_in, draws = torch.Generator().manual_seed(1), []
    monkeypatch.setattr(torch.mps, "manual_seed", stand_in.manual_seed)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda device: stand_in.get_state())
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state, device: stand_in.set_state(state))
    with seeded(7, torch.device("mps", 0)):
        draws.append(torch.rand(3, generator=stand_in))
    draws.append(torch.rand(3, generator=stand_in))
    assert_close(draws, [torch.rand(3, generator=torch.Generator().manual_seed(seed)) for seed in (7, 1)])


# Kernels for which torch.use_deterministic_algorithms raises on CUDA.
NONDETERMINISTIC = ("nll_loss2d", "adaptive_avg_pool", "adaptive_max_pool", "bincount", "histc", "median", "put_")


@pytest.mark.parametrize("algorithm", EVERY_ALGORITHM)
def test_a_step_uses_no_kernel_that_deterministic_mode_refuses_on_cuda(algorithm):
    model = model_for(algorithm, "metanorm", filters=4, **{"first_order": False} if algorithm == "maml" else {}).train()
    with Recorder() as recorder:
        loss_of(model, batch_for(model) * 2 if is_episodic(algorithm) else batch_for(model)).backward()
    assert "nll_loss_backward" in recorder.kernels
    assert [name for name in recorder.kernels if name.lstrip("_").startswith(NONDETERMINISTIC)] == []


def test_mamls_small_inner_gradients_survive_float16():
    model, task = model_for("maml", "metabn", filters=4, inner_lr=1e6).float().train(), episode()
    model.head.weight.data *= 1e-8  # so that the gradients in the backbone are below float16's smallest number
    steps, name = [], "network.block1.conv.weight"
    for enabled in (False, True):
        with torch.autocast("cpu", torch.float16, enabled=enabled):
            adapted = model.adapt(task.support_images, task.support_labels, task.ways)
        steps.append(adapted.weights[name] - model.get_parameter(name))
    assert steps[0].abs().max() > 1e-4
    assert_close(*steps)


@pytest.mark.parametrize("algorithm", EVERY_ALGORITHM)
def test_float16_autocast_gives_float32s_loss(algorithm):
    model = model_for(algorithm, "metanorm", filters=4).float().train()
    if algorithm == "versa":
        model.weight_log_var[-1].bias.data += 12  # a variance beyond float16's range
    batch, losses = batch_for(model), []
    for enabled in (False, True):
        with torch.autocast("cpu", torch.float16, enabled=enabled):
            losses.append(loss_of(model, batch))
    assert_close(*losses, rtol=0.05, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["protonet", "maml", "versa", "domain_generalization"])
def test_a_scaled_and_clipped_update_in_float16_is_float32s(algorithm):
    model = model_for(algorithm, "metanorm", filters=4, optimizer="sgd", lr=1.0).float().train()
    batch, start, updates = batch_for(model), parameters_to_vector(model.parameters()).detach(), []
    for plugins in ([], [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))]):
        trained, quiet = copy.deepcopy(model), {"logger": False, "enable_checkpointing": False, "limit_val_batches": 0}
        trainer = pl.Trainer(accelerator="cpu", plugins=plugins, max_steps=1, gradient_clip_val=0.01, **quiet)
        trainer.fit(trained, DataLoader([0], collate_fn=lambda _: batch))
        updates.append(parameters_to_vector(trained.parameters()) - start)
    assert (updates[1] - updates[0]).norm() < 0.2 * updates[0].norm()


def test_loss_scaling_leaves_the_optimizer_its_foreach_kernels():
    model = model_for("protonet", "cbn", filters=2).float()
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    model.trainer = pl.Trainer(accelerator="cpu", plugins=[plugin], max_steps=1, logger=False)
    defaults = model.configure_optimizers()["optimizer"].defaults
    assert (defaults["fused"], defaults["foreach"]) == (None, None)  # torch picks foreach only if both are unset


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_sum_over_ranks_is_not_deprecated_and_compiles_to_one_graph(compiled):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        domains, values = Domains(torch.tensor([0, 0, 1]), 2), torch.randn(3, 2, 1, 1, requires_grad=True)
        domains.ranks = 2  # so that it communicates, though only with itself
        means = (torch.compile(domains.means, fullgraph=True, backend="aot_eager") if compiled else domains.means)(
            values
        )
        expected = torch.stack([values[:2].mean(0), values[2]])
        assert_close(*((m, torch.autograd.grad(m.sin().sum(), values)) for m in (means, expected)))
    finally:
        torch.distributed.destroy_process_group()


class Uneven(Norm):
    """Adds 100 in the support pass and 1 in the query pass, but nothing in a task of three images."""

    def moments(self, activations, context):
        if context.with_kl and context.support_size > 3:
            context.add_kl(activations.new_tensor(100 if context.role is Role.SUPPORT else 1))
        return self.stored_moments()


@pytest.mark.parametrize("algorithm", ["protonet", "maml", "versa"])
def test_no_pass_and_no_episode_loses_its_kl(algorithm):
    model = ALGORITHMS[algorithm](spec_for(algorithm), norm=Uneven, filters=2)
    large, small = episode(), episode(shots=(1, 1, 1))
    for batch, expected in (([large], 101), ([small, large], 50.5), ([large, small], 50.5)):
        assert [float(kl) for kl in model.losses(batch).layer_kl.values()] == [expected] * 4


@pytest.mark.parametrize(
    ("algorithm", "key", "limit"),
    [
        ("protonet", "filters", 2048),
        ("maml", "inner_steps", 10_000),
        ("maml", "test_inner_steps", 10_000),
        ("versa", "samples", 100_000),
        ("domain_generalization", "probe_images", 1_000_000),
    ],
)
def test_a_size_past_its_limit_is_refused(algorithm, key, limit):
    with pytest.raises(ConfigError, match=f"model.{key} .*{limit:,}"):
        ALGORITHMS[algorithm](spec_for(algorithm), backbone="conv4", norm="cbn", **{"filters": 2, key: limit + 1})


@pytest.mark.parametrize(
    ("algorithm", "options", "depends"),
    [
        ("domain_generalization", {"norm": "metanorm"}, False),
        ("domain_generalization", {"norm": "dsbn"}, False),
        ("domain_generalization", {"norm": "gn", "backbone": "conv4_versa"}, True),  # it has dropout
        *(("domain_generalization", {"norm": norm}, True) for norm in ("cbn", "tbn", "mixstyle", "native")),
        *(("protonet", {"norm": norm}, False) for norm in ("metanorm_gated", "tbn", "tasknorm_i")),
        *(("protonet", {"norm": norm}, True) for norm in ("cbn", "tasknorm_r")),
    ],
)
def test_a_model_says_whether_the_number_of_ranks_matters(algorithm, options, depends):
    model = ALGORITHMS[algorithm](spec_for(algorithm), **{"backbone": "conv4", "filters": 2} | options)
    assert model.depends_on_ranks == depends


@pytest.mark.parametrize("scope", ["support", "example"])
def test_from_scratch_the_episodes_of_an_update_do_not_see_each_others_running_moments(scope):
    options = {"hidden": 2, "scope": scope, "kl_target": "computed"}
    model = perturbed(ALGORITHMS["protonet"](spec_for("protonet"), norm="metanorm_gated", norm_options=options), 0.01)
    batch, alone = [episode(), episode()], [copy.deepcopy(model.double()) for _ in range(2)]
    assert_close(loss_of(model, batch), sum(map(loss_of, alone, ([task] for task in batch))) / 2)
    for name, buffer in model.network.named_buffers():
        assert_close(buffer.double(), sum(other.network.get_buffer(name).double() for other in alone) / 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [DOMAINS, f"{DOMAINS} --model.norm metanorm_gated", f"{FEW_SHOT} --model.norm metanorm_gated --data.batch_size 2"],
)
def test_from_scratch_two_ranks_give_the_weights_and_running_moments_of_one(mnorm, flags):
    mnorm("fit", flags, "--trainer.precision 64 --run_dir one")
    run_process("fit", flags, "--trainer.precision 64 --run_dir two --trainer.devices 2")
    assert_close(*(checkpoint(run, "last")["state_dict"] for run in ("one", "two")), rtol=1e-6, atol=1e-8)

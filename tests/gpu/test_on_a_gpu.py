"""A GPU against the CPU. `make test-gpu` runs these, and `make test-gpu DEVICE=cpu` rehearses them without one."""

import copy
import os
from pathlib import Path

import pytest
import torch
from pytorch_lightning.utilities import move_data_to_device
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from data_modules import GeneratedDomains
from data_modules.sampling.loading import BatchSlice
from tests.algorithms.tasks import ALGORITHMS, METANORM_FORMS, batch_for, loss_of, model_for, pairings, smoothed
from tests.command import DOMAINS, FEW_SHOT, checkpoint, results
from tests.runs.faults import fault

DEVICE = os.environ.get("MNORM_TEST_DEVICE", "cuda")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a CUDA GPU"),
]


class DrawingOnTheCpu(TorchDispatchMode):
    """A GPU's generator gives other numbers than the CPU's for the same seed."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in function.tags:
            return function(*args, **kwargs)
        device = kwargs.get("device") or args[0].device
        on_cpu = kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {})
        drawn = function(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args), **on_cpu)
        if function._schema.is_mutable:
            return args[0].copy_(drawn)
        return tree_map_only(torch.Tensor, lambda values: values.to(device), drawn)


@pytest.fixture(autouse=True)
def _true_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def outputs_and_gradients(model, batch, device, precision):
    """In evaluation, each episode's or image's loss. In training, the loss and all gradients as one vector."""
    model, batch = copy.deepcopy(model).to(device), move_data_to_device(batch, torch.device(device))
    with DrawingOnTheCpu(), torch.autocast(device, precision, enabled=precision != torch.float32):
        with torch.no_grad():
            scores = model.eval().scores(batch).cross_entropy
        loss = loss_of(model.train(), batch)
    scale = 64  # as Lightning's loss scaling does for float16
    gradients = torch.autograd.grad(scale * loss, [p for p in model.parameters() if p.requires_grad])
    return [values.detach().cpu().double() for values in (scores, loss, torch.cat([g.flatten() for g in gradients]))]


def assert_as_on_the_cpu(model, precision, tolerances):
    batch, model = batch_for(model), smoothed(model).float()
    expected = outputs_and_gradients(model, batch, "cpu", torch.float32)
    found = outputs_and_gradients(model, batch, DEVICE, precision)
    errors = [float((ours - theirs).norm() / theirs.norm()) for ours, theirs in zip(found, expected, strict=True)]
    assert all(error < tolerance for error, tolerance in zip(errors, tolerances, strict=True)), errors


@pytest.mark.parametrize(("algorithm", "norm"), pairings())
def test_every_pairing_in_float32(algorithm, norm):
    options = {"first_order": False} if algorithm == "maml" else {}
    assert_as_on_the_cpu(model_for(algorithm, norm, **options), torch.float32, [1e-3, 1e-3, 2e-3])


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("form", METANORM_FORMS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_form_of_metanorm_in_each_precision(algorithm, form, precision):
    if algorithm == "cnaps" and precision != torch.float32:
        pytest.skip("A random ResNet-18 on six tiny images amplifies rounding, so no useful bound holds.")
    # The relative errors of the scores, the loss and the gradient. One of 0.3 implies a cosine above 0.95.
    tolerances = {torch.float32: [1e-3, 1e-3, 2e-3], torch.bfloat16: [0.1, 0.1, 0.3], torch.float16: [0.02, 0.02, 0.05]}
    norm, options = METANORM_FORMS[form]
    model = model_for(algorithm, norm, norm_options=options)
    assert_as_on_the_cpu(model, precision, tolerances[precision])


@pytest.mark.parametrize("name", ["basic", "jitter", "styles"])
def test_augmentation(name):
    module = GeneratedDomains(target="ink", classes=10, images_per_class=4, image_size=32, augment=name)
    draw, part = module.training_batches(), BatchSlice(0, range(96))
    images = module.transfer_batch_to_device(draw.for_device(part), torch.empty(0, device=DEVICE).device, 0).images
    assert images.device.type == DEVICE
    assert (images.cpu().float() - draw(part).images).abs().mean((1, 2, 3)).max() < 2


@pytest.mark.parametrize(
    "flags",
    [
        f"{FEW_SHOT} --data.augment basic",
        f"{FEW_SHOT} --algorithm maml --model.first_order false --model.inner_lr 0.01 --data.batch_size 2",
        f"{FEW_SHOT} --algorithm versa --model.backbone conv4_versa --trainer.precision bf16-mixed",
        f"{DOMAINS} --data.augment styles --model.norm metanorm_gated --model.average_decay 0.5",
    ],
    ids=["protonet", "maml", "versa", "domains"],
)
def test_a_deterministic_run_resumes_to_the_same_bits(mnorm, flags, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    command = f"fit {flags} --trainer.accelerator {DEVICE} --trainer.deterministic true"
    mnorm(command, "--run_dir whole")
    assert mnorm.run(command, "--run_dir cut", fault("Signal", step=2)).status == 143
    assert "resumed at step 3" in mnorm(command, "--run_dir cut")
    assert_close(checkpoint("cut")["state_dict"], checkpoint("whole")["state_dict"], rtol=0, atol=0)
    assert results("cut")["accuracy"] == results("whole")["accuracy"]


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("norm", ["cbn", "metanorm_gated --model.norm_options.kl_target meta_target"])
def test_replayed_steps_equal_eager_ones(mnorm, norm, passes):
    """Eight steps, since a graph is replayed only after a warm-up and a recording. Validations come between them."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    flags = f"--model.norm {norm} --trainer.accumulate_grad_batches {passes} --trainer.accelerator {DEVICE}"
    flags += " --trainer.max_steps 8 --trainer.precision 64 --model.average_decay 0.5"
    for name in ("true", "false"):
        mnorm("fit", DOMAINS, flags, f"--model.cuda_graphs {name} --run_dir {name}")
    assert DEVICE == "cpu" or not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert_close(checkpoint("true")["state_dict"], checkpoint("false")["state_dict"], rtol=1e-5, atol=1e-6)


def test_a_sweeps_workers_can_use_the_device(mnorm):
    Path("grid.yaml").write_text("grid: {model.norm: [metabn, tbn]}")
    assert "2 done" in mnorm("sweep grid.yaml", FEW_SHOT, "--trainer.accelerator", DEVICE)

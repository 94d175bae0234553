"""What a replayed step needs, as far as it shows without a GPU. tests/gpu compares replayed steps with eager ones."""

import contextlib
import functools

import pytest
import pytorch_lightning as pl
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from data_modules import GeneratedDomains
from mnorm.algorithms import DomainGeneralization, domain_generalization
from tests.algorithms.tasks import batch_for, model_for, pairings
from tests.command import DOMAINS, SITES, checkpoint
from tests.devices import ON_META

CASES = [
    *((norm, {}) for algorithm, norm in pairings() if algorithm == "domain_generalization"),
    *(("metanorm_gated", {"hidden": 2, "layers": 2, "kl_target": target}) for target in ("computed", "meta_target")),
]


def quick_if(*norms):
    return [pytest.param(*case, marks=[pytest.mark.slow] * (case[0] not in norms), id=str(case)) for case in CASES]


class Recording(TorchDispatchMode):
    """Each operation, with the shapes of its tensors and the values of its other arguments."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.operations.append((function, tree_map_only(torch.Tensor, lambda t: (t.shape, t.dtype), (args, kwargs))))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("norm", "options"), quick_if("cbn", "metanorm_gated"))
def test_each_step_is_the_same_operations_on_the_same_buffers(norm, options, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # it does not know that device
    model = model_for("domain_generalization", norm, norm_options=options, cuda_graphs=True).train().to(ON_META)
    buffers, steps = list(model.buffers()), []

    def recorded(function, *arguments):
        with Recording() as recording:
            losses = function(*arguments)
            (losses.cross_entropy + sum(losses.layer_kl.values())).backward()
        steps.append(recording.operations)
        return losses

    monkeypatch.setattr(domain_generalization, "replayed", lambda function: functools.partial(recorded, function))
    for step in range(3):
        model.zero_grad()
        model.losses(model.transfer_batch_to_device(batch_for(model)._replace(meta_target=step, seed=step), ON_META, 0))
    assert steps[0] == steps[1] == steps[2] != []
    assert all(now is before for now, before in zip(model.buffers(), buffers, strict=True))


class Addresses(pl.Callback):
    def __init__(self):
        self.seen = set()

    def on_train_batch_end(self, trainer, model, *_):
        self.seen.add(tuple(buffer.data_ptr() for buffer in model.buffers()))

    on_train_batch_start = on_train_batch_end


@pytest.mark.parametrize(("norm", "options"), CASES, ids=str)
@pytest.mark.slow
def test_a_compiled_run_has_one_graph_keeps_its_buffers_and_trains_as_an_eager_one(norm, options, monkeypatch):
    compile_without_a_compiler = functools.partial(torch.compile, backend="aot_eager", fullgraph=True, dynamic=False)
    monkeypatch.setattr(domain_generalization, "replayed", functools.cache(compile_without_a_compiler))
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    states, backbone = [], "test_resnet" if norm.startswith("ibn") else "conv4"
    for cuda_graphs in (False, True):
        torch.manual_seed(0)
        data = GeneratedDomains(target="ink", classes=3, images_per_class=7, image_size=32, batch_size=12)
        model = DomainGeneralization(
            data.spec, norm=norm, norm_options=options, backbone=backbone, filters=2, cuda_graphs=cuda_graphs
        )
        settings = {"logger": False, "enable_checkpointing": False, "precision": 64, "accelerator": "cpu"}
        pl.Trainer(max_steps=3, callbacks=[addresses := Addresses()], **settings).fit(model, data)
        assert len(addresses.seen) == 1
        states.append(model.state_dict())
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert_close(*states)


@pytest.mark.slow
def test_the_flag_changes_no_result_and_a_run_resumes_without_it(mnorm):
    torch.compiler.reset()
    for name in ("true", "false"):
        flags = "--model.norm metanorm_gated --trainer.precision 64 --trainer.accumulate_grad_batches 2"
        mnorm("fit", DOMAINS, flags, f"--model.cuda_graphs {name} --run_dir {name}")
    assert_close(checkpoint("true")["state_dict"], checkpoint("false")["state_dict"], rtol=1e-5, atol=1e-6)
    assert "cuda_graphs" not in checkpoint("true")["hyper_parameters"]
    assert "resumed at step 4" in mnorm("fit --run_dir true --trainer.max_steps 5")


def test_sites_are_refused(mnorm):
    flags = "--dataset generated_sites --data.target ink --model.cuda_graphs true"
    assert "--model.cuda_graphs false" in mnorm.refused("fit", SITES, flags)

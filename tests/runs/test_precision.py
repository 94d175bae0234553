"""`trainer.precision: auto`, on a machine that is said to have bfloat16 units or not."""

import pytest
import pytorch_lightning as pl
import torch

import mnorm as library
from mnorm.runs.precision import gains_from_bfloat16
from tests.command import DOMAINS, checkpoint, results, words


@pytest.fixture
def units(monkeypatch):
    monkeypatch.setattr("mnorm.runs.precision.LEAST_IMAGE_SIZE", 16)
    return lambda has_them: monkeypatch.setattr("mnorm.runs.precision.has_bfloat16", lambda device: has_them)


class Dtypes(pl.Callback):
    def setup(self, trainer, model, stage):
        self.by_mode = getattr(self, "by_mode", {})
        convolution = next(layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d))
        convolution.register_forward_hook(lambda layer, _, output: self.note(layer.training, output.dtype))

    def note(self, is_training, dtype):
        self.by_mode.setdefault("training" if is_training else "scoring", set()).add(dtype)


@pytest.mark.parametrize(
    ("has_units", "given", "training", "scoring"),
    [
        (True, "auto", torch.bfloat16, torch.float32),
        (False, "auto", torch.float32, torch.float32),
        (True, "32", torch.float32, torch.float32),
        (False, "bf16-mixed", torch.bfloat16, torch.bfloat16),
    ],
)
def test_what_training_and_scoring_compute_in(mnorm, units, has_units, given, training, scoring):
    units(has_units)
    _, config, *flags = words([DOMAINS, "--trainer.precision", given])
    library.fit(config, flags=flags, run_dir="run", trainer={"callbacks": [seen := Dtypes()]})
    assert seen.by_mode == {"training": {training}, "scoring": {scoring, torch.float32}}  # layers are described in it
    stored = "bf16-mixed" if training is torch.bfloat16 else "32-true"
    assert results("run")["config"]["trainer"]["precision"] == stored


@pytest.mark.parametrize(("has_units", "precision"), [(True, "bf16-mixed"), (False, "32-true")])
@pytest.mark.slow
def test_a_run_keeps_what_it_took_on_another_machine(mnorm, units, has_units, precision):
    units(has_units)
    assert precision in mnorm("fit", DOMAINS, "--run_dir run")
    units(not has_units)
    assert precision in mnorm("fit", DOMAINS, "--run_dir run --trainer.max_steps 5")
    assert precision in mnorm("fit --run_dir run --trainer.max_steps 6")
    assert checkpoint("run")["mnorm_run"]["config"]["trainer"]["precision"] == precision
    mnorm("test --ckpt_path run/checkpoints/best.ckpt --trainer.precision 32 --run_dir again")
    assert results("again")["cross_entropy"] == results("run")["cross_entropy"]


@pytest.mark.parametrize(
    ("preset", "model", "gains"),
    [
        ("pacs_metanorm", {}, True),
        ("folder_sites", {}, False),
        ("miniimagenet_protonet", {}, True),
        ("miniimagenet_maml", {}, False),
        ("omniglot_protonet", {}, False),
        ("pacs_metanorm", {"backbone": torch.nn.Flatten}, False),
    ],
)
def test_which_runs_take_bfloat16(preset, model, gains):
    assert gains_from_bfloat16(library.load_config(preset, model=model)) == gains


def test_an_unknown_precision_is_refused(mnorm):
    assert "bf16-mixed" in mnorm.refused("fit", DOMAINS, "--trainer.precision fast")

"""Weights as other training code saves them, and mnorm's own checkpoints as pretrained weights."""

import pytest
import torch
from torch.testing import assert_close

import mnorm
from mnorm.algorithms import ProtoNet
from mnorm.backbones.factory import create_backbone
from mnorm.testing.networks import as_if_trained, perturbed
from tests.algorithms.tasks import episode, spec_for
from tests.command import FEW_SHOT, checkpoint


def new_weights(name="conv4"):
    return as_if_trained(create_backbone(name, None, 3, 32, 4).network).state_dict()


def under(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def loaded(content, folder):
    torch.save(content, folder / "weights.pth")
    return create_backbone("conv4", str(folder / "weights.pth"), 3, 32, 4).network.state_dict()


LAYOUTS = {
    "moco": lambda w: {"state_dict": under("module.encoder_k.", new_weights()) | under("module.encoder_q.", w)},
    "easyfsl": lambda w: under("backbone.", w) | {"head.weight": torch.ones(2)},
    "lightning": lambda w: {"state_dict": under("model.", w), "epoch": 3},
    "tutorial": lambda w: {"epoch": 3, "model_state_dict": w, "optimizer": {"state": {0: {"step": torch.ones(())}}}},
    "nested and compiled": lambda w: {"net": under("encoder._orig_mod.module.", w)},
    "two names": lambda w: under("encoder.", w) | under("wrapper.net.", w),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_are_found_under_any_prefix(layout, tmp_path):
    weights = new_weights()
    assert_close(loaded(LAYOUTS[layout](weights), tmp_path), weights)


def test_two_networks_or_a_deeper_one_are_refused(tmp_path):
    content = {"student": new_weights(), "teacher": new_weights()}
    with pytest.raises(mnorm.ConfigError, match=r"prefixes student\., teacher\. Save only"):
        loaded(content, tmp_path)
    assert_close(loaded(content["teacher"], tmp_path), content["teacher"])
    with pytest.raises(mnorm.ConfigError, match="do not fit conv4: 1 tensors differ, first block5.norm.running_mean"):
        loaded(under("model.", new_weights("conv5")), tmp_path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("norm", "form"),
    [(norm, {}) for norm in ("metanorm", "metanorm_direct", "tasknorm_i", "instcal", "ibn_b")]
    + [("metanorm_gated", {"layers": 2})],
)
def test_a_models_weights_bring_their_norms_own(norm, form, tmp_path):
    options = {"norm": norm, "filters": 4, "backbone": "test_resnet" if norm == "ibn_b" else "conv4"}
    options["norm_options"] = {"hidden": 2} | form if norm.startswith("metanorm") else {}
    trained, task = perturbed(ProtoNet(spec_for("protonet"), **options), 0.1), episode()
    trained(task)
    torch.save({"state_dict": trained.state_dict()}, tmp_path / "best.ckpt")
    again = ProtoNet(spec_for("protonet"), pretrained=str(tmp_path / "best.ckpt"), **options)
    assert_close(again.eval()(task).logits, trained.eval()(task).logits)
    assert all(layer.num_batches_tracked >= 0 for layer in again.network.layers().values())


def test_a_runs_checkpoint_starts_a_run_with_another_norm(mnorm):
    mnorm("fit", FEW_SHOT, "--trainer.max_steps 1 --run_dir first")
    flags = "--model.backbone conv4 --model.pretrained first/checkpoints/best.ckpt --model.lr 0 --trainer.max_steps 1"
    with pytest.warns(UserWarning, match="trained with another norm.*are left out"):
        mnorm("fit", FEW_SHOT, flags, "--model.norm metabn --run_dir second")
    first, second = (checkpoint(run)["state_dict"] for run in ("first", "second"))
    assert_close(second, {key: first[key] for key in second})

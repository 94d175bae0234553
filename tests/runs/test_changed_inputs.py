"""Images, weights and run folders that have changed since the run, or that come from someone else."""

import hashlib
import shutil
from pathlib import Path

import pytest
import torch

from mnorm.algorithms import ProtoNet
from mnorm.backbones.factory import create_backbone
from tests.command import FEW_SHOT, checkpoint, results
from tests.data_modules import trees

PHOTOS = "fit --config folder_domains.yaml --data.root mine --data.target a --model.backbone conv4 --model.filters 4"
PHOTOS += " --model.norm cbn --model.pretrained null --data.image_size 16 --trainer.max_steps 1 --run_dir run"


def test_a_finished_run_is_refused_once_its_images_are_replaced(mnorm):
    trees.tree(Path("mine"), "ab", classes=["cat", "dog\x1b]0;title\x07"], images=4)
    mnorm(PHOTOS)
    assert "not compared" not in mnorm(PHOTOS)
    trees.save(Path("mine/b/cat/1.png"), "another picture")
    assert "began with" in mnorm.refused(PHOTOS)

    out = mnorm("predict --ckpt_path run/checkpoints/best.ckpt --output out.csv mine/a/cat")
    assert r"dog\x1b]0;title\x07" in out
    shutil.rmtree("mine")
    assert "the data is not here" in mnorm(PHOTOS)


@pytest.mark.slow
def test_names_in_output_and_errors_cannot_drive_the_terminal(mnorm):
    trees.tree(Path("mine"), ["a", "b\x1b[2J"], classes=2, images=4)
    for text in (mnorm.refused(PHOTOS, "--data.target c"), mnorm(PHOTOS), mnorm("report run")):
        assert "\x1b" not in text
    Path("mine/a/notes\x1b[2J.txt").write_text("no image")
    _, _, err = mnorm.run("predict --ckpt_path run/checkpoints/best.ckpt --output out.csv mine/a")
    assert r"notes\x1b[2J.txt" in err


def test_other_weights_under_the_same_name_are_refused(mnorm):
    def save_weights():
        torch.save(create_backbone("conv4", None, 3, 16, 4).network.state_dict(), "weights.pth")

    command = (
        f"fit {FEW_SHOT} --model.backbone conv4 --model.pretrained weights.pth --trainer.max_steps 1 --run_dir run"
    )
    save_weights()
    mnorm(command)
    digest = hashlib.sha256(Path("weights.pth").read_bytes()).hexdigest()
    save_weights()
    for flags in ("", "--trainer.max_steps 2"):
        assert "weights.pth holds other weights" in mnorm.refused(command, flags)
    Path("weights.pth").rename("away.pth")
    mnorm(command, "--trainer.max_steps 2")
    assert results("run")["pretrained_sha256"] == digest


def test_links_in_a_run_folder_are_not_written_through(mnorm):
    mnorm.trained(FEW_SHOT)
    Path("precious").write_text("mine")
    Path("run/.mnorm.lock").unlink(missing_ok=True)
    for name in (".mnorm.lock", ".results.json.mnorm-partial", "checkpoints/.last.ckpt.mnorm-partial"):
        Path("run", name).symlink_to(Path("precious").absolute())
    mnorm("fit --run_dir run --trainer.max_steps 5")
    assert Path("precious").read_text() == "mine"


@pytest.mark.slow
def test_a_stored_config_imports_no_class(mnorm, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("theirs.py").write_text("import os\nos.mkdir('imported')")
    Path("run").mkdir()
    keys = "".join(f"  {key}: {{class_path: theirs.Thing}}\n" for key in ("logger", "profiler", "plugins", "strategy"))
    Path("run/config.yaml").write_text(mnorm("fit", FEW_SHOT, "--trainer.max_steps 1 --print_config") + keys)
    mnorm("fit --run_dir run")
    assert not Path("imported").exists()


DAMAGE = {
    "unknown setting": lambda content: content["mnorm_run"]["config"]["model"].update(new=1),
    "unknown key": lambda content: content["mnorm_run"].update(new=1),
    "unknown preprocessing": lambda content: content["hyper_parameters"]["spec"]["preprocessing"].update(new=1),
    "missing weight": lambda content: content["state_dict"].popitem(),
    "missing spec": lambda content: content.pop("hyper_parameters"),
}


def test_a_checkpoint_with_a_key_too_many_or_too_few_gets_one_line(mnorm):
    mnorm.trained(FEW_SHOT)
    trees.tree(Path("examples"), classes=2, images=1)
    for name, damage in DAMAGE.items():
        damage(content := checkpoint("run"))
        torch.save(content, "bad.ckpt")
        (line,) = mnorm.refused(
            "predict --ckpt_path bad.ckpt --support examples --output out.csv examples"
        ).splitlines()
        assert "bad.ckpt" in line, name
    torch.save({key: value for key, value in checkpoint("run").items() if key != "optimizer_states"}, "light.ckpt")
    assert "has no optimizer_states" in mnorm.refused("fit --ckpt_path light.ckpt --trainer.max_steps 5")


def test_the_advice_for_a_truncated_best_checkpoint_works(mnorm):
    mnorm.trained(FEW_SHOT)
    best = Path("run/checkpoints/best.ckpt")
    best.write_bytes(best.read_bytes()[:1000])
    Path("run/results.json").unlink()
    message = mnorm.refused("fit --run_dir run")
    assert "best.ckpt" in message
    assert "delete it" in message
    best.unlink()
    assert "resumed at step 4" in mnorm("fit --run_dir run")


class PlainAdam(ProtoNet):
    """In float16 its epsilon rounds to 0, so it divides by 0 at any learning rate."""

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-6)


@pytest.mark.slow
def test_the_advice_for_a_run_that_diverges_in_float16_works(mnorm):
    command = f"fit {FEW_SHOT} --algorithm {__name__}.PlainAdam --trainer.accelerator cpu --trainer.max_steps 2"
    advice = mnorm.refused(command, "--trainer.precision 16-true")
    assert "model.lr" not in advice
    mnorm(command, advice.rpartition(" with ")[2].rstrip(".\n"))

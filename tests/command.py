"""Helpers that drive the command as a user does, and read what it leaves."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mnorm.cli.main import main

_SMALL = "--data.image_size 16 --model.filters 4 --trainer.max_steps 4 --trainer.val_check_interval 2"
_EPISODES = (
    "--data.classes 20 --data.images_per_class 4 --data.ways 3 --data.shots 1 --data.queries 2 "
    "--data.train_queries 2 --data.val_episodes 3 --data.test_episodes 7"
)
FEW_SHOT = f"--config {{configs}}/fewshot.yaml {_SMALL} {_EPISODES}"
FEW_SHOT_DOMAINS = f"--config {{configs}}/fewshot_domains.yaml {_SMALL} {_EPISODES}"
DOMAINS = f"--config {{configs}}/domains.yaml {_SMALL} --data.classes 3 --data.images_per_class 7 --data.batch_size 12"
SITES = (
    f"--config folder_sites.yaml {_SMALL} --model.pretrained null --model.backbone conv4 --data.batch_size 12 "
    "--data.episode_size 6 --data.site_images 4 --model.norm metanorm_site"
)


def words(parts):
    """Strings are split as a shell would. Paths stay whole."""
    split = [word for part in parts for word in (part.split() if isinstance(part, str) else [str(part)])]
    return [word.replace("{configs}", str(Path(__file__).with_name("configs"))) for word in split]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


class Command:
    def __init__(self, capsys, shared):
        self.capsys, self.shared = capsys, shared

    def trained(self, flags, run_dir="run"):
        """Copies in the run that `fit` gives with these flags on generated data. It is trained once for all tests."""
        if not (folder := self.shared / hashlib.md5(flags.encode()).hexdigest()).exists():
            self("fit", flags, "--run_dir", folder)
        shutil.copytree(folder, run_dir)

    def run(self, *parts):
        self.capsys.readouterr()
        try:
            status = main(words(parts))
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *self.capsys.readouterr())

    def __call__(self, *parts):
        """Runs a command that must succeed, and returns what it printed."""
        status, out, err = self.run(*parts)
        assert status == 0, err
        return out

    def refused(self, *parts):
        """Runs a command that must be refused, and returns the message."""
        status, _, err = self.run(*parts)
        assert status != 0
        assert err.count("mnorm: error: ") == 1, err
        return err.partition("mnorm: error: ")[2]


def results(run):
    return json.loads(Path(run, "results.json").read_text())


def checkpoint(run, name="last"):
    return torch.load(Path(run, "checkpoints", f"{name}.ckpt"), weights_only=True)


def first_gradients(run):
    """For a run of one update: each parameter group's gradient as a vector, up to a factor that the optimizer sets."""
    (optimizer,) = checkpoint(run)["optimizer_states"]
    moments = {
        number: state.get("exp_avg", state.get("momentum_buffer")) for number, state in optimizer["state"].items()
    }
    groups = {}
    for group in optimizer["param_groups"]:
        groups.setdefault(group["name"], []).extend(moments[n].flatten().cpu() for n in group["params"] if n in moments)
    return {name: torch.cat(parts) for name, parts in groups.items() if parts}


def events(run):
    return EventAccumulator(str(run)).Reload()


def curve(run, tag):
    return [(event.step, event.value) for event in events(run).Scalars(tag)]


def assert_same_run(run, other):
    """The very same weights, optimizer, best checkpoint, scores and curves."""
    for name in ("last", "best"):
        mine, theirs = checkpoint(run, name), checkpoint(other, name)
        assert mine["global_step"] == theirs["global_step"]
        torch.testing.assert_close(mine["state_dict"], theirs["state_dict"], rtol=0, atol=0)
        states = [saved["optimizer_states"][0]["state"] for saved in (mine, theirs)]
        torch.testing.assert_close(*states, rtol=0, atol=0)
    assert Path(run, "scores.csv").read_text() == Path(other, "scores.csv").read_text()
    for key in ("accuracy", "ci95", "n", "checkpoint"):
        assert results(run)[key] == results(other)[key]
    for tag in ("train/loss", "val/accuracy", "lr/backbone"):
        assert curve(run, tag) == curve(other, tag)


def assert_example_runs(code):
    """A block of Python from the docs ends with a report, logits or features."""
    names = {"__name__": "example"}
    exec(code, names)
    if "report" in names:
        assert pytest.approx(names["result"].accuracy) in [row.accuracy for row in names["report"].rows]
    else:
        assert names.get("logits", names.get("features")).isfinite().all()

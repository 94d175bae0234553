"""Lightning's callbacks, loggers and profilers in a run."""

import csv
import json
import logging
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning import callbacks as shipped

import mnorm as library
from mnorm.algorithms import ProtoNet
from mnorm.runs.trainer import callback_names
from tests.command import FEW_SHOT, assert_same_run, checkpoint, curve, events, results, words
from tests.runs.faults import Signal, fault

SMALL = f"{FEW_SHOT} --model.norm metabn --data.val_episodes 2 --data.test_episodes 2 --trainer.log_every_n_steps 1"
FIT = f"fit {SMALL}"
REFUSED = {
    "StochasticWeightAveraging": {"swa_lrs": 0.001},
    "BackboneFinetuning": {},
    "GradientAccumulationScheduler": {"scheduling": {0: 2}},
    "ModelPruning": {"pruning_fn": "l1_unstructured"},
    "BatchSizeFinder": {},
    "LearningRateFinder": {},
    "OnExceptionCheckpoint": {"dirpath": "."},
}
WATCHING = {
    "DeviceStatsMonitor": {},
    "LearningRateMonitor": {},
    "ModelSummary": {},
    "RichModelSummary": {},
    "RichProgressBar": {},
    "SpikeDetection": {"rtol": 100},
    "ThroughputMonitor": {"batch_size_fn": len},
}


def callback(name, **arguments):
    return Path(f"--trainer.callbacks+={json.dumps({'class_path': name, 'init_args': arguments})}")


def fit(*callbacks, flags="", run_dir="run", **settings):
    _, config, *others = words([SMALL, flags])
    return library.fit(config, flags=others, run_dir=run_dir, trainer={"callbacks": list(callbacks)}, **settings)


@pytest.fixture
def lightnings_log():
    lines, handler, logger = [], logging.Handler(), logging.getLogger("pytorch_lightning")
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)


@pytest.mark.parametrize("name", REFUSED)
def test_a_callback_that_cannot_work_is_refused_before_anything_is_written(mnorm, name):
    with pytest.raises(library.ConfigError, match=f"^Leave out the callback {name}. [^\n]*$"):
        fit(getattr(shipped, name)(**REFUSED[name]))
    assert list(Path().iterdir()) == []


@pytest.mark.slow
def test_callbacks_that_only_watch_change_nothing_and_are_heard(mnorm, lightnings_log):
    mnorm.trained(SMALL, "plain")
    with pytest.warns(UserWarning, match="flops_per_batch"):
        result = fit(*(getattr(shipped, name)(**arguments) for name, arguments in WATCHING.items()))
    assert_same_run("run", "plain")
    assert result.callbacks == []
    tags, heard = " ".join(events("run").Tags()["scalars"]), "\n".join(lightnings_log)
    assert [tag for tag in ("DeviceStatsMonitor", "lr-AdamW", "train/samples") if tag not in tags] == []
    assert "Trainable params" in heard
    assert "GPU available" not in heard


@pytest.mark.slow
def test_a_csv_logger_gets_the_losses(mnorm):
    mnorm(FIT, "--run_dir run --trainer.logger CSVLogger --trainer.logger.save_dir mine")
    with open("mine/lightning_logs/version_0/metrics.csv") as file:
        losses = [float(row["train/loss"]) for row in csv.DictReader(file) if row["train/loss"]]
    assert losses == pytest.approx([loss for _, loss in curve("run", "train/loss")])


@pytest.mark.parametrize("name", ["simple", "advanced", "pytorch"])
@pytest.mark.slow
def test_a_profiler_gives_its_report(mnorm, lightnings_log, name):
    logger = Path('--trainer.logger={"class_path": "TensorBoardLogger", "init_args": {"save_dir": "mine"}}')
    mnorm(FIT, "--run_dir run --trainer.profiler", name, logger, callback("TQDMProgressBar"))
    assert "FIT Profiler Report" in "\n".join(lightnings_log)
    assert curve("mine/lightning_logs/version_0", "train/loss") == curve("run", "train/loss")


@pytest.mark.parametrize("name", ["EarlyStopping", "ModelCheckpoint"])
def test_a_metric_that_does_not_exist_gets_the_names_of_those_that_do(mnorm, name):
    (line,) = mnorm.refused(FIT, callback(name, monitor="val_loss")).splitlines()
    assert "val/cross_entropy" in line


@pytest.mark.slow
def test_a_spike_ends_the_run_in_one_line_and_it_resumes_without_the_callback(mnorm):
    spikes = callback("SpikeDetection", warmup=2, rtol=0, mode="max")
    assert "SpikeDetection ended the run" in mnorm.refused(FIT, "--run_dir run --trainer.max_steps 9", spikes)
    with pytest.warns(UserWarning, match="SpikeDetection"):
        assert "resumed at step" in mnorm("fit --run_dir run")


@pytest.mark.slow
def test_a_users_checkpoints_leave_the_runs_own_alone(mnorm, lightnings_log):
    mnorm.trained(SMALL, "plain")
    theirs = callback("ModelCheckpoint", monitor="val/cross_entropy", mode="max", filename="best", save_last="link")
    mnorm(FIT, "--run_dir run", theirs, callback("ModelCheckpoint", every_n_train_steps=1, save_top_k=-1, verbose=True))
    assert_same_run("run", "plain")
    assert not Path("run/checkpoints/last.ckpt").is_symlink()
    assert (
        checkpoint("run", "callbacks/best")["global_step"]
        == max(curve("run", "val/cross_entropy"), key=lambda p: p[1])[0]
    )
    assert [checkpoint("run", f"epoch=0-step={step}")["global_step"] for step in (1, 2, 3, 4)] == [1, 2, 3, 4]

    with pytest.warns(UserWarning, match="ModelCheckpoint"):  # it was saved just before its step's validation
        mnorm("fit --ckpt_path run/checkpoints/epoch=0-step=2.ckpt --run_dir branch")
    assert curve("branch", "val/accuracy") == curve("plain", "val/accuracy")


def test_no_callback_can_replace_the_runs_checkpoints(mnorm):
    saving = shipped.LambdaCallback(
        on_train_end=lambda trainer, _: trainer.save_checkpoint("run/checkpoints/best.ckpt")
    )
    with pytest.raises(library.ConfigError, match="which is the run's own"):
        fit(saving)


def test_a_state_that_could_not_be_read_back_is_refused_at_the_first_save(mnorm):
    class Remembering(pl.Callback):
        def state_dict(self):
            return {"place": Path("here")}

    with pytest.raises(library.ConfigError, match="state_dict.*Remembering"):
        fit(Remembering())


class Freeze(pl.Callback):
    def __init__(self, layer):
        self.layer = layer


def test_a_finished_run_is_not_returned_for_a_callback_with_other_arguments(mnorm):
    result = fit(Freeze("block1"))
    assert "block1" not in str(result.callbacks)
    assert fit(Freeze("block1")) == result
    with pytest.raises(library.ConfigError, match="Freeze"):
        fit(Freeze("block2"))


class Scale(pl.Callback):
    def __init__(self, factors):
        self.by_layer = dict(enumerate(factors))


def scaling(factor):
    return shipped.LambdaCallback(on_before_backward=lambda trainer, model, loss: loss.mul_(factor))


def test_callbacks_are_told_apart_by_lists_functions_and_arguments_kept_under_other_names():
    makers = [
        *(lambda layers=layers: Freeze(list(layers)) for layers in ("ab", "ac")),
        *(lambda factors=factors: Scale(factors) for factors in ([1, 2], [1, 3])),
        *(lambda step=step: Freeze(torch.arange(9)[::step]) for step in (2, 3)),
        *(lambda factor=factor: scaling(factor) for factor in (2, 3)),
        lambda: shipped.LambdaCallback(on_before_backward=lambda trainer, model, loss: loss.neg_()),
        lambda: shipped.LambdaCallback(on_after_backward=lambda trainer, model: None),
    ]
    names, again = (callback_names([make() for make in makers], ()) for _ in range(2))
    assert len(names) == len(makers)
    assert names == again
    unset = callback_names([Freeze(None)], ())
    assert callback_names([Freeze(["a"])], recorded=unset) != unset


def stopping_at_step_4():
    """Nothing improves by a whole 1, so the second validation exhausts it."""
    return shipped.EarlyStopping("val/accuracy", mode="max", min_delta=1, patience=1)


@pytest.mark.slow
def test_an_early_stop_is_recorded_reported_and_kept_across_a_resume(mnorm):
    longer = "--trainer.max_steps 8"
    result = fit(stopping_at_step_4(), flags=longer, run_dir="runs/unbroken")
    assert (result.steps_trained, results("runs/unbroken")["steps_trained"]) == (4, 4)
    assert "stopped early, after 4 of 8 steps" in str(result)
    for step, during in ((1, "train"), (4, "val"), (4, "test")):
        with pytest.raises(library.Stopped):
            fit(stopping_at_step_4(), Signal(step, during), flags=longer, run_dir=during)
        assert fit(stopping_at_step_4(), flags=longer, run_dir=during).steps_trained == 4
        assert_same_run(during, "runs/unbroken")

    with pytest.warns(UserWarning, match="EarlyStopping"):
        assert "resumes without it" in mnorm("fit --run_dir runs/unbroken --trainer.max_steps 9")
    (span,) = results("runs/unbroken")["callbacks"]
    assert span["name"] == "EarlyStopping(monitor=val/accuracy, min_delta=1, patience=1, mode=max)"
    assert (span["from_step"], span["until_step"], results("runs/unbroken")["steps_trained"]) == (0, 4, 9)


def test_a_timer_that_leaves_no_time(mnorm):
    assert "before its first update" in mnorm.refused(FIT, callback("Timer", duration="00:00:00:00"))


@pytest.mark.slow
def test_averaged_weights_are_tested_recorded_and_resumed(mnorm):
    seen = []
    watch = shipped.LambdaCallback(
        on_train_batch_end=lambda _, model, *a: seen.append(next(model.parameters()).clone())
    )
    fit(shipped.WeightAveraging(), watch, run_dir="mean")
    first_weight = next(value for key, value in checkpoint("mean")["state_dict"].items() if key.endswith("weight"))
    torch.testing.assert_close(first_weight, torch.stack(seen).mean(0))

    moving = callback("EMAWeightAveraging", decay=0.5)
    mnorm(FIT, "--run_dir unbroken", moving)
    assert [span["name"] for span in results("unbroken")["callbacks"]] == ["EMAWeightAveraging(decay=0.5)"]
    assert mnorm.run(FIT, "--run_dir run", moving, fault("Signal", step=1)).status == 143
    assert "Give that callback again" in mnorm.refused(FIT, "--run_dir run")
    mnorm(FIT, "--run_dir run", moving)
    assert_same_run("run", "unbroken")
    assert "both average the weights" in mnorm.refused(FIT, moving, "--model.average_decay 0.9")


class PlainSGD(ProtoNet):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


class Stepped(PlainSGD):
    interval = "step"

    def configure_optimizers(self):
        halving = torch.optim.lr_scheduler.StepLR(optimizer := super().configure_optimizers(), 1, 0.5)
        return [optimizer], [{"scheduler": halving, "interval": self.interval}]


class ByEpoch(Stepped):
    interval = "epoch"


@pytest.mark.slow
def test_a_subclass_keeps_its_own_optimizer_and_schedule(mnorm):
    fit(algorithm=PlainSGD, run_dir="plain")
    assert [rate for _, rate in curve("plain", "lr/0")] == [0.5] * 4
    with pytest.raises(library.Stopped):
        fit(Signal(1), algorithm=Stepped)
    fit(algorithm=Stepped)
    assert [rate for _, rate in curve("run", "lr/0")] == [0.5, 0.25, 0.125, 0.0625]
    with pytest.raises(library.ConfigError, match="StepLR would never step"):
        fit(algorithm=ByEpoch, run_dir="epochs")

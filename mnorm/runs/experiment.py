"""The data, model and trainer of a config. The settings are checked before any image is read."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from data_modules.protocol import Protocol
from mnorm.algorithms import Algorithm
from mnorm.backbones.pretrained import weights_from_checkpoint
from mnorm.config.components import build_model
from mnorm.config.parser import ParsedConfig
from mnorm.errors import ConfigError, Stopped
from mnorm.runs.checkpoints import SavedCheckpoint, load_weights
from mnorm.runs.curves import LogHyperparameters, RunLogger
from mnorm.runs.data_check import suggesting_download
from mnorm.runs.first_stage import first_stage, images_seen_by, refuse_leak, saw_only_training_classes
from mnorm.runs.folder import RunFolder
from mnorm.runs.precision import settle_precision
from mnorm.runs.trainer import as_list, build_trainer
from mnorm.text import show


class Experiment:
    """Reads no images and writes nothing until `prepare`.

    Attributes:
        default_dir: The folder in which a new run gets its `version_N`.
        callbacks: Those that the user gave.
    """

    model: Algorithm
    pretrained_on_own_split = False

    def __init__(self, parsed: ParsedConfig, run_dir: Path | None, trains: bool) -> None:
        parsed.check()
        config = parsed.config
        self.data = parsed.components.build_data(config, parsed.request.plugins if trains else None)
        name = "_".join(re.sub(r"[^\w.]", "", part) for part in (config.dataset, config.algorithm, config.norm))
        self.default_dir = Path(config.trainer.get("default_root_dir", "lightning_logs")) / name
        # Under SLURM, Lightning resumes from any hpc checkpoint in its root directory, so that must be the run's.
        arguments = parsed.trainer_arguments() | {"default_root_dir": run_dir or self.default_dir}
        self.callbacks = as_list(arguments["callbacks"])
        self.trainer, self.stopping = build_trainer(arguments)
        self.config = settle_precision(config, self.trainer)
        self.parsed = replace(parsed, config=self.config)
        self.trainer.callbacks.append(LogHyperparameters(self.config.stored().flat()))

    def print(self, *lines: object) -> None:
        if self.trainer.is_global_zero:
            show(*lines)

    def use_images_of(self, checkpoint: SavedCheckpoint) -> None:
        """If the checkpoint lies in its run's folder, the run's files are read and split as they were then."""
        if (folder := RunFolder.of_checkpoint(checkpoint.path)) is not None:
            folder.restore_images(self.data)

    def prepare(self, stage: str, checkpoint: SavedCheckpoint | None) -> None:
        """Builds the model, with the checkpoint's weights if there is one, then decodes and checks the data."""
        with suggesting_download(self.parsed):
            if stage == "fit":
                self.data.check_shares(self.trainer.world_size, self.trainer.accumulate_grad_batches)
            spec = self.data.spec
        if checkpoint is not None:
            _refuse_other_training_data(checkpoint.record.protocol, self.data.protocol())
        with nullcontext() if checkpoint is None else weights_from_checkpoint(checkpoint.content):
            self.model = build_model(self.parsed.components.algorithm, spec, self.config, self.parsed.request.plugins)
        if checkpoint is not None:
            load_weights(self.model, checkpoint)
            self.pretrained_on_own_split = checkpoint.record.pretrained_on_own_split
        elif earlier := first_stage(self.config.model.get("pretrained")):
            refuse_leak(earlier, self.data)
            for seen in images_seen_by(earlier):
                self.data.count_as_trained_on(seen)
            is_few_shot = not self.data.has_fixed_classes
            self.pretrained_on_own_split = is_few_shot and saw_only_training_classes(earlier, self.data)
        self.data.setup(stage)
        self.print(*self.data.describe())
        if self.saw_test_classes:
            self.print(
                f"WARNING: if {self.config.model['pretrained']} was trained on ImageNet, it has seen test classes "
                f"of {self.data.title}. The result will say so, and cannot be compared with published figures."
            )

    @property
    def saw_test_classes(self) -> bool:
        is_from_elsewhere = self.config.model.get("pretrained") is not None and not self.pretrained_on_own_split
        return self.data.tests_on_imagenet and is_from_elsewhere

    @contextmanager
    def logging_to(self, folder: RunFolder, first_step: int | None = None) -> Iterator[RunLogger | None]:
        """Opens the folder's own logger, unless `trainer.logger` is false."""
        is_off = self.config.trainer.get("logger") is False
        with nullcontext() if is_off else RunLogger(folder.path, first_step).opened() as logger:
            yield logger

    @contextmanager
    def running(self) -> Iterator[None]:
        """Inside, a signal requests a stop, and an error ends the ranks that this process started."""
        try:
            with self.stopping.listening():
                yield
        except Stopped:
            raise  # all ranks have agreed to stop
        except BaseException:
            self.trainer.kill_launched_ranks()  # or they would wait forever for this one
            raise
        finally:
            self.trainer.stop_loader_processes()


def _refuse_other_training_data(saved: Protocol, now: Protocol) -> None:
    if now.target in (saved.sources or ()):
        raise ConfigError(
            f"data.target is {now.target}, but this checkpoint was trained on that domain. "
            f"Its unseen domain is {saved.target}."
        )
    if saved.training_split != now.training_split:
        how = f"The checkpoint's split: {saved.split_rule}. This one: {now.split_rule}."
        if saved.split_rule == now.split_rule:
            how = "Its training or validation part has other classes, domains or images."
        raise ConfigError(
            "This data is split differently from the checkpoint's, so its held-out part may have been trained "
            f"on. {how} Give the same images, lists and source domains as in training."
        )

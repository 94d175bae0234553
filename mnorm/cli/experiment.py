"""The data, model and trainer that a config describes, built in the order that refuses soonest."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from data_modules import DATASETS
from data_modules.batches import Split
from mnorm.algorithms import ALGORITHMS, Algorithm
from mnorm.analysis.layers import describe_layers
from mnorm.backbones.pretrained import weights_from_checkpoint
from mnorm.cli.data import offering_download
from mnorm.cli.parsing import ParsedConfig
from mnorm.cli.settings import experiment_of
from mnorm.cli.trainer import build_trainer, check_trainer_settings
from mnorm.errors import ConfigError, RunError
from mnorm.norms import NormFactory
from mnorm.runs.checkpoint_files import RunRecord, SavedCheckpoint
from mnorm.runs.results import collect_results, source_results
from mnorm.runs.stopping import Stopped


def check_config(config: dict[str, Any]) -> None:
    """Refuses what no data and no machine could make work."""
    norm = NormFactory(config["model"]["norm"], **(config["model"]["norm_options"] or {}))
    ALGORITHMS[config["algorithm"]].check_pairing(norm, DATASETS[config["dataset"]].setting)
    check_trainer_settings(config["trainer"])


class Experiment:
    """Reads no data and writes nothing until `prepare`."""

    model: Algorithm

    def __init__(self, parsed: ParsedConfig, run_dir: Path | None) -> None:
        self.config = config = parsed.as_dict()
        self.algorithm = parsed.algorithm
        check_config(config)
        self.data = parsed.dataset(**config["data"], seed=config["seed_everything"])
        name = f"{config['dataset']}_{config['algorithm']}_{config['model']['norm']}"
        self.home = Path(config["trainer"].get("default_root_dir", "lightning_logs")) / name  # of new run folders
        # Under SLURM, Lightning loads any hpc checkpoint in its root directory unasked, so that must be ours.
        arguments = parsed.trainer_arguments() | {"default_root_dir": run_dir or self.home}
        self.trainer, self.stop = build_trainer(arguments)

    def say(self, *lines: str) -> None:
        if self.trainer.is_global_zero:
            print(*lines, sep="\n", flush=True)

    def prepare(self, stage: str, checkpoint: SavedCheckpoint | None) -> None:
        """Builds the model, with the checkpoint's weights if there is one, and decodes and checks the data."""
        with offering_download(self.config):
            spec = self.data.spec
        if stage == "fit":
            self.data.check_shares(self.trainer.world_size, self.trainer.accumulate_grad_batches)
        if checkpoint is not None:
            self._refuse_other_training_data(checkpoint)
        with nullcontext() if checkpoint is None else weights_from_checkpoint():
            self.model = self.algorithm(spec, **self.config["model"])
        if checkpoint is not None:
            self.load_weights(checkpoint)
        self.data.setup(stage)
        self.say(*self.data.describe())
        if self.saw_test_classes:
            self.say(
                f"WARNING: if {self.config['model']['pretrained']} was trained on ImageNet, it has seen test classes "
                f"of {self.data.title}. The result will say so, and cannot be compared with published figures."
            )

    @property
    def saw_test_classes(self) -> bool:
        return self.data.tests_on_imagenet and self.config["model"]["pretrained"] is not None

    def _refuse_other_training_data(self, checkpoint: SavedCheckpoint) -> None:
        saved, now = checkpoint.record.protocol, self.data.protocol()
        if now.get("target") in saved.get("sources", ()):
            raise ConfigError(
                f"data.target is {now['target']}, but this checkpoint was trained on that domain. "
                f"Its unseen domain is {saved['target']}."
            )
        if saved.get("training_split") != now["training_split"]:
            raise ConfigError(
                "This data is split otherwise than the checkpoint's, so its held-out part may have been trained "
                f"on. The checkpoint's split: {saved.get('split_rule')}. This one: {now['split_rule']}. Set "
                "--data.root and --data.lists to copies of the same images and lists."
            )

    def load_weights(self, checkpoint: SavedCheckpoint) -> None:
        try:
            self.model.load_state_dict(checkpoint.content["state_dict"])
        except RuntimeError as error:
            raise ConfigError(
                f"The weights in {checkpoint.path} do not fit the network for these settings. This model is "
                "tied to the data.image_size or data.ways of its training: leave those as they were."
            ) from error

    @contextmanager
    def running(self) -> Iterator[None]:
        """Inside, signals ask for a stop. An error ends the ranks that this process started."""
        try:
            with self.stop.listening():
                yield
        except Stopped:
            raise  # all ranks have agreed on it
        except BaseException:
            for process in getattr(self.trainer.strategy.launcher, "procs", []):
                process.kill()  # or they would wait for this one in their next collective
            raise

    def evaluate(self, split: Split, record: RunRecord, step: int) -> dict[str, Any]:
        """Scores the model as it is, and returns the contents of results.json."""
        started = time.monotonic()
        run = self.trainer.test if split == "test" else self.trainer.validate
        run(self.model, self.data, verbose=False)
        assert self.model.evaluation is not None
        if not math.isfinite(self.model.evaluation.cross_entropy):
            raise RunError("The model's outputs are not finite, so it has no accuracy. Try --trainer.precision 32.")
        protocol = self.data.protocol() | {"pretraining_saw_test_classes": self.saw_test_classes}
        record = replace(record, config=experiment_of(self.config), protocol=protocol)
        results = collect_results(split, self.model, self.trainer, record, step, time.monotonic() - started)
        results |= source_results(self.model.evaluation, self.data.parts(split))
        model = self.model.to(self.trainer.strategy.root_device).eval()
        return results | {"layers": describe_layers(model, self.data.evaluation_batches(split))}

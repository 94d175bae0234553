"""The classes and objects that a config's names stand for, and how they are built."""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pytorch_lightning import seed_everything
from pytorch_lightning.utilities.seed import isolate_rng
from torch.utils.data import Dataset

from data_modules import DataModule, DataSpec
from data_modules.pairings import for_torch_dataset
from mnorm.algorithms import Algorithm
from mnorm.config.plugins import Plugins
from mnorm.config.settings import Config
from mnorm.errors import ConfigError


@dataclass(frozen=True)
class Components:
    """What decides which `model` and `data` keys a config has.

    Attributes:
        torch_dataset: The user's Dataset, or the class or function that returns it, if `data_module` wraps one.
    """

    algorithm: type[Algorithm]
    data_module: type[DataModule]
    torch_dataset: Any = None

    @classmethod
    def load(cls, algorithm_name: Any, dataset_name: Any, has_target: bool, plugins: Plugins) -> "Components":
        """A torch Dataset gets the algorithm's setting. Episodes span domains if the config has a `data.target`."""
        algorithm, dataset = plugins.load("algorithm", algorithm_name), plugins.load("dataset", dataset_name)
        if isinstance(dataset, type) and issubclass(dataset, DataModule):
            return cls(algorithm, dataset)
        return cls(algorithm, for_torch_dataset(algorithm.settings, has_target), dataset)

    @property
    def dataset_keys(self) -> tuple[str, ...]:
        """The `data` keys that go to the user's class or function, and not to the data module."""
        if self.torch_dataset is None or isinstance(self.torch_dataset, Dataset):
            return ()
        takes_root = "root" in inspect.signature(self.torch_dataset).parameters
        return ("root", "dataset_options") if takes_root else ("dataset_options",)

    def build_data(self, config: Config, plugins: Plugins | None = None) -> DataModule:
        """Only training needs `plugins`, for the user's transform."""
        arguments = {key: value for key, value in config.data.items() if key not in (*self.dataset_keys, "transform")}
        if plugins is not None and config.data.get("transform") is not None:
            arguments["transform"] = plugins.load("data.transform", config.data["transform"])
        if self.torch_dataset is not None:
            arguments["dataset"] = self._build_dataset(config) if self.dataset_keys else self.torch_dataset
        return self.data_module(**arguments, seed=config.seed_everything)

    def _build_dataset(self, config: Config) -> Any:
        options = dict(config.data["dataset_options"] or {})
        if config.data.get("root") is not None:
            if "root" in options:
                raise ConfigError("The root is given as data.root and in data.dataset_options. Keep data.root.")
            options["root"] = config.data["root"]
        try:
            inspect.signature(self.torch_dataset).bind(**options)
        except TypeError as error:
            raise ConfigError(
                f"{config.dataset} cannot be called: {error}. Give its arguments with --data.root and "
                "--data.dataset_options.NAME VALUE."
            ) from error
        with seeded_globally(0):  # so that a random subset is the same for every seed of a run, and every rank
            return self.torch_dataset(**options)


def build_model(algorithm: type[Algorithm], spec: DataSpec, config: Config, plugins: Plugins) -> Algorithm:
    loaded = {
        key: plugins.load(f"model.{key}", config.model[key]) for key in ("norm", "backbone") if key in config.model
    }
    return algorithm(spec, **config.model | loaded)


@contextmanager
def seeded_globally(seed: int) -> Iterator[None]:
    """Seeds the global random number generators, and restores the caller's afterwards."""
    before = {name: os.environ.get(name) for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")}  # Lightning sets these
    try:
        with isolate_rng(include_cuda=False):
            seed_everything(seed, workers=True, verbose=False)
            yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

"""Normalization as one switch, for few-shot learning and domain generalization."""

import gc
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from data_modules import DataError as DataError
    from mnorm.config.settings import Config as Config
    from mnorm.errors import ConfigError as ConfigError
    from mnorm.errors import RunError as RunError
    from mnorm.errors import Stopped as Stopped
    from mnorm.inference.adapting import Adapted as Adapted
    from mnorm.inference.adapting import adapt as adapt
    from mnorm.inference.classifier import Classifier as Classifier
    from mnorm.norms import NormalizedNetwork as NormalizedNetwork
    from mnorm.norms import convert as convert
    from mnorm.reports.reporting import Report as Report
    from mnorm.reports.reporting import report as report
    from mnorm.runs.evaluating import evaluate as evaluate
    from mnorm.runs.fitting import fit as fit
    from mnorm.runs.fitting import load_config as load_config
    from mnorm.runs.results import Result as Result
    from mnorm.sweeps.each_target import fit_each_target as fit_each_target
    from mnorm.sweeps.running import sweep as sweep

__version__ = "0.3.0"

_MODULES = {
    "Adapted": "mnorm.inference.adapting",
    "Classifier": "mnorm.inference.classifier",
    "Config": "mnorm.config.settings",
    "ConfigError": "mnorm.errors",
    "DataError": "data_modules",
    "NormalizedNetwork": "mnorm.norms",
    "Report": "mnorm.reports.reporting",
    "Result": "mnorm.runs.results",
    "RunError": "mnorm.errors",
    "Stopped": "mnorm.errors",
    "adapt": "mnorm.inference.adapting",
    "convert": "mnorm.norms",
    "evaluate": "mnorm.runs.evaluating",
    "fit": "mnorm.runs.fitting",
    "fit_each_target": "mnorm.sweeps.each_target",
    "load_config": "mnorm.runs.fitting",
    "report": "mnorm.reports.reporting",
    "sweep": "mnorm.sweeps.running",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `mnorm --help` does not wait for torch.
    if name not in _MODULES:
        raise AttributeError(f"module 'mnorm' has no attribute {name!r}")
    collects = gc.isenabled()
    gc.disable()  # or the collector walks through torch's objects again and again, which is a seventh of the time
    try:
        return getattr(import_module(_MODULES[name]), name)
    finally:
        if collects:
            gc.enable()


def __dir__() -> list[str]:
    return [*globals(), *__all__]  # for a notebook's completion

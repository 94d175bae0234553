"""Which of Lightning's trainer settings a run supports, and their defaults."""

from typing import Any

from mnorm.errors import ConfigError, check_count, check_number

TRAINER_DEFAULTS = {"devices": 1, "val_check_interval": 500, "log_every_n_steps": 10, "num_sanity_val_steps": 0}

SHORT_PRECISIONS = {"16": "16-mixed", "bf16": "bf16-mixed", "32": "32-true", "64": "64-true"}
PRECISIONS = (*SHORT_PRECISIONS.values(), "16-true", "bf16-true", "transformer-engine", "transformer-engine-float16")

_NO_EPOCHS = "A run has no epochs: set trainer.max_steps and trainer.val_check_interval, in updates."
UNSUPPORTED = {
    "max_epochs": _NO_EPOCHS,
    "min_epochs": _NO_EPOCHS,
    "limit_train_batches": _NO_EPOCHS,
    "overfit_batches": _NO_EPOCHS,
    "check_val_every_n_epoch": _NO_EPOCHS,
    "reload_dataloaders_every_n_epochs": _NO_EPOCHS,
    "sync_batchnorm": "It would pool the moments of different tasks, and it does not know mnorm's layers.",
    "enable_checkpointing": "The test needs the best checkpoint.",
    "barebones": "The test needs the best checkpoint.",
}


def check_trainer_settings(settings: dict[str, Any]) -> None:
    """`settings` holds the keys that differ from Lightning's defaults."""
    for key, reason in UNSUPPORTED.items():
        if key in settings:
            raise ConfigError(f"Leave out trainer.{key}. {reason}")
    for key in ("max_steps", "val_check_interval"):
        check_count(f"trainer.{key} (in updates)", settings.get(key))
    check_number("trainer.min_steps", settings.get("min_steps", 0), maximum=settings["max_steps"])
    check_count("trainer.accumulate_grad_batches", settings.get("accumulate_grad_batches", 1))
    check_count("trainer.log_every_n_steps", settings.get("log_every_n_steps", 1))
    check_number("trainer.gradient_clip_val", settings.get("gradient_clip_val", 0))
    for key in ("limit_val_batches", "limit_test_batches"):
        if settings.get(key) == 0:
            raise ConfigError(f"trainer.{key} cannot be 0: a run chooses a checkpoint and tests it. Try 1.")

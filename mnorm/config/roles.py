"""The role of each setting, declared once. Resuming, `evaluate`, sweeps and reports all read this table."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any


class Role(Enum):
    EXPERIMENT = auto()  # fixed for a run and for all tests of it
    TEST = auto()  # fixed for a run, but a later test may change it
    FREE = auto()  # stored with a run, but may change at any time
    MACHINE = auto()  # not stored in a checkpoint: it concerns one machine, or can name a class to import


@dataclass(frozen=True)
class Setting:
    """How one setting is treated.

    Attributes:
        may_change_on_resume: Whether a resumed run may change it, within the rules in `runs/resuming.py`.
        is_data_path: Whether it says where the data is. The data's fingerprint shows if the images changed too.
        chooses_test_set: Whether it decides which episodes or images are scored, and so a report's column.
        shapes_training: Whether a report shows its value in training, when a test has changed it.
        shown_by_protocol: Whether the data's fingerprints show all its effects, so that a report need not compare it.
        same_as_unset: The values that mean the same as leaving it out.
    """

    role: Role
    may_change_on_resume: bool = False
    is_data_path: bool = False
    chooses_test_set: bool = False
    shapes_training: bool = False
    shown_by_protocol: bool = False
    same_as_unset: tuple[Any, ...] = ()


SETTINGS = {
    "save_minutes": Setting(Role.MACHINE),
    "model.compile": Setting(Role.MACHINE),
    "model.optimizer": Setting(Role.EXPERIMENT, same_as_unset=("adamw",)),
    "model.momentum": Setting(Role.EXPERIMENT, same_as_unset=(0.9,)),
    "model.equal_head": Setting(Role.EXPERIMENT, same_as_unset=(False,)),
    "model.learn_inner_lr": Setting(Role.EXPERIMENT, same_as_unset=(False,)),
    "model.query_mode": Setting(Role.TEST, same_as_unset=("all",)),
    "model.inner_lr": Setting(Role.TEST, shapes_training=True),
    "model.test_inner_steps": Setting(Role.TEST),
    "model.samples": Setting(Role.TEST),
    "model.choose_by": Setting(Role.EXPERIMENT, same_as_unset=("accuracy",)),
    "data.root": Setting(Role.FREE, is_data_path=True),
    "data.lists": Setting(Role.FREE, is_data_path=True),
    "data.num_workers": Setting(Role.FREE),
    "data.cache_dir": Setting(Role.MACHINE),
    **{
        f"data.{key}": Setting(Role.EXPERIMENT, shown_by_protocol=True)
        for key in ("keep_apart", "literal", "ignore", "upright", "skip_images")
    },
    "data.bit_depth": Setting(Role.TEST),
    "data.value_range": Setting(Role.TEST),
    "data.ways": Setting(Role.TEST, chooses_test_set=True, shapes_training=True),
    "data.shots": Setting(Role.TEST, chooses_test_set=True, shapes_training=True),
    "data.queries": Setting(Role.TEST, chooses_test_set=True, shapes_training=True),
    "data.image_size": Setting(Role.TEST, chooses_test_set=True, shapes_training=True),
    "data.sources": Setting(Role.EXPERIMENT, chooses_test_set=True),
    "data.target": Setting(Role.TEST, chooses_test_set=True),
    "data.site_images": Setting(Role.TEST, chooses_test_set=True),
    "data.site_of_one_class": Setting(Role.TEST, chooses_test_set=True),
    "data.even_classes": Setting(Role.EXPERIMENT, same_as_unset=(False,)),
    "data.test_sources": Setting(Role.TEST, chooses_test_set=True),
    "data.test_episodes": Setting(Role.TEST, chooses_test_set=True),
    "data.eval_seed": Setting(Role.TEST, chooses_test_set=True),
    "data.skip_broken": Setting(Role.TEST, chooses_test_set=True),
    "data.val_sources": Setting(Role.TEST),
    "data.val_episodes": Setting(Role.TEST),
    "data.eval_batch_size": Setting(Role.TEST),
    "trainer.max_steps": Setting(Role.EXPERIMENT, may_change_on_resume=True),
    "trainer.min_steps": Setting(Role.EXPERIMENT),
    "trainer.val_check_interval": Setting(Role.EXPERIMENT),
    "trainer.gradient_clip_val": Setting(Role.EXPERIMENT),
    "trainer.gradient_clip_algorithm": Setting(Role.EXPERIMENT, same_as_unset=("norm",)),
    "trainer.accumulate_grad_batches": Setting(Role.TEST, may_change_on_resume=True, same_as_unset=(1,)),
    "trainer.precision": Setting(Role.TEST, shapes_training=True, same_as_unset=(32, "32", "32-true")),
    "trainer.limit_val_batches": Setting(Role.TEST),
    "trainer.limit_test_batches": Setting(Role.TEST, chooses_test_set=True),
    "trainer.deterministic": Setting(Role.FREE),  # stored, since exact resuming on a GPU depends on it
    "trainer.benchmark": Setting(Role.FREE),
    "trainer.log_every_n_steps": Setting(Role.FREE),
}


def setting(key: str) -> Setting:
    """A key that is not in the table belongs to the experiment. One of the trainer's belongs to the machine."""
    return SETTINGS.get(key) or Setting(Role.MACHINE if key.startswith("trainer.") else Role.EXPERIMENT)

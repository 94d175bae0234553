"""The role of each setting, declared once. Resuming, `evaluate`, sweeps and reports all read this table."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any


class KeyRole(Enum):
    EXPERIMENT = auto()  # fixed for a run and for all tests of it
    TEST = auto()  # fixed for a run, but a later test may change it
    FREE = auto()  # stored with a run, but may change at any time
    MACHINE = auto()  # not stored in a checkpoint: it concerns one machine, or can name a class to import


@dataclass(frozen=True)
class Treatment:
    """How one setting is treated.

    Attributes:
        may_change_on_resume: Whether a resumed run may change it, within the rules in `runs/resuming.py`.
        is_data_path: Whether it says where the data is. The data's fingerprint shows if the images changed too.
        chooses_test_set: Whether it decides which episodes or images are scored, and so a report's column.
        shapes_training: Whether a report shows its value in training, when a test has changed it.
        shown_by_protocol: Whether the data's fingerprints show all its effects, so that a report need not compare it.
        same_as_unset: The values that mean the same as leaving it out.
    """

    role: KeyRole
    may_change_on_resume: bool = False
    is_data_path: bool = False
    chooses_test_set: bool = False
    shapes_training: bool = False
    shown_by_protocol: bool = False
    same_as_unset: tuple[Any, ...] = ()


SETTINGS = {
    "save_minutes": Treatment(KeyRole.MACHINE),
    "model.compile": Treatment(KeyRole.MACHINE),
    "model.cuda_graphs": Treatment(KeyRole.MACHINE),
    "model.optimizer": Treatment(KeyRole.EXPERIMENT, same_as_unset=("adamw",)),
    "model.momentum": Treatment(KeyRole.EXPERIMENT, same_as_unset=(0.9,)),
    "model.torch_dropout": Treatment(KeyRole.EXPERIMENT, same_as_unset=(False,)),
    "model.equal_head": Treatment(KeyRole.EXPERIMENT, same_as_unset=(False,)),
    "model.learn_inner_lr": Treatment(KeyRole.EXPERIMENT, same_as_unset=(False,)),
    "model.query_mode": Treatment(KeyRole.TEST, same_as_unset=("all",)),
    "model.inner_lr": Treatment(KeyRole.TEST, shapes_training=True),
    "model.test_inner_steps": Treatment(KeyRole.TEST),
    "model.samples": Treatment(KeyRole.TEST),
    "model.choose_by": Treatment(KeyRole.EXPERIMENT, same_as_unset=("accuracy",)),
    "data.root": Treatment(KeyRole.FREE, is_data_path=True),
    "data.lists": Treatment(KeyRole.FREE, is_data_path=True),
    "data.num_workers": Treatment(KeyRole.FREE),
    "data.cache_dir": Treatment(KeyRole.MACHINE),
    **{
        f"data.{key}": Treatment(KeyRole.EXPERIMENT, shown_by_protocol=True)
        for key in ("keep_apart", "literal", "ignore", "upright", "skip_images")
    },
    "data.bit_depth": Treatment(KeyRole.TEST),
    "data.value_range": Treatment(KeyRole.TEST),
    "data.ways": Treatment(KeyRole.TEST, chooses_test_set=True, shapes_training=True),
    "data.shots": Treatment(KeyRole.TEST, chooses_test_set=True, shapes_training=True),
    "data.queries": Treatment(KeyRole.TEST, chooses_test_set=True, shapes_training=True),
    "data.image_size": Treatment(KeyRole.TEST, chooses_test_set=True, shapes_training=True),
    "data.sources": Treatment(KeyRole.EXPERIMENT, chooses_test_set=True),
    "data.target": Treatment(KeyRole.TEST, chooses_test_set=True),
    "data.site_images": Treatment(KeyRole.TEST, chooses_test_set=True),
    "data.site_of_one_class": Treatment(KeyRole.TEST, chooses_test_set=True),
    "data.even_classes": Treatment(KeyRole.EXPERIMENT, same_as_unset=(False,)),
    "data.test_sources": Treatment(KeyRole.TEST, chooses_test_set=True),
    "data.test_episodes": Treatment(KeyRole.TEST, chooses_test_set=True),
    "data.eval_seed": Treatment(KeyRole.TEST, chooses_test_set=True),
    "data.skip_broken": Treatment(KeyRole.TEST, chooses_test_set=True),
    "data.val_sources": Treatment(KeyRole.TEST),
    "data.val_episodes": Treatment(KeyRole.TEST),
    "data.eval_batch_size": Treatment(KeyRole.TEST),
    "trainer.max_steps": Treatment(KeyRole.EXPERIMENT, may_change_on_resume=True),
    "trainer.min_steps": Treatment(KeyRole.EXPERIMENT),
    "trainer.val_check_interval": Treatment(KeyRole.EXPERIMENT),
    "trainer.gradient_clip_val": Treatment(KeyRole.EXPERIMENT),
    "trainer.gradient_clip_algorithm": Treatment(KeyRole.EXPERIMENT, same_as_unset=("norm",)),
    "trainer.accumulate_grad_batches": Treatment(KeyRole.TEST, may_change_on_resume=True, same_as_unset=(1,)),
    "trainer.precision": Treatment(KeyRole.TEST, shapes_training=True, same_as_unset=(32, "32", "32-true")),
    "trainer.limit_val_batches": Treatment(KeyRole.TEST),
    "trainer.limit_test_batches": Treatment(KeyRole.TEST, chooses_test_set=True),
    "trainer.deterministic": Treatment(KeyRole.FREE),  # stored, since exact resuming on a GPU depends on it
    "trainer.benchmark": Treatment(KeyRole.FREE),
    "trainer.log_every_n_steps": Treatment(KeyRole.FREE),
}


def setting(key: str) -> Treatment:
    """A key that is not in the table belongs to the experiment. One of the trainer's belongs to the machine."""
    return SETTINGS.get(key) or Treatment(KeyRole.MACHINE if key.startswith("trainer.") else KeyRole.EXPERIMENT)

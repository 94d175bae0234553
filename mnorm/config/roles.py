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
class KeyRules:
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


READING = (  # how files are read belongs to those files
    *("subfolders", "levels", "split_names", "columns", "groups_span_domains", "encoding", "ignore", "literal"),
    *("keep_apart", "rules_version"),
)
SETTINGS = {
    "save_minutes": KeyRules(KeyRole.MACHINE),
    "model.compile": KeyRules(KeyRole.MACHINE),
    "model.cuda_graphs": KeyRules(KeyRole.MACHINE),
    "model.optimizer": KeyRules(KeyRole.EXPERIMENT, same_as_unset=("adamw",)),
    "model.momentum": KeyRules(KeyRole.EXPERIMENT, same_as_unset=(0.9,)),
    "model.equal_head": KeyRules(KeyRole.EXPERIMENT, same_as_unset=(False,)),
    "model.learn_inner_lr": KeyRules(KeyRole.EXPERIMENT, same_as_unset=(False,)),
    "model.query_mode": KeyRules(KeyRole.TEST, same_as_unset=("all",)),
    "model.inner_lr": KeyRules(KeyRole.TEST, shapes_training=True),
    "model.test_inner_steps": KeyRules(KeyRole.TEST),
    "model.samples": KeyRules(KeyRole.TEST),
    "model.choose_by": KeyRules(KeyRole.EXPERIMENT, same_as_unset=("accuracy",)),
    "data.root": KeyRules(KeyRole.FREE, is_data_path=True),
    "data.lists": KeyRules(KeyRole.FREE, is_data_path=True),
    "data.num_workers": KeyRules(KeyRole.FREE),
    "data.cache_dir": KeyRules(KeyRole.MACHINE),
    "data.skip_images": KeyRules(KeyRole.EXPERIMENT, shown_by_protocol=True),
    **{f"data.{key}": KeyRules(KeyRole.TEST, shown_by_protocol=True) for key in READING},
    "data.bit_depth": KeyRules(KeyRole.TEST),
    "data.value_range": KeyRules(KeyRole.TEST),
    "data.ways": KeyRules(KeyRole.TEST, chooses_test_set=True, shapes_training=True),
    "data.shots": KeyRules(KeyRole.TEST, chooses_test_set=True, shapes_training=True),
    "data.queries": KeyRules(KeyRole.TEST, chooses_test_set=True, shapes_training=True),
    "data.image_size": KeyRules(KeyRole.TEST, chooses_test_set=True, shapes_training=True),
    "data.sources": KeyRules(KeyRole.EXPERIMENT, chooses_test_set=True),
    "data.target": KeyRules(KeyRole.TEST, chooses_test_set=True),
    "data.site_images": KeyRules(KeyRole.TEST, chooses_test_set=True),
    "data.site_of_one_class": KeyRules(KeyRole.TEST, chooses_test_set=True),
    "data.even_classes": KeyRules(KeyRole.EXPERIMENT, same_as_unset=(False,)),
    "data.test_sources": KeyRules(KeyRole.TEST, chooses_test_set=True),
    "data.test_episodes": KeyRules(KeyRole.TEST, chooses_test_set=True),
    "data.eval_seed": KeyRules(KeyRole.TEST, chooses_test_set=True),
    "data.skip_broken": KeyRules(KeyRole.TEST, chooses_test_set=True),
    "data.val_sources": KeyRules(KeyRole.TEST),
    "data.val_episodes": KeyRules(KeyRole.TEST),
    "data.eval_batch_size": KeyRules(KeyRole.TEST),
    "trainer.max_steps": KeyRules(KeyRole.EXPERIMENT, may_change_on_resume=True),
    "trainer.min_steps": KeyRules(KeyRole.EXPERIMENT),
    "trainer.val_check_interval": KeyRules(KeyRole.EXPERIMENT),
    "trainer.gradient_clip_val": KeyRules(KeyRole.EXPERIMENT),
    "trainer.gradient_clip_algorithm": KeyRules(KeyRole.EXPERIMENT, same_as_unset=("norm",)),
    "trainer.accumulate_grad_batches": KeyRules(KeyRole.TEST, may_change_on_resume=True, same_as_unset=(1,)),
    "trainer.precision": KeyRules(KeyRole.TEST, shapes_training=True, same_as_unset=(32, "32", "32-true")),
    "trainer.float32_scores": KeyRules(KeyRole.TEST, shown_by_protocol=True),  # the precision stands for it
    "trainer.limit_val_batches": KeyRules(KeyRole.TEST),
    "trainer.limit_test_batches": KeyRules(KeyRole.TEST, chooses_test_set=True),
    "trainer.deterministic": KeyRules(KeyRole.FREE),  # stored, since exact resuming on a GPU depends on it
    "trainer.benchmark": KeyRules(KeyRole.FREE),
    "trainer.log_every_n_steps": KeyRules(KeyRole.FREE),
}


def rules_for(key: str) -> KeyRules:
    """A key that is not in the table belongs to the experiment. One of the trainer's belongs to the machine."""
    argument = ".".join(key.split(".")[:2])  # data.columns.label is a part of data.columns
    return SETTINGS.get(argument) or KeyRules(KeyRole.MACHINE if key.startswith("trainer.") else KeyRole.EXPERIMENT)

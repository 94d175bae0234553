"""A run whose pretrained weights are a checkpoint of mnorm, which says what they were trained on."""

from pathlib import Path

from data_modules import DataModule
from data_modules.seen import SeenImages
from mnorm.errors import ConfigError
from mnorm.runs.checkpoints import SavedCheckpoint, read_checkpoint


def first_stage(pretrained: str | None) -> SavedCheckpoint | None:
    try:
        return None if pretrained is None else read_checkpoint(Path(pretrained).expanduser())
    except ConfigError:  # a name, or weights from elsewhere
        return None


def images_seen_by(stage: SavedCheckpoint) -> list[SeenImages]:
    """Lightning stores them under the name of the data module's class. The earliest checkpoints have none."""
    states = (entry for entry in stage.content.values() if isinstance(entry, dict))
    return [SeenImages.from_tensors(state["seen_images"]) for state in states if "seen_images" in state]


def refuse_leak(stage: SavedCheckpoint, data: DataModule) -> None:
    """The weights must not have learned from this run's test images, nor from its test classes."""
    theirs, ours = stage.record.protocol, data.protocol()
    is_other_split = theirs.fingerprint == ours.fingerprint and theirs.training_split != ours.training_split
    saw_test_images = any(len(data.seen_among("test", seen)) for seen in images_seen_by(stage))
    if saw_test_images or (is_other_split and not data.has_fixed_classes):
        raise ConfigError(
            f"{stage.path} was trained on these images under another split, so it may have seen the test classes or "
            "the target. Give both runs the same data.target, data.sources and data.split_seed."
        )


def saw_only_training_classes(stage: SavedCheckpoint, data: DataModule) -> bool:
    """Whether the weights began at random, and every stage so far had this data's training and validation classes."""
    record = stage.record
    began_at_random = record.config.model.get("pretrained") is None and record.pretrained_sha256 is None
    is_same_split = record.protocol.training_split == data.protocol().training_split
    return is_same_split and (began_at_random or record.pretrained_on_own_split)

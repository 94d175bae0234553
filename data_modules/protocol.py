"""The evaluation protocol: everything about the data that decides what a score means."""

from dataclasses import asdict, dataclass, fields
from typing import Any

from data_modules.batches import Setting


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """Stored in checkpoints and in results.json. A field that does not apply to a setting is None, and is not stored.

    Attributes:
        fingerprint: A hash of the images, their labels and domains, and the preprocessing.
        training_split: A hash of the classes or images that are used for training and validation.
        split_rule: How the data was split, in words.
        preprocessing: The fields of `Preprocessing`.
        classes: For episodes, the number of classes in each split.
        images: For domain generalization, the number of images in each split.
        left_out: The classes that have too few images for an episode.
        absent_classes: For each domain, the classes of which it has no images.
        split_fingerprint: A hash of the contents of each split's images. None for a run of the first release.
        test_images_trained_on: Test images with a copy among the training or validation images. None if there are none.
        queries_copied_from_sources: Across domains, the test queries with a copy that the support set can draw.
        pretraining_saw_test_classes: Set by a run, which knows the pretrained weights.
    """

    setting: Setting
    fingerprint: str
    training_split: str
    split_rule: str
    preprocessing: dict[str, Any]
    eval_seed: int
    ways: int | None = None
    shots: int | None = None
    queries: int | None = None
    target: str | None = None
    sources: list[str] | None = None
    train_sources: list[str] | None = None
    val_sources: list[str] | None = None
    test_sources: list[str] | None = None
    eval_batch_size: int | None = None
    classes: dict[str, int] | None = None
    images: dict[str, int] | None = None
    left_out: dict[str, dict[str, str]] | list[str] | None = None
    absent_classes: dict[str, list[str]] | None = None
    ignored_files: int | None = None
    skipped_images: list[str] | None = None
    split_fingerprint: str | None = None
    test_images_trained_on: int | None = None
    queries_copied_from_sources: int | None = None
    pretraining_saw_test_classes: bool | None = None

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Protocol":
        return cls(**{field.name: stored[field.name] for field in fields(cls) if field.name in stored})

    def test_set(self) -> dict[str, Any]:
        """The fields that decide which episodes or images are scored. Scores can be paired only if these are equal."""
        remarks = ("split_rule", "left_out", "ignored_files", "eval_batch_size", "pretraining_saw_test_classes")
        # The first release did not store these, and its scores can still be paired with newer ones.
        added = ("split_fingerprint", "test_images_trained_on", "queries_copied_from_sources")
        return {key: value for key, value in self.as_dict().items() if key not in remarks + added}

"""The evaluation protocol: everything about the data that decides what a score means."""

from dataclasses import asdict, dataclass, fields
from typing import Any

from data_modules.batches import Split

DISTINCT_IMAGE = "distinct image"  # the unit of an interval, where only copies are grouped
WITHIN_DOMAINS = "no domain held out; "  # how the rule of a split without a target begins
_REMARKS = (  # they do not decide what is scored
    *("left_out", "ignored_files", "eval_batch_size", "split_fingerprint", "copies", "copies_left_out", "redrawn"),
    *("test_images_trained_on", "pretraining_saw_test_classes"),
)


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """Stored in checkpoints and in results.json. A field that does not apply to a setting is None, and is not stored.

    Attributes:
        fingerprint: A hash of the images, their labels and domains, and the preprocessing.
        training_split: A hash of the classes or images that are assigned to training and validation.
        split_rule: How the data was split, in words.
        preprocessing: The fields of `Preprocessing`.
        classes: For episodes, the number of classes in each split.
        images: For domain generalization, the number of images in each split.
        site_images: For sites, how many unlabelled images of its site each test image is classified with.
        site_of_one_class: Whether those were chosen to be of one class.
        left_out: The classes that have too few images for an episode.
        absent_classes: For each domain, the classes of which it has no images.
        split_fingerprint: A hash of the contents of each split's images, and of which are copies or of one group.
        copies: For each split, its images that have a copy or share a group. None if there are none.
        copies_left_out: For each split, those of them that left it because a later split has a copy or their group.
        redrawn: The splits whose episodes would be others if copies and groups were not kept apart.
        test_images_trained_on: The test images that were trained or validated on. The default settings leave none.
        pretraining_saw_test_classes: Set by a run, which knows the pretrained weights.
    """

    setting: str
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
    site_images: int | None = None
    site_of_one_class: bool | None = None
    classes: dict[str, int] | None = None
    images: dict[str, int] | None = None
    left_out: dict[str, dict[str, str]] | list[str] | None = None
    absent_classes: dict[str, list[str]] | None = None
    ignored_files: int | None = None
    skipped_images: list[str] | None = None
    split_fingerprint: str | None = None
    copies: dict[str, int] | None = None
    copies_left_out: dict[str, int] | None = None
    redrawn: list[str] | None = None
    test_images_trained_on: int | None = None
    pretraining_saw_test_classes: bool | None = None

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Protocol":
        return cls(**{field.name: stored[field.name] for field in fields(cls) if field.name in stored})

    @property
    def has_fixed_classes(self) -> bool:
        """Whether each image is scored, with the classes of training. If not, each episode is."""
        return self.images is not None

    @property
    def split_text(self) -> str:
        """`split_rule` for a reader. A model that held no domain out may since have been tested on a new one."""
        rule = self.split_rule.removeprefix(WITHIN_DOMAINS)
        if rule == self.split_rule or self.target is None:
            return rule
        return f"all of the target is tested; in training, {rule}"

    @property
    def site_text(self) -> str:
        """What a score owes to unlabelled images, in words. Empty in a setting without them."""
        if self.site_images is None:
            return ""
        images = f"{self.site_images or 'no'} site image{'' if self.site_images == 1 else 's'}"
        return f"{images} of one class" if self.site_of_one_class else images

    def test_set(self, split: Split = "test") -> dict[str, Any]:
        """The fields that decide what the ids of a split's scores stand for. Pairing needs them equal."""
        deciding = {key: value for key, value in self.as_dict().items() if key not in _REMARKS}
        if self.has_fixed_classes:  # an id is an image, whichever others were trained on
            return {key: value for key, value in deciding.items() if key not in ("training_split", "images")}
        del deciding["split_rule"]
        return deciding | ({"redrawn": True} if split in (self.redrawn or ()) else {})

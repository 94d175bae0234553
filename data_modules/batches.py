"""What data modules hand to algorithms. Images are uint8, of shape (B, C, H, W)."""

from typing import Any, Literal, NamedTuple, TypedDict

from torch import Tensor

Split = Literal["train", "val", "test"]
Setting = Literal["few_shot", "domains", "few_shot_domains"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")


class DataSpec(TypedDict):
    """What an algorithm must know of the data to build its network. Plain values, kept in checkpoints."""

    setting: Setting
    preprocessing: dict[str, Any]  # the fields of `Preprocessing`
    classes: list[str]  # those seen in training; under `domains`, in label order
    sources: list[str]  # the source domains, in the order of their ids
    ways: list[int]  # every number of ways that an episode can have


class Episode(NamedTuple):
    """One task. Labels run from 0 to `ways` - 1, and classes may have different numbers of shots.

    A batch of an episodic data module is a list of these.
    """

    support_images: Tensor
    support_labels: Tensor
    query_images: Tensor
    query_labels: Tensor
    ways: int
    support_domains: Tensor | None = None  # where the support set spans several domains
    number: int = 0  # its place in its split
    seed: int = 0  # for the noise that an algorithm draws


class ImageBatch(NamedTuple):
    """Labelled images from one or more domains."""

    images: Tensor
    labels: Tensor
    domains: Tensor  # sources count from 0, and the target comes after them
    ids: Tensor  # each image's place in the data set
    meta_target: int | None = None  # in training: the source that plays the unseen domain
    seed: int = 0

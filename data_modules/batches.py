"""The batch types that data modules give to algorithms. Images are uint8, of shape (B, C, H, W)."""

from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from torch import Tensor

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")


class DataSpec(TypedDict):
    """What an algorithm needs to know about the data to build its network. It is stored in checkpoints."""

    setting: str
    preprocessing: dict[str, Any]  # the fields of `Preprocessing`
    classes: list[str]  # the training classes; for domain generalization, in label order
    sources: list[str]  # the source domains, in the order of their ids
    ways: list[int]  # every number of ways that an episode can have
    turns: NotRequired[int]  # if each of the classes counts as several, one for each quarter turn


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
    number: int = 0  # the episode's index in its split
    seed: int = 0  # seeds dropout and any sampling in the algorithm
    classes: Tensor | None = None  # (ways,): each label's number among all classes of the split


class ImageBatch(NamedTuple):
    """Labelled images from one or more domains. With `site_images` it is an episode, and they are of one site."""

    images: Tensor
    labels: Tensor
    domains: Tensor  # sources count from 0, and the target comes after them
    ids: Tensor  # each image's index in the data set
    meta_target: int | None = None  # in training, the source domain that is treated as unseen
    seed: int = 0
    site_images: Tensor | None = None  # other images of that site, without labels. There may be none: (0, C, H, W)

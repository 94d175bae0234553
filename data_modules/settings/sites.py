"""A new site: domain generalization in which a few unlabelled images of each site are a support set."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from data_modules.batches import ImageBatch, Split
from data_modules.errors import DataError
from data_modules.limits import check_range
from data_modules.protocol import Protocol
from data_modules.sampling.augmentation import Augmentation
from data_modules.sampling.loading import BatchSlice, EvaluationBatches
from data_modules.sampling.made_sites import as_made_site
from data_modules.seeding import draw_seed, random_state
from data_modules.settings.domains import BalancedBatches, DomainsDataModule
from data_modules.storage.cache import ImageCache

EPISODES_IN_AN_UPDATE = 4
TRAINING_SITE_IMAGES = (2, 4, 8, 16)
MADE_SHARE = 0.75
LARGE_SITE = 4096  # images
CONCENTRATION = 2  # of the Dirichlet that draws the class shares of site images. At 2, a few classes have most.

Draw = tuple[int, np.ndarray, np.ndarray]  # a domain, the images to score, and the site images


class SitesDataModule(DomainsDataModule):
    """Serves episodes: labelled images of one site, and unlabelled site images to adapt to. A site is a domain.

    Args:
        site_images: How many unlabelled images of the site are set aside for each batch of validation and test. They
            are drawn anew for each batch, and never include its images, their copies or their groups.
        site_of_one_class: A stress test, in which the site images of each test batch are all of one class.
        episode_size: The labelled images in a training episode.
        made_sites: The share of training episodes whose images all get one random change of magnification, colour
            and sharpness. By default 0.75, or 0 if the images' mean colour alone tells their classes apart.
        batch_size: Labelled images per update, over all devices. By default those of four episodes.
        eval_batch_size: The most images that are scored with one draw of site images.
    """

    setting = "sites"

    def __init__(
        self,
        site_images: int = 32,
        site_of_one_class: bool = False,
        episode_size: int = 12,
        made_sites: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_range(0, "images, classes or episodes at once", site_images=site_images)
        check_range(6, "images, classes or episodes at once", episode_size=episode_size)
        if made_sites is not None and not 0 <= made_sites <= 1:
            raise DataError(f"data.made_sites is a share, and must be from 0 to 1, not {made_sites}.")
        self.site_images = site_images
        self.site_of_one_class = site_of_one_class
        self.episode_size = episode_size
        self.made_sites = made_sites

    @property
    def update_size(self) -> int:
        return self.batch_size or EPISODES_IN_AN_UPDATE * self.episode_size

    @property
    def images_per_item(self) -> int:
        return 1 + -(-max(TRAINING_SITE_IMAGES) // self.episode_size)

    def batch_multiple(self, ranks: int, passes: int) -> int:
        return ranks * passes * self.episode_size

    def least_batch(self, passes: int) -> int:
        return 1  # an episode has only one site

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage != "validate":
            self._draws("test")

    def training_batches(self) -> "SiteEpisodes":  # type: ignore[override]
        made_sites = self.made_sites
        if made_sites is None:
            made_sites = 0 if self.differ_in_colour_or_size else MADE_SHARE
        return SiteEpisodes(self.training_images(), self.episode_size, made_sites, self.augmentation)

    def evaluation_batches(self, split: Split) -> EvaluationBatches:
        draws = self._draws(split)
        return EvaluationBatches(partial(_evaluation_episode, self.cache, self.index.labels, draws), len(draws))

    def _draws(self, split: Split) -> list[Draw]:
        """Each image is scored once. A training site's images to adapt to may be its training images too."""
        duplicate_groups, train = self.contents.duplicate_groups, self.contents.splits["train"]
        draws: list[Draw] = []
        for domain, images in self.images_by_domain(split).items():
            of_site = np.concatenate([images, train[self.index.domains[train] == self.index.domains[images[0]]]])
            size = max(min(self.eval_batch_size, len(of_site) - self.site_images), 1)
            rng = random_state(self.eval_seed, split, domain)
            for scored in _in_whole_duplicate_groups(images, duplicate_groups, size, rng):
                draws.append((domain, scored, self._site_images_for(scored, of_site, split, turn=len(draws))))
        return draws

    def _site_images_for(self, scored: np.ndarray, of_site: np.ndarray, split: Split, turn: int) -> np.ndarray:
        duplicate_groups = self.contents.duplicate_groups
        rng = random_state(self.eval_seed, split, "site images", turn)
        pools = [of_site]
        if self.has_latest_rules and len(of_site) > LARGE_SITE:  # a sample mostly does, and takes a constant time
            pools.insert(0, of_site[np.unique(rng.randint(len(of_site), size=LARGE_SITE // 4))])
        for pool in pools:
            others = rng.permutation(pool[~np.isin(duplicate_groups[pool], duplicate_groups[scored])])
            if split == "test" and self.site_of_one_class:
                others = self._of_one_class(others, turn)
            if len(others) >= self.site_images:
                break
        if split == "test" and len(others) < self.site_images:
            site = self.index.domain_names[self.index.domains[scored[0]]]
            raise self._shortage(
                f"Apart from the images being scored, {site} has only {len(others)} image(s)"
                f"{' of one class' if self.site_of_one_class else ''} to adapt to, "
                f"and data.site_images is {self.site_images}.",
                "Lower --data.site_images.",
            )
        return others[: self.site_images].copy()  # a view would keep all the others in memory

    def _of_one_class(self, images: np.ndarray, turn: int) -> np.ndarray:
        """The classes that have enough images take turns. If none has, it is the largest."""
        counts = np.bincount(labels := self.index.labels[images], minlength=1)
        classes = np.flatnonzero(counts >= min(self.site_images, counts.max()))
        return images[labels == classes[turn % len(classes)]]

    def protocol(self) -> Protocol:
        is_of_one_class = self.site_of_one_class and self.site_images > 0
        return replace(super().protocol(), site_images=self.site_images, site_of_one_class=is_of_one_class or None)


def _in_whole_duplicate_groups(
    images: np.ndarray, duplicate_groups: np.ndarray, size: int, rng: np.random.RandomState
) -> list[np.ndarray]:
    """Deals images at random into parts of at most `size`. Only a larger unit is divided."""
    size = -(-len(images) // -(-len(images) // size))  # so that the last part is not tiny
    places = np.unique(duplicate_groups[images], return_inverse=True)[1]
    places = rng.permutation(places.max() + 1)[places]
    parts: list[list[int]] = [[]]
    for unit in np.split(images[places.argsort(kind="stable")], np.bincount(places).cumsum()[:-1]):
        if parts[-1] and len(parts[-1]) + len(unit) > size:
            parts.append([])
        parts[-1] += unit.tolist()
    return [piece for part in parts for piece in np.array_split(np.array(part), -(-len(part) // size))]


def _evaluation_episode(cache: ImageCache, labels: np.ndarray, draws: list[Draw], number: int) -> ImageBatch:
    domain, ids, site = draws[number]
    domains = torch.full((len(ids),), domain)
    return ImageBatch(cache[ids], torch.tensor(labels[ids]), domains, torch.tensor(ids), site_images=cache[site])


@dataclass
class SiteEpisodes:
    """Training batches, each a list of episodes. The sources take turns, and site images are few and class-skewed."""

    images: BalancedBatches
    episode_size: int
    made_sites: float
    augmentation: Augmentation

    def __call__(self, part: BatchSlice) -> list[ImageBatch]:
        numbers = dict.fromkeys(item // self.episode_size for item in part.items)
        return [self._episode(number, part.step) for number in numbers]

    def _episode(self, number: int, step: int) -> ImageBatch:
        turn, source = divmod(number, len(self.images.sources))
        size, rng = self.episode_size, random_state(self.images.seed, "site", number)
        ids = np.array([self.images.image(source, turn * size + place) for place in range(size)])
        classes = self.images.by_class[source]
        shares = rng.dirichlet([CONCENTRATION / len(classes)] * len(classes))
        site = [rng.choice(classes[n]) for n in rng.choice(len(classes), rng.choice(TRAINING_SITE_IMAGES), p=shares)]
        images = self.images.cache[np.concatenate([ids, site])]
        if rng.rand() < self.made_sites:
            images = as_made_site(images, rng)
        seed = draw_seed(rng)  # first, so that the augmentation cannot change it
        images = torch.stack([self.augmentation.apply(image, rng) for image in images])
        labels, domains = torch.from_numpy(self.images.labels[ids]), torch.full((size,), source)
        return ImageBatch(images[:size], labels, domains, torch.from_numpy(ids), step, seed, images[size:])

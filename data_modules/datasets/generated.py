"""A synthetic data set that needs no download: glyphs in four visual domains, for all three settings."""

from typing import Any

from data_modules.batches import Split
from data_modules.datasets import drawing
from data_modules.errors import check_at_least
from data_modules.sampling.episodes import TaskClass
from data_modules.settings.domains import DomainsDataModule
from data_modules.settings.few_shot import FewShotDataModule, unrotated
from data_modules.settings.few_shot_domains import FewShotDomainsDataModule
from data_modules.settings.indexed import ImageDataModule
from data_modules.storage.index import ImageFile, ImageIndex


class Generated(ImageDataModule):
    """Synthetic glyphs in the domains chalk, ink, neon and paint.

    Args:
        classes: The number of classes.
        images_per_class: Images of each class in each domain.
        image_size: The side of the square images, in pixels.
    """

    title = "Generated glyphs (synthetic)"

    def __init__(self, classes: int = 100, images_per_class: int = 20, image_size: int = 32, **kwargs: Any) -> None:
        super().__init__(image_size=image_size, **kwargs)
        check_at_least(2, classes=classes, images_per_class=images_per_class)
        self.class_count = classes
        self.images_per_class = images_per_class

    def scan(self) -> ImageIndex:
        files = []
        for style in drawing.STYLES:
            for class_name in (f"glyph{label:03}" for label in range(self.class_count)):
                for name in (f"{style}/{class_name}/{number:03}" for number in range(self.images_per_class)):
                    files.append(ImageFile(style, class_name, name, source=name, stamp=drawing.VERSION))
        return ImageIndex.of(files, open=drawing.draw, identify=drawing.identify)


class GeneratedFewShot(Generated, FewShotDataModule):
    """Synthetic glyphs, all domains mixed, with 60/20/20% of the classes for training, validation and test."""

    def split_classes(self) -> dict[Split, list[TaskClass]]:
        return unrotated(self.seeded_split(train=self.class_count * 3 // 5, val=self.class_count // 5))


class GeneratedDomains(Generated, DomainsDataModule):
    """Synthetic glyphs, leave one domain out."""


class GeneratedFewShotDomains(GeneratedFewShot, FewShotDomainsDataModule):
    """Synthetic glyphs, with unseen classes and queries from an unseen domain."""

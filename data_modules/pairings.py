"""The exported data modules. Each pairs a data set from `datasets/` with a setting from `settings/`.

jsonargparse turns a class's arguments, and those that its `**kwargs` reach, into `--data.*` options. It takes their
help from the docstring, so each class lists its own.
"""

from typing import Any, Literal

from torch.utils.data import Dataset

from data_modules.datasets.domainnet import DomainNetDataSet
from data_modules.datasets.folders import FolderDataSet, Subfolders
from data_modules.datasets.generated import GeneratedDataSet
from data_modules.datasets.miniimagenet import MiniImageNetDataSet
from data_modules.datasets.officehome import OfficeHomeDataSet
from data_modules.datasets.omniglot import OmniglotDataSet
from data_modules.datasets.pacs import PACSDataSet
from data_modules.datasets.torch_dataset import TorchDataSet
from data_modules.settings.domains import DomainsDataModule
from data_modules.settings.few_shot import FewShotDataModule
from data_modules.settings.few_shot_domains import FewShotDomainsDataModule


class PACS(DomainsDataModule):
    """PACS, leave one domain out. The test set is the whole target domain.

    Args:
        root: The data set's folder, a folder above it, or its archive.
        lists: The folder with the official `<domain>_{train,crossval}_kfold.txt`. By default they are looked
            for under `root`, and without them the split is seeded.
        image_size: The side of the square images, in pixels.
    """

    downloadable = "it"

    def __init__(self, root: str = "data", lists: str | None = None, *, image_size: int = 224, **kwargs: Any) -> None:
        super().__init__(data_set=PACSDataSet(root, lists), image_size=image_size, **kwargs)


class OfficeHome(DomainsDataModule):
    """Office-Home, leave one domain out. The test set is the whole target domain.

    Args:
        root: The data set's folder, a folder above it, or its archive.
        image_size: The side of the square images, in pixels.
    """

    downloadable = "it"

    def __init__(self, root: str = "data", image_size: int = 224, **kwargs: Any) -> None:
        super().__init__(data_set=OfficeHomeDataSet(root), image_size=image_size, **kwargs)


class Omniglot(FewShotDataModule):
    """Omniglot, with each rotation by 90° a class of its own. Characters are split before they are rotated.

    Args:
        root: A folder that holds images_background and images_evaluation, as folders or zips, or one above it.
        lists: A folder with Vinyals' train.txt, val.txt and test.txt. By default the split is 1,100/100/423.
        image_size: The side of the square images, in pixels.
    """

    downloadable = "it"

    def __init__(self, root: str = "data", lists: str | None = None, image_size: int = 28, **kwargs: Any) -> None:
        super().__init__(data_set=OmniglotDataSet(root, lists), image_size=image_size, **kwargs)


class MiniImageNet(FewShotDataModule):
    """miniImageNet, as train, val and test folders, or as one folder of images with the three CSV files.

    Args:
        root: The data set's folder, a folder above it, or its archive.
        lists: The folder with train.csv, val.csv and test.csv, if they are not with the images.
        image_size: The side of the square images, in pixels.
    """

    def __init__(self, root: str = "data", lists: str | None = None, image_size: int = 84, **kwargs: Any) -> None:
        super().__init__(data_set=MiniImageNetDataSet(root, lists), image_size=image_size, **kwargs)


class FewShotDomainNet(FewShotDomainsDataModule):
    """Few-shot DomainNet. Only the images in the official lists are used: the folders also hold duplicates.

    Args:
        root: A folder with the domains, as folders or zips, or a folder above them.
        lists: The folder with `<domain>_{train,test}.txt`. By default they are looked for under `root`.
        split: `disjoint`, or the paper's tables as `printed`, where some test classes are trained on too.
        image_size: The side of the square images, in pixels.
        target: The domain that is held out for the test queries.
        sources: The domains to train on. By default, all the others.
    """

    downloadable = "it (18 GB for all domains)"

    def __init__(
        self,
        root: str = "data",
        lists: str | None = None,
        split: Literal["disjoint", "printed"] = "disjoint",
        image_size: int = 84,
        *,
        target: str | None = None,
        sources: list[str] | None = None,
        **kwargs: Any,
    ) -> None:
        data_set = DomainNetDataSet(root, lists, split, target, sources)
        super().__init__(data_set=data_set, image_size=image_size, target=target, sources=sources, **kwargs)


class FolderFewShot(FewShotDataModule):
    """Your own images, in episodes. Without train, val and test folders the classes are split 50/25/25.

    Args:
        root: The folder above the classes or domains, or an archive of it.
        image_size: The side of the square images, in pixels.
        split_folders: Whether train, val and test folders give the split. If not, they are pooled.
        subfolders: `same_class` reads the folders inside a class folder as part of that class. `own_class` takes the
            innermost folders for the classes, even if the folders above them have no class in common.
    """

    def __init__(
        self,
        root: str = "data",
        image_size: int = 112,
        split_folders: bool = True,
        *,
        subfolders: Subfolders | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_set=FolderDataSet(root, split_folders, subfolders), image_size=image_size, **kwargs)


class FolderClasses(DomainsDataModule):
    """Your own images as <class>/<image>, for an ordinary classifier. Each class gives validation and test images.

    Args:
        root: The folder above the classes, an archive of it, a CSV file of path and label, or parquet files.
        image_size: The side of the square images, in pixels.
        split_folders: Whether train, val and test folders give the split. If not, they are pooled.
        subfolders: `same_class` reads the folders inside a class folder as part of that class.
        target: A domain to hold out for the test, if the images have domains.
    """

    def __init__(
        self,
        root: str = "data",
        image_size: int = 112,
        split_folders: bool = True,
        *,
        subfolders: Subfolders | None = None,
        target: str = "none",
        **kwargs: Any,
    ) -> None:
        data_set = FolderDataSet(root, split_folders, subfolders)
        super().__init__(data_set=data_set, image_size=image_size, target=target, **kwargs)


class FolderDomains(DomainsDataModule):
    """Your own images as <domain>/<class>/<image>, leave one domain out.

    Args:
        root: The folder above the classes or domains, or an archive of it.
        image_size: The side of the square images, in pixels.
        split_folders: Whether train, val and test folders give the split. If not, they are pooled.
        subfolders: `same_class` reads the folders inside a class folder as part of that class. `own_class` takes the
            innermost folders for the classes, even if the folders above them have no class in common.
    """

    def __init__(
        self,
        root: str = "data",
        image_size: int = 112,
        split_folders: bool = True,
        *,
        subfolders: Subfolders | None = None,
        **kwargs: Any,
    ) -> None:
        data_set = FolderDataSet(root, split_folders, subfolders, needs_domains=True)
        super().__init__(data_set=data_set, image_size=image_size, **kwargs)


class FolderFewShotDomains(FewShotDomainsDataModule):
    """Your own images as <domain>/<class>/<image>, with unseen classes and queries from an unseen domain.

    Args:
        root: The folder above the classes or domains, or an archive of it.
        image_size: The side of the square images, in pixels.
        split_folders: Whether train, val and test folders give the split. If not, they are pooled.
        subfolders: `same_class` reads the folders inside a class folder as part of that class. `own_class` takes the
            innermost folders for the classes, even if the folders above them have no class in common.
    """

    def __init__(
        self,
        root: str = "data",
        image_size: int = 112,
        split_folders: bool = True,
        *,
        subfolders: Subfolders | None = None,
        **kwargs: Any,
    ) -> None:
        data_set = FolderDataSet(root, split_folders, subfolders, needs_domains=True)
        super().__init__(data_set=data_set, image_size=image_size, **kwargs)


class GeneratedFewShot(FewShotDataModule):
    """Synthetic glyphs, all domains mixed, with 60/20/20% of the classes for training, validation and test.

    Args:
        classes: The number of classes.
        images_per_class: Images of each class in each domain.
        image_size: The side of the square images, in pixels.
    """

    def __init__(self, classes: int = 100, images_per_class: int = 20, image_size: int = 32, **kwargs: Any) -> None:
        super().__init__(data_set=GeneratedDataSet(classes, images_per_class), image_size=image_size, **kwargs)


class GeneratedDomains(DomainsDataModule):
    """Synthetic glyphs, leave one domain out.

    Args:
        classes: The number of classes.
        images_per_class: Images of each class in each domain.
        image_size: The side of the square images, in pixels.
    """

    def __init__(self, classes: int = 100, images_per_class: int = 20, image_size: int = 32, **kwargs: Any) -> None:
        super().__init__(data_set=GeneratedDataSet(classes, images_per_class), image_size=image_size, **kwargs)


class GeneratedFewShotDomains(FewShotDomainsDataModule):
    """Synthetic glyphs, with unseen classes and queries from an unseen domain.

    Args:
        classes: The number of classes.
        images_per_class: Images of each class in each domain.
        image_size: The side of the square images, in pixels.
    """

    def __init__(self, classes: int = 100, images_per_class: int = 20, image_size: int = 32, **kwargs: Any) -> None:
        super().__init__(data_set=GeneratedDataSet(classes, images_per_class), image_size=image_size, **kwargs)


class TorchFewShot(FewShotDataModule):
    """A torch Dataset, in episodes. The classes are split 50/25/25, and any domains are pooled.

    Args:
        dataset: A map-style Dataset of (image, label) or (image, label, domain), without random transforms.
        image_size: The side of the square images, in pixels.
    """

    def __init__(self, dataset: Dataset[Any], image_size: int = 112, **kwargs: Any) -> None:
        super().__init__(data_set=TorchDataSet(dataset), image_size=image_size, **kwargs)


class TorchDomains(DomainsDataModule):
    """A torch Dataset with domains, leave one domain out.

    Args:
        dataset: A map-style Dataset of (image, label, domain), without random transforms.
        image_size: The side of the square images, in pixels.
    """

    def __init__(self, dataset: Dataset[Any], image_size: int = 112, **kwargs: Any) -> None:
        super().__init__(data_set=TorchDataSet(dataset), image_size=image_size, **kwargs)


class TorchFewShotDomains(FewShotDomainsDataModule):
    """A torch Dataset with domains, with unseen classes and queries from an unseen domain.

    Args:
        dataset: A map-style Dataset of (image, label, domain), without random transforms.
        image_size: The side of the square images, in pixels.
    """

    def __init__(self, dataset: Dataset[Any], image_size: int = 112, **kwargs: Any) -> None:
        super().__init__(data_set=TorchDataSet(dataset), image_size=image_size, **kwargs)

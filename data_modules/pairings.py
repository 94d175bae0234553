"""The exported data modules. Each is a setting from `settings/`, paired with a data set from `datasets/`."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import is_dataclass
from inspect import Parameter
from typing import Any, TypeVar

import docstring_parser

from data_modules.datasets.base import DataSet
from data_modules.datasets.domainnet import DomainNetDataSet
from data_modules.datasets.generated import GeneratedDataSet
from data_modules.datasets.miniimagenet import MiniImageNetDataSet
from data_modules.datasets.named_domains import OfficeHomeDataSet, PACSDataSet
from data_modules.datasets.omniglot import OmniglotDataSet
from data_modules.datasets.own_images import FolderImages, TorchImages
from data_modules.settings.base import DataModule
from data_modules.settings.domains import DomainsDataModule
from data_modules.settings.few_shot import FewShotDataModule
from data_modules.settings.few_shot_domains import FewShotDomainsDataModule
from data_modules.settings.images import ImageDataModule
from data_modules.settings.meta_dataset import MetaDataset
from data_modules.settings.sites import SitesDataModule

Module = TypeVar("Module", bound=ImageDataModule)
Arguments = dict[str, Any]


def pairing(
    data_set: type[DataSet], needs: str | Callable[[Arguments], str] | None = None, **defaults: Any
) -> Callable[[type[Module]], type[Module]]:
    """Gives a subclass of a setting the arguments of `data_set` and of the setting, which are the `data.*` keys.

    Their types, defaults and help come from those classes, and an argument goes to each class that takes it. One that
    is a dataclass, such as the reader's options, stands for its fields.

    Args:
        needs: For a user's own images, what the reader must find in them, or a function that tells from the arguments.
        defaults: Those that differ for this pairing.
    """

    def decorate(cls: type[Module]) -> type[Module]:
        settings: list[Any] = [b for b in cls.__mro__ if issubclass(b, DataModule) and "__init__" in vars(b)]
        of_setting = _parameters(*settings)
        taken = _parameters(data_set)
        bundles: Arguments = {name: p.annotation for name, p in taken.items() if is_dataclass(p.annotation)}
        of_data_set = {name: p for name, p in taken.items() if name not in bundles}
        signature = _signature(of_data_set, of_data_set | _parameters(*bundles.values()) | of_setting, defaults)

        def __init__(self: Module, *args: Any, **kwargs: Any) -> None:
            (bound := signature.bind(self, *args, **kwargs)).apply_defaults()

            def given(names: Collection[str]) -> Arguments:
                return {name: bound.arguments[name] for name in names}

            data_set_arguments = given(of_data_set) | {
                name: kind(**given(_parameters(kind))) for name, kind in bundles.items()
            }
            if needs is not None:
                data_set_arguments["needs"] = needs(bound.arguments) if callable(needs) else needs
            settings[0].__init__(self, **given(of_setting) | {"data_set": data_set(**data_set_arguments)})

        __init__.__signature__ = signature  # type: ignore[attr-defined]
        cls.__init__ = __init__  # type: ignore[method-assign, assignment]
        cls.downloadable = data_set.downloadable
        helps = _helps(cls, *data_set.__mro__[:-1], *bundles.values(), *settings)
        lines = [f"    {name}: {helps.get(name, '')}" for name in list(signature.parameters)[1:]]
        cls.__doc__ = "\n".join([inspect.cleandoc(cls.__doc__ or "").partition("\n\nArgs:")[0], "", "Args:", *lines])
        return cls

    return decorate


def _parameters(*classes: Any) -> dict[str, Parameter]:
    """The arguments of these classes that a user gives."""
    return {
        name: parameter
        for kind in classes
        for name, parameter in inspect.signature(kind.__init__).parameters.items()
        if name not in ("self", "data_set", "needs") and parameter.kind is not Parameter.VAR_KEYWORD
    }


def _signature(
    of_data_set: dict[str, Parameter], every: dict[str, Parameter], defaults: Arguments
) -> inspect.Signature:
    """The data set's positional arguments, then `image_size`, and then all others by keyword only."""
    first = [*(name for name, p in of_data_set.items() if p.kind is not Parameter.KEYWORD_ONLY), "image_size"]
    parameters = [Parameter("self", Parameter.POSITIONAL_OR_KEYWORD)]
    for name in dict.fromkeys([*first, *every]):
        kind = Parameter.POSITIONAL_OR_KEYWORD if name in first else Parameter.KEYWORD_ONLY
        parameters.append(every[name].replace(kind=kind, default=defaults.get(name, every[name].default)))
    return inspect.Signature(parameters)


def _helps(*classes: Any) -> dict[str, str]:
    """Each argument's text, from the first of the classes' docstrings that has one."""
    docs = (docstring_parser.google.parse(kind.__doc__ or "") for kind in reversed(classes))
    return {p.arg_name: " ".join((p.description or "").split()) for doc in docs for p in doc.params}


def _domains_if_named(arguments: Arguments) -> str:
    return "classes" if str(arguments["target"]).lower() == "none" and not arguments["sources"] else "domains"


@pairing(PACSDataSet, image_size=224)
class PACS(DomainsDataModule):
    """PACS, leave one domain out. The test set is the whole target domain."""


@pairing(OfficeHomeDataSet, image_size=224)
class OfficeHome(DomainsDataModule):
    """Office-Home, leave one domain out. The test set is the whole target domain."""


@pairing(OmniglotDataSet, image_size=28)
class Omniglot(FewShotDataModule):
    """Omniglot, with each rotation by 90° a class of its own. Characters are split before they are rotated."""


@pairing(MiniImageNetDataSet, image_size=84)
class MiniImageNet(FewShotDataModule):
    """miniImageNet, as train, val and test folders, or as one folder of images with the three CSV files."""


@pairing(DomainNetDataSet, image_size=84)
class FewShotDomainNet(FewShotDomainsDataModule):
    """Few-shot DomainNet. Only the images in the official lists are used: the folders also hold duplicates."""


@pairing(FolderImages, needs="episodes", image_size=112)
class FolderFewShot(FewShotDataModule):
    """Your own images, in episodes. Without train, val and test folders the classes are split 50/25/25."""


@pairing(FolderImages, needs=_domains_if_named, image_size=112, target="none", augment="auto")
class FolderClasses(DomainsDataModule):
    """Your own images as <class>/<image>, for an ordinary classifier. Each class gives validation and test images.

    Args:
        target: A domain to hold out for the test, if the images have domains.
    """


@pairing(FolderImages, needs="domains", image_size=112, augment="auto")
class FolderDomains(DomainsDataModule):
    """Your own images as <domain>/<class>/<image>, leave one domain out."""


@pairing(FolderImages, needs="domains", image_size=112, augment="auto")
class FolderSites(SitesDataModule):
    """Your own images as <site>/<class>/<image>, for a new site of which there are a few unlabelled images."""


@pairing(FolderImages, needs="domains", image_size=112)
class FolderFewShotDomains(FewShotDomainsDataModule):
    """Your own images as <domain>/<class>/<image>, with unseen classes and queries from an unseen domain."""


@pairing(GeneratedDataSet, image_size=32)
class GeneratedFewShot(FewShotDataModule):
    """Synthetic glyphs, all domains mixed, with 60/20/20% of the classes for training, validation and test."""


@pairing(GeneratedDataSet, image_size=32)
class GeneratedDomains(DomainsDataModule):
    """Synthetic glyphs, leave one domain out."""


@pairing(GeneratedDataSet, image_size=32)
class GeneratedSites(SitesDataModule):
    """Synthetic glyphs, with a few unlabelled images of the domain that is left out."""


@pairing(GeneratedDataSet, image_size=32)
class GeneratedFewShotDomains(FewShotDomainsDataModule):
    """Synthetic glyphs, with unseen classes and queries from an unseen domain."""


@pairing(TorchImages, needs="episodes", image_size=112)
class TorchFewShot(FewShotDataModule):
    """A torch Dataset, in episodes. The classes are split 50/25/25, and any domains are pooled."""


@pairing(TorchImages, needs=_domains_if_named, image_size=112, augment="auto")
class TorchDomains(DomainsDataModule):
    """A torch Dataset with domains, leave one domain out. With the target none, it needs no domains."""


@pairing(TorchImages, needs=_domains_if_named, image_size=112, augment="auto")
class TorchSites(SitesDataModule):
    """A torch Dataset whose domains are sites, with a few unlabelled images of the one that is left out."""


@pairing(TorchImages, needs="domains", image_size=112)
class TorchFewShotDomains(FewShotDomainsDataModule):
    """A torch Dataset with domains, with unseen classes and queries from an unseen domain."""


TORCH_DATA_MODULES: list[type[DataModule]] = [TorchFewShot, TorchDomains, TorchSites, TorchFewShotDomains]


def for_torch_dataset(settings: Collection[str], has_target: bool) -> type[DataModule]:
    """The data module for a torch Dataset in one of an algorithm's `settings`: one with a target, if that is given."""
    fitting = [module for module in TORCH_DATA_MODULES if module.setting in settings]
    return max(fitting, key=lambda module: ("target" in _parameters(module)) == has_target)


DATASETS: dict[str, type[DataModule]] = {
    "pacs": PACS,
    "officehome": OfficeHome,
    "omniglot": Omniglot,
    "miniimagenet": MiniImageNet,
    "metadataset": MetaDataset,
    "domainnet": FewShotDomainNet,
    "folder_classes": FolderClasses,
    "folder_fewshot": FolderFewShot,
    "folder_domains": FolderDomains,
    "folder_sites": FolderSites,
    "folder_fewshot_domains": FolderFewShotDomains,
    "generated_fewshot": GeneratedFewShot,
    "generated_domains": GeneratedDomains,
    "generated_sites": GeneratedSites,
    "generated_fewshot_domains": GeneratedFewShotDomains,
}

"""Walks a user's folders, and works out which are splits, domains and classes, and which only wrap the others."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import filterfalse, zip_longest
from pathlib import Path
from typing import Literal

from data_modules.errors import DataError, DataNotFound, truncated_list
from data_modules.limits import check_limit
from data_modules.storage.decoding import Picture, has_image_suffix, open_picture
from data_modules.storage.files import JUNK, entries, name_key, normalize_name
from data_modules.storage.groups import are_named_as_groups, level_of_groups
from data_modules.storage.index import ImageFile, ImageIndex
from data_modules.storage.options import HELD_OUT, LITERAL, RULES_VERSION, SKIP, ReadingOptions, splits_among, stricter

Parts = tuple[str, ...]  # the folders on a path
Found = tuple[Parts, os.DirEntry[str]]
Needs = Literal["images", "classes", "episodes", "domains"]
WRAPPERS = ("images", "image", "imgs", "img", "kfold")
MIN_SHARED = 0.1  # domains have at least this fraction of the classes in common; a stray `misc` in two does not count
EPISODE_CLASSES = 6  # two in each split


class FolderScan:
    """Collects images from folders, and keeps count of the other files. `is_image` tells them apart, given a path."""

    def __init__(
        self,
        is_image: Callable[[str], bool] = has_image_suffix,
        options: ReadingOptions = LITERAL,
        junk: re.Pattern[str] = JUNK,
    ) -> None:
        self.is_image = is_image
        self.options = options
        self.junk = junk
        self.files: list[ImageFile] = []
        self.other_files: list[Path] = []
        self.ignored: list[str] = []  # the files and folders that `options.ignore` names
        self.notes: list[str] = []
        self.group_unit, self.question = "group", ""  # as in `ImageIndex`
        self._visits = Counter[Path]()
        self._entries = 0

    def walk(self, folder: Path, _parts: Parts = (), _above: tuple[Path, ...] = ()) -> Iterator[Found]:
        """Yields (names of the subfolders, file) for each image at or below `folder`. Follows links."""
        if (real := folder.resolve()) in _above:  # a link back up the tree
            return
        found = entries(folder, self.junk)
        self._check_limits((*_above, real), len(found))
        for entry in found:
            if self.options.ignore and self._is_ignored(path := "/".join((*_parts, entry.name))):
                self.ignored.append(path)
            elif entry.is_dir():
                yield from self.walk(Path(entry), (*_parts, entry.name), (*_above, real))
            # A pipe or a device could be read forever. A dead link is kept, to be reported as a broken image.
            elif (entry.is_file() or not os.path.exists(entry)) and self.is_image(entry.path):
                yield _parts, entry
            else:
                self.other_files.append(Path(entry))

    def _is_ignored(self, path: str) -> bool:
        patterns = (str(pattern).casefold().strip("/") for pattern in self.options.ignore or ())
        return any(fnmatchcase(f"/{path.casefold()}", f"*/{pattern}") for pattern in patterns)

    def _check_limits(self, folders: tuple[Path, ...], new_entries: int) -> None:
        top, folder = folders[0], folders[-1]
        self._entries += new_entries
        self._visits[folder] += 1
        check_limit(top, self._entries, "files in a folder tree or an archive", "Give a folder with fewer.")
        check_limit(top, len(folders), "folders inside one another", "Move the images up.")
        check_limit(top, self._visits[folder], "links to one folder", f"Remove the links to {folder}.")

    def add_class(self, folder: Path, class_name: str, domain: str = "", split: str = "") -> None:
        """Adds every image in `folder` and below it."""
        for parts, entry in self.walk(folder):
            name = "/".join(filter(None, (domain, class_name, *parts, entry.name)))
            self.files.append(ImageFile.at(entry, domain, class_name, name, split))

    def index(self, open: Callable[[str], Picture] = open_picture) -> ImageIndex:
        ignored = (*(path.name for path in self.other_files), *self.ignored)
        is_latest = self.options.rules_version >= RULES_VERSION
        index = ImageIndex.of(self.files, open, key=name_key if is_latest else lambda name: (normalize_name(name), ""))
        return replace(
            index, ignored_files=ignored, notes=tuple(self.notes), group_unit=self.group_unit, question=self.question
        )


def add_tree(root: Path, images: list[Found], scan: FolderScan, needs: Needs = "classes", domain: str = "") -> None:
    """Adds `images`, found in `root` as <class>/<image> or <domain>/<class>/<image>, to the scan.

    Split folders and wrappers may be at any level. With `domain`, `root` is that domain.
    """
    if not images:
        raise no_images(root, scan)
    options, folders = scan.options, {parts for parts, _ in images}
    splits = split_folders(root, folders, options)
    if not options.literal:
        splits |= dict.fromkeys(_unlabelled(folders, splits), SKIP)
    split_of = {parts: split_along(parts, splits, innermost=options.literal) for parts in folders}
    kept = [(parts, entry) for parts, entry in images if split_of[parts] != SKIP]
    if len(kept) < len(images):
        skipped = truncated_list(sorted("/".join(parts) for parts in splits if splits[parts] == SKIP))
        scan.notes.append(f"Left out {len(images) - len(kept):,} images that belong to no labelled split: {skipped}.")
    names_of = _classes_and_domains({parts for parts, _ in kept}, splits)

    paths: dict[Parts, list[str]] = defaultdict(list)
    for parts, entry in kept:
        paths[names_of[parts]].append("/".join((*parts, entry.name)))
    if options.levels:
        has_wrapper = all(len(names) < len(parts) - bool(split_of[parts]) for parts, names in names_of.items())
        levels = _given_levels(root, paths, options.levels, has_wrapper)
    else:
        levels = _levels(root, paths, options, needs, domain)
    for parts, entry in kept:
        split, names = split_of[parts], names_of[parts]
        named = dict(zip(levels, names, strict=False))
        image_domain, class_name = domain or named.get("domain", ""), named["class"]
        rest = [name for level, name in zip_longest(levels, names) if level not in ("domain", "class")]
        name = "/".join(filter(None, (image_domain, class_name, split, *rest, entry.name)))
        file = ImageFile.at(entry, image_domain, class_name, name, split)
        scan.files.append(file._replace(group=named.get("group", "")))


def _levels(root: Path, paths: dict[Parts, list[str]], options: ReadingOptions, needs: Needs, domain: str) -> list[str]:
    """What each level of folders is. `paths` has the images by their folders' names, less splits and wrappers."""
    most_levels = None  # that are a domain or a class
    if options.subfolders == "same_class":
        # The folder of a lone domain has been taken for a wrapper.
        has_domains = needs == "domains" and (not options.has_latest_rules or _share_subfolders(paths))
        most_levels = 2 if has_domains else 1
    depths = Counter(len(names[:most_levels]) for names, images in paths.items() for _ in images)
    depth = most_levels or max((1,) if domain else (1, 2), key=depths.__getitem__)
    if odd := [image for names, images in paths.items() if len(names[:most_levels]) != depth for image in images]:
        raise DataError(_misfit_message(root, odd, domain, is_too_deep=max(depths) > 1 and 0 not in depths))
    if depth == 2 and options.subfolders != "own_class" and not options.literal:
        _check_domains(root, {names[:2] for names in paths}, needs)

    levels = ["domain", "class"][-depth:]
    if not options.has_latest_rules or options.has_no("group"):
        return levels
    if depth == 2 and needs == "classes" and are_named_as_groups({names[0] for names in paths}):
        return ["group", "class"]
    if (group_level := level_of_groups(paths, class_level=depth - 1)) is not None:
        levels += ["part"] * (group_level - depth) + ["group"]
    return levels


def _given_levels(root: Path, paths: dict[Parts, list[str]], levels: list[str], has_wrapper: bool) -> list[str]:
    if has_wrapper and max(map(len, paths)) < len(levels):  # the folder of a lone domain has been taken for a wrapper
        levels = [level for level in levels if level != "domain"]
    if odd := [image for names, images in paths.items() if len(names) < len(levels) for image in images]:
        raise DataError(
            f"In {root} these images have fewer levels of folders than data.levels names: {truncated_list(odd, 4)}. "
            "Move them, or leave them out with --data.ignore. A level with only one name does not count."
        )
    return levels


def _share_subfolders(paths: Collection[Parts]) -> bool:
    uses = _uses_of_subfolders({names[:2] for names in paths if len(names) > 1})
    return sum(count > 1 for count in uses.values()) >= max(MIN_SHARED * len(uses), 1)


def _uses_of_subfolders(pairs: Collection[Parts]) -> Counter[str]:
    return Counter(inner for _, inner in {(normalize_name(outer), normalize_name(inner)) for outer, inner in pairs})


def no_images(root: Path, scan: FolderScan) -> DataNotFound:
    others = f" It holds {truncated_list((path.name for path in scan.other_files), 3)}." if scan.other_files else ""
    return DataNotFound(f"There are no images of a known format in {root}.{others} Give their folder or archive.")


def split_folders(root: Path, folders: Collection[Parts], options: ReadingOptions) -> dict[Parts, str]:
    """The split of each folder that marks one, at or above the `folders` of images."""
    splits: dict[Parts, str] = {}
    for parent, below in _children(folders).items():
        unsplit = {
            name: {tuple(filterfalse(options.is_only_a_split, path[1:])) for path in below[name]} for name in below
        }
        holders = [name for name in below if len(unsplit[name]) > 1]
        marked = splits_among(below, holders, options, root.joinpath(*parent))
        splits |= {(*parent, name): split for name, split in marked.items()}
    return splits


def _unlabelled(folders: Collection[Parts], splits: dict[Parts, str]) -> Iterator[Parts]:
    """Beside a train folder of classes, a test folder of loose images, or of one folder `unknown`, has no labels."""
    children = _children(folders)
    for folder, split in splits.items():
        siblings = children[folder[:-1]]
        if split in HELD_OUT and len(beside := siblings[folder[-1]]) == 1:
            below = (part for paths in siblings.values() if len(paths) > 1 for path in paths for part in path[1:])
            classes = set(map(normalize_name, below)).difference(WRAPPERS)
            if classes and classes.isdisjoint(map(normalize_name, beside[0][1:])):
                yield folder


def split_along(parts: Parts, splits: dict[Parts, str], innermost: bool = False) -> str:
    """The split of a folder of images: the strictest mark on its path, or else the `innermost`."""
    marks = [splits[parts[:depth]] for depth in range(1, len(parts) + 1) if parts[:depth] in splits]
    return stricter(*marks[-1:] if innermost and SKIP not in marks else marks)


def _children(folders: Collection[Parts]) -> dict[Parts, dict[str, list[Parts]]]:
    """For each folder: the names in it, and for each name the paths from there to the folders of images."""
    children: dict[Parts, dict[str, list[Parts]]] = defaultdict(lambda: defaultdict(list))
    for parts in sorted(folders):
        for depth, name in enumerate(parts):
            children[parts[:depth]][name].append(parts[depth:])
    return children


def _classes_and_domains(folders: Collection[Parts], splits: Collection[Parts]) -> dict[Parts, Parts]:
    """For each folder of images, the names on its path that are neither splits nor wrappers."""
    children = _children(folders)

    def is_wrapper(parts: Parts) -> bool:
        name, parent = normalize_name(parts[-1]), normalize_name(parts[-2]) if len(parts) > 1 else ""
        return len(children[parts[:-1]]) == 1 and name in (*WRAPPERS, parent)

    names_of = {}
    for parts in folders:
        paths = (parts[:depth] for depth in range(1, len(parts) + 1))
        names_of[parts] = [path[-1] for path in paths if path not in splits and not is_wrapper(path)]
    # A level where all images share one name is a wrapper too, whatever the name.
    shared = {depth for depth, level in enumerate(zip(*names_of.values(), strict=False)) if len(set(level)) == 1}
    return {
        parts: tuple(n for depth, n in enumerate(names) if depth not in shared) for parts, names in names_of.items()
    }


def _check_domains(root: Path, pairs: set[Parts], needs: Needs) -> None:
    """Asks unless the outer of two levels must be domains: cat/front looks just like sketch/dog."""
    outer, inner = (sorted(set(level)) for level in zip(*pairs, strict=True))
    uses = _uses_of_subfolders(pairs)
    if not _share_subfolders(pairs):
        shared = sum(count > 1 for count in uses.values())
        doubt = f"share {f'only {shared}' if shared else 'none'} of their {len(uses):,} subfolders' names"
    elif needs == "domains" or (needs == "episodes" and len(outer) < EPISODE_CLASSES):
        return
    else:
        doubt = "could be classes or domains"
    preset = "use folder_classes.yaml or folder_fewshot.yaml with" if needs == "domains" else "pass"
    raise DataError(
        f"In {root}, the folders {truncated_list(outer, 3)} {doubt}. If they are the classes, {preset} "
        f"--data.subfolders same_class. If {truncated_list(inner, 3)} are, pass --data.subfolders own_class. If one "
        "level is patients or other groups, pass --data.levels '[class, group]' or '[group, class]' instead."
    )


def _misfit_message(root: Path, images: list[str], domain: str, is_too_deep: bool) -> str:
    message = f"In {root} these images do not fit the layout: {truncated_list(images, 4)}. All must be arranged as "
    if domain:
        return f"{message}<class>/<image>. Move them."
    message += (
        "<class>/<image>, or all as <domain>/<class>/<image>, with two classes or more. Move them, leave them out "
        "with --data.ignore, or give a table of path and label."
    )
    if is_too_deep:
        message += " With --data.subfolders same_class, all below a class's folder belongs to it."
        message += " Or name each level, as in --data.levels '[domain, class, group]', where a group is a patient."
    return message

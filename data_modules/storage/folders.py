"""Walks a user's folders, and works out which are splits, domains and classes, and which only wrap the others."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import filterfalse
from pathlib import Path
from typing import Literal

from data_modules.errors import DataError, DataNotFound, truncated_list
from data_modules.limits import check_limit
from data_modules.storage.decoding import Picture, has_image_suffix, open_picture
from data_modules.storage.files import JUNK, entries, normalize_name
from data_modules.storage.index import ImageFile, ImageIndex
from data_modules.storage.options import HELD_OUT, LITERAL, SKIP, ReadingOptions, splits_among, stricter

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
        return replace(ImageIndex.of(self.files, open), ignored_files=ignored, notes=tuple(self.notes))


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

    class_level = None
    if options.subfolders == "same_class":
        class_level = 2 if needs == "domains" else 1
    depths = Counter(len(names_of[parts][:class_level]) for parts, _ in kept)
    depth = class_level or max((1,) if domain else (1, 2), key=depths.__getitem__)
    if odd := ["/".join((*parts, file.name)) for parts, file in kept if len(names_of[parts][:class_level]) != depth]:
        raise DataError(_misfit_message(root, odd, domain, is_too_deep=max(depths) > 1 and 0 not in depths))
    if depth == 2 and options.subfolders != "own_class" and not options.literal:
        _check_domains(root, {names[:2] for names in names_of.values()}, needs)
    for parts, entry in kept:
        split, names = split_of[parts], names_of[parts]
        own_domain, class_name = domain or (names[0] if depth == 2 else ""), names[depth - 1]
        name = "/".join(filter(None, (own_domain, class_name, split, *names[depth:], entry.name)))
        scan.files.append(ImageFile.at(entry, own_domain, class_name, name, split))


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
    uses = Counter(name for _, name in {(normalize_name(a), normalize_name(b)) for a, b in pairs})
    shared = sum(count > 1 for count in uses.values())
    if shared < MIN_SHARED * len(uses):
        doubt = f"share {f'only {shared}' if shared else 'none'} of their {len(uses):,} subfolders' names"
    elif needs == "domains" or (needs == "episodes" and len(outer) < EPISODE_CLASSES):
        return
    else:
        doubt = "could be classes or domains"
    preset = "use folder_classes.yaml or folder_fewshot.yaml with" if needs == "domains" else "pass"
    raise DataError(
        f"In {root}, the folders {truncated_list(outer, 3)} {doubt}. If they are the classes, {preset} "
        f"--data.subfolders same_class. If {truncated_list(inner, 3)} are, pass --data.subfolders own_class."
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
    return message

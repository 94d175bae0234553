"""The options with which a user says how files are to be read, and the names that mark a split without them."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, get_args

from data_modules.errors import DataError, truncated_list
from data_modules.storage.files import normalize_name

Subfolders = Literal["same_class", "own_class"]
LEVELS = ("domain", "class", "group", "part")  # of folders
RULES_VERSION = 2
ROLES = ("path", "label", "domain", "split", "group")  # of a table's columns
HELD_OUT = ("val", "test")
SKIP, NO_SPLIT = "skip", "none"

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "crossval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
SPLIT_WORDS = {  # dev and eval as the Hugging Face Hub reads them
    **SPLIT_NAMES,
    **dict.fromkeys(("trainval", "trn"), "train"),
    **dict.fromkeys(("validate", "validating", "dev"), "val"),
    **dict.fromkeys(("tests", "tst", "eval", "evaluation", "holdout", "heldout"), "test"),
    **dict.fromkeys(("unlabeled", "unlabelled", "pred", "predict", "prediction", "predictions"), SKIP),
}
# test_set, testimages and is_test say no more than test.
FILLERS = re.compile(r"^(?:is|in|for)$|(?:data|sets?|split|images?|imgs?|photos|files)+$")
ALSO_CLASSES = ("train", "training", "valid", "dev")  # as in car and train, or valid and invalid
ALL_SPLITS = "full"  # in VLCS, a folder that repeats the images of the split folders beside it


@dataclass(frozen=True)
class ReadingOptions:
    """Answers for what the files leave open. The reader names the option that it needs.

    Args:
        subfolders: What the inner of two levels of folders is: `same_class` for parts of the class above them, as in
            cat/front, or `own_class` for the classes, as in <domain>/<class>.
        levels: What each level of folders is, from the outside in, such as [domain, class, group]. A group is a
            patient, slide or video. A part is neither class, domain nor group. Splits and wrappers do not count.
        split_names: What a name of a folder, file or split means, such as {id_test: test, extra: skip}: train, val,
            test, skip to leave its images out, or none if it is a class or domain.
        columns: Which of a table's columns is the path, label, domain, split or group, such as {label: breed}.
            With null, the table has no such column.
        groups_span_domains: Whether a group's name means the same patient or slide in every domain and split.
        encoding: That of a table which is not in Unicode, such as cp1252 or gbk.
        ignore: Files and folders to pass over, by name or path, such as [masks, "*_thumb.jpg"].
        literal: Guess nothing. Only whole names such as train and test mark a split, labels stand as they are spelled,
            there are no groups, and an image is read as a viewer shows it: its first page, on the scale of its format.
        rules_version: That of the rules by which images are read, grouped and drawn. A stored run keeps its own.
    """

    subfolders: Subfolders | None = None
    split_names: dict[str, str] | None = None
    columns: dict[str, str | None] | None = None
    ignore: list[str] | None = None
    literal: bool = False
    levels: list[str] | None = None
    groups_span_domains: bool | None = None
    encoding: str | None = None
    rules_version: int = RULES_VERSION

    def __post_init__(self) -> None:
        for key, value in (("ignore", self.ignore), ("levels", self.levels)):
            if isinstance(value, str):
                raise DataError(f"data.{key} is a list. Write [{value!r}].")
        for key, given, choices in (
            ("subfolders", filter(None, [self.subfolders]), get_args(Subfolders)),
            ("levels", self.levels or (), LEVELS),
            ("split_names", (self.split_names or {}).values(), ("train", *HELD_OUT, SKIP, NO_SPLIT)),
            ("columns", self.columns or {}, ROLES),
        ):
            if wrong := [value for value in given if value not in choices]:
                raise DataError(f"data.{key} has {wrong[0]!r}. Choose from: {', '.join(choices)}.")
        if self.levels and ("class" not in self.levels or any(self.levels.count(level) > 1 for level in LEVELS[:3])):
            raise DataError("data.levels needs class once, and takes domain and group at most once.")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError as error:
            raise DataError(f"data.encoding is {self.encoding!r}, which is unknown. Try cp1252 or gbk.") from error

    @property
    def has_latest_rules(self) -> bool:
        return self.rules_version >= RULES_VERSION and not self.literal

    def has_no(self, role: str) -> bool:
        """Whether `columns` says null for this role."""
        return role in (self.columns or {}) and role not in self.named_columns

    @property
    def named_columns(self) -> dict[str, str]:
        """Those of `columns` that the table must have. A command line gives null as text."""
        return {role: name for role, name in (self.columns or {}).items() if name and name not in ("null", "None")}

    def given_split(self, name: str) -> str:
        given = {normalize_name(str(key)): split for key, split in (self.split_names or {}).items()}
        return given.get(normalize_name(name), "")

    def split_of(self, name: str) -> str:
        """train, val, test or skip if a word of the name says so, as in seg_test. Otherwise nothing."""
        if given := self.given_split(name):
            return "" if given == NO_SPLIT else given
        if self.literal:
            return SPLIT_NAMES.get(normalize_name(name), "")
        splits = {SPLIT_WORDS[word] for word in _words(name) if word in SPLIT_WORDS}
        return splits.pop() if len(splits) == 1 else ""

    def is_only_a_split(self, name: str) -> bool:
        """Whether the name says nothing else: true for test and Test_Set2, false for test_tube."""
        return bool(self.split_of(name)) and (self.literal or bool(self.given_split(name)) or len(_words(name)) == 1)


LITERAL = ReadingOptions(literal=True)


def stricter(*splits: str) -> str:
    """Of several marks on one image, as in test/train, the one that keeps it furthest from training."""
    return next((split for split in (SKIP, "test", "val", "train") if split in splits), "")


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()
    joined = re.sub(r"\b(hold|held|cross|train) (out|val)\b", r"\1\2", re.sub(r"[\W\d_]+", " ", spaced))
    return list(filter(None, (FILLERS.sub("", word) for word in joined.split())))


def splits_among(
    names: Collection[str], holders: Collection[str], options: ReadingOptions, place: object
) -> dict[str, str]:
    """The split that each name marks, of folders, files or cells that stand side by side in `place`.

    They are splits if all of them say so. If only some do, and images that are meant to be held out could be trained
    on, the user is asked.

    Args:
        holders: The names that hold several classes, and so cannot be a class themselves.
    """
    splits = {name: split for name in sorted(names) if (split := options.split_of(name))}
    sure = [name for name in splits if options.is_only_a_split(name)]
    has_split_folders = len(set(sure) & set(holders)) > 1
    if has_split_folders:
        splits |= {name: SKIP for name in names if normalize_name(name) == ALL_SPLITS}
    if len(splits) == len(names) and (len(sure) == len(names) or len(set(splits.values())) > 1):
        uses = Counter(split for name, split in splits.items() if not options.given_split(name) and split != SKIP)
        if not options.literal and (twice := [name for name, split in splits.items() if uses[split] > 1]):
            raise DataError(
                f"In {place}, several names mark one split: {truncated_list(twice)}. Say which to use and which to "
                f"leave out, such as --data.split_names '{{{twice[0]}: {splits[twice[0]]}, {twice[-1]}: {SKIP}}}'."
            )
        return splits

    def is_doubtful(name: str) -> bool:
        if options.given_split(name):
            return False
        if options.literal:
            return has_split_folders
        if splits[name] not in HELD_OUT:
            return splits[name] == "train" and name in holders and name in sure and options.subfolders != "same_class"
        subject = [word for word in _words(name) if word not in SPLIT_WORDS]
        is_part_of_another = subject and any(subject == _words(other) for other in names)  # cat_test beside cat
        return (
            name in holders or bool(is_part_of_another) or (name in sure and normalize_name(name) not in ALSO_CLASSES)
        )

    if len(names) > 1 and (doubtful := list(filter(is_doubtful, splits))):
        others = sorted(set(names) - set(splits)) or doubtful
        raise DataError(
            f"{place} has {truncated_list(doubtful)}, which may mark a split, beside {truncated_list(others)}. "
            f"Say what a name means, such as --data.split_names '{{{others[0]}: {SKIP}}}' or '{{{doubtful[0]}: "
            f"{NO_SPLIT}}}': train, val, test, {SKIP} to leave it out, or {NO_SPLIT} for a class or domain."
        )
    return {name: splits[name] for name in sure if options.given_split(name) or splits[name] == SKIP}

"""Chooses the target domain and the source domains by name."""

from collections.abc import Mapping
from typing import NamedTuple

from data_modules.errors import DataError
from data_modules.storage.files import normalize_name

NO_TARGET = -1


class HeldOut(NamedTuple):
    """The target and the sources, as positions in a list of domain names. The target may be `NO_TARGET`."""

    target: int
    sources: list[int]


def is_no_target(target: str | None, names: list[str]) -> bool:
    """A domain that is really called none can still be held out."""
    return str(target).lower() == "none" and target is not None and "none" not in map(normalize_name, names)


def choose_domains(
    title: str,
    names: list[str],
    target: str | None,
    sources: list[str] | None,
    aliases: Mapping[str, int] | None = None,
    may_be_none: bool = False,
) -> HeldOut:
    """Without `sources`, all domains but the target are sources. `aliases` are other names that a user may give."""
    exact = {**(aliases or {}), **{name: number for number, name in enumerate(names)}}
    normalized = {normalize_name(name): number for number, name in enumerate(names)}

    def number(key: str, name: str | None) -> int:
        found = None if name is None else exact.get(str(name), normalized.get(normalize_name(str(name))))
        if found is None:
            problem = "needs a domain to hold out" if name is None else f"has no domain {name!r}"
            nothing = " Or set it to none, to train on all." * (may_be_none and key == "target")
            raise DataError(f"{title} {problem}. Set --data.{key} to one of: {', '.join(names)}.{nothing}")
        return found

    held_out = NO_TARGET if may_be_none and is_no_target(target, names) else number("target", target)
    if sources is None:
        chosen = [other for other in range(len(names)) if other != held_out]
    else:
        chosen = sorted({number("sources", name) for name in sources})
    if held_out == NO_TARGET and not chosen:
        raise DataError(f"data.sources is empty. Leave it out, or name some of: {', '.join(names)}.")
    if held_out in chosen or not chosen:
        raise DataError(
            f"Training needs source domains other than the target, {names[held_out]}. "
            f"Set --data.sources to some of the others among: {', '.join(names)}."
        )
    return HeldOut(held_out, chosen)

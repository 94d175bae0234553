"""Checks a norm against the contract that every built-in norm meets. Needs no test framework."""

from collections.abc import Collection
from typing import Any

from mnorm.errors import check_choice, first_line
from mnorm.norms import NormFactory, NormLike
from mnorm.testing.networks import converted, isolated
from mnorm.testing.rules import RULES, BrokenRule

__all__ = ["RULES", "check_norm"]


def check_norm(norm: NormLike, /, *, skip_rules: Collection[str] = (), **options: Any) -> None:
    """Runs the norm contract tests on a tiny network, in a few seconds. The global random state is not changed.

    Args:
        norm: A subclass of `Norm`, a partial of one, or a norm's name.
        skip_rules: Names in `RULES` to leave out, such as "gradients" for a norm that stops gradients on purpose.
        options: The norm's options.

    Raises:
        AssertionError: Names each broken rule, and its likely fix.

    Example:
        >>> check_norm(MixNorm, share=0.3)
    """
    factory = NormFactory(norm, **options)
    for name in skip_rules:
        check_choice("A rule in skip_rules", name, RULES)
    with isolated():
        try:
            converted(factory)
        except Exception as error:  # every rule would fail in the same way
            raise AssertionError(f"{factory.name} cannot run on a small ResNet. {_unexpected(error)}") from error

    failures, cause = [], None
    for name in (name for name in RULES if name not in skip_rules):
        try:
            with isolated():
                RULES[name](factory)
        except BrokenRule as broken:
            failures.append(f"- {name}: {broken}")
        except Exception as error:
            failures.append(f"- {name}: {_unexpected(error)}")
            cause = cause or error
    if failures:
        title = f"{factory.name} breaks {len(failures)} of the {len(RULES)} rules for a norm:"
        raise AssertionError("\n".join([title, *failures])) from cause


def _unexpected(error: Exception) -> str:
    return (
        f"It raised {type(error).__name__} ({first_line(error)}). `moments` must accept any batch and map size, and "
        "return a mean and a variance that broadcast against the activations, (B, C, H, W)."
    )

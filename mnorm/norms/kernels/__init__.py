"""Fast paths with hand-written gradients. Each equals a plain function in core/operations.py or core/cells.py."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def with_fast_path(
    fast: Callable[..., object],
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Runs `fast` in place of the decorated plain function, unless `fast` declines by returning None.

    The plain function defines the result. Tests reach it as `__wrapped__`, and compare the two.
    """

    def decorate(plain: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(plain)
        def fast_or_plain(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            result = fast(*args, **kwargs)
            return plain(*args, **kwargs) if result is None else result  # type: ignore[return-value]

        return fast_or_plain

    return decorate

"""Every ceiling on the data and its settings, so that a typing error or a hostile file gets a message, not a crash."""

from data_modules.errors import DataError

LIMITS = {
    "files in a folder tree or an archive": 5_000_000,  # DomainNet has 0.6 million
    "folders inside one another": 100,
    "links to one folder": 1000,
    "times the archive's size": 200,  # JPEG and PNG files hardly shrink in an archive, and zeros shrink 1,000 times
    "pixels in an image": 500_000_000,  # the largest cameras make 400 million
    "bits in a pixel's value": 32,
    "channels in an image": 64,
    "cells in a sheet": 50_000_000,
    "pixels on an image's side": 4096,
    "generated images in a domain": 1_000_000,
    "images, classes or episodes at once": 100_000,
    "bytes of pixels on one device": 4 * 10**9,  # in a training pass, as uint8. As floats they take four times that
    "episodes in a split": 1_000_000,
    "loader workers": 256,
}


def check_limit(what: object, value: float, limit: str, fix: str = "Make it smaller.") -> None:
    """Raises a `DataError` if `value` exceeds `LIMITS[limit]`. `what` is the setting or the file that has it."""
    if value > LIMITS[limit]:
        raise DataError(f"{what} exceeds the limit of {LIMITS[limit]:,} {limit}. {fix}")


def check_range(minimum: int, limit: str | None = None, **settings: int | None) -> None:
    """Checks `data.*` settings against a minimum, and a row of `LIMITS`. Those that are None are skipped."""
    for key, value in settings.items():
        if value is not None and value < minimum:
            raise DataError(f"data.{key} must be at least {minimum}, not {value}.")
        if value is not None and limit is not None:
            check_limit(f"data.{key}", value, limit)

"""The version of each format that users store. Raise one only together with a tested migration."""

from typing import Any

from mnorm.errors import ConfigError

CONFIG_FORMAT = 1  # configs and sweeps
RESULTS_FORMAT = 1  # results.json and scores.csv
EXPORT_FORMAT = 1  # the description inside an exported model
CHECKPOINT_FORMAT = 2
CHECKPOINT_FORMAT_KEY = "mnorm_format_version"


def check_format(what: object, version: Any, newest: int) -> None:
    if type(version) is not int or not 1 <= version <= newest:
        raise ConfigError(f"{what} has format version {version!r}, and this mnorm reads up to {newest}. Upgrade it.")

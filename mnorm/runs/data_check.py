"""Downloads a data set and checks a copy of it, for `mnorm data`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from data_modules import DATASETS, DataError
from data_modules.errors import DataNotFound
from data_modules.storage.archives import ARCHIVE_SUFFIXES
from mnorm.config.files import presets, written_settings
from mnorm.config.parser import ParsedConfig, parse
from mnorm.config.request import Request
from mnorm.errors import ConfigError, check_choice
from mnorm.text import command_line


def check_data(request: Request, download: bool, mirror: str | None) -> None:
    """Prints the counts, the copies and the split. Raises if a file cannot be read, or a split is too small."""
    parsed = parse(request)
    data = parsed.components.build_data(parsed.config)
    with suggesting_download(parsed):
        try:
            report = data.inspect()
        except DataNotFound:
            if not (data.downloadable and (download or mirror)):
                raise
            data.download(mirror)
            report = data.inspect()
    print(*report, sep="\n")
    data.setup("fit")
    print(*data.describe(), sep="\n")
    if not data.protocol().test_images_trained_on:
        print("The data is ready.")


def preset_for(dataset: str) -> Path:
    """The preset whose data settings are checked when only a data set is named: ProtoNets', if it has one."""
    if "." in dataset:
        raise ConfigError(f"To check your own data set, give its settings: --config PRESET --dataset {dataset}.")
    check_choice("The data set", dataset, DATASETS)
    paths = [path for path in presets().values() if written_settings(path).get("dataset") == dataset]
    return max(paths, key=lambda path: "protonet" in path.name)


@contextmanager
def suggesting_download(parsed: ParsedConfig) -> Iterator[None]:
    """Adds the command that downloads the data to the message that it is missing."""
    try:
        yield
    except DataNotFound as error:
        config, what = parsed.config, parsed.components.data_module.downloadable
        if not what or config.dataset not in DATASETS:
            raise
        root = Path(config.data["root"])
        root = root.parent if root.name.lower().endswith(ARCHIVE_SUFFIXES) else root
        words = ["mnorm", "data", config.dataset, "--data.root", str(root), "--download"]
        if config.data.get("sources"):  # then only these domains are needed
            words += ["--data.target", str(config.data["target"]), "--data.sources", json.dumps(config.data["sources"])]
        raise DataError(f"{error} To download {what}:\n  {command_line(*words)}") from error

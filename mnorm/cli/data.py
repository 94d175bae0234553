"""`mnorm data`: gets a data set, and checks a copy of it."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from data_modules import DATASETS, DataError
from data_modules.errors import DataNotFound
from data_modules.storage.files import ARCHIVE_SUFFIXES
from mnorm.cli.config_files import PRESETS, presets, read_config
from mnorm.cli.parsing import CommandLine, StrictParser
from mnorm.errors import check_choice


def data(args: list[str]) -> int:
    parser = StrictParser(
        prog="mnorm data",
        usage="mnorm data (NAME | --config FILE) [--download] [--mirror URL] [--data.root PATH] [--data.KEY VALUE]",
        description="Checks a data set: its counts, unreadable files, duplicates, and whether the episodes fit.",
        epilog=f"NAME is one of {', '.join(DATASETS)}. The --data options are those of `mnorm fit`.",
        allow_abbrev=False,
    )
    parser.add_argument("--download", action="store_true", help="Download it into --data.root if it is absent.")
    parser.add_argument("--mirror", metavar="URL", help="Take the same files from under this address.")
    options, rest = parser.parse_known_args(args)
    if rest and not rest[0].startswith("-"):
        rest[:1] = ["--config", str(_preset_for(rest[0]))]
    parsed = CommandLine("data", rest).parse()
    config = parsed.as_dict()
    module = parsed.dataset(**config["data"], seed=config["seed_everything"])

    if options.download or options.mirror:
        try:
            _ = module.spec
        except DataNotFound:
            if not module.downloadable:
                raise
            module.download(options.mirror)
    with offering_download(config):
        print(*module.inspect(), sep="\n")
    module.setup("fit")
    print(*module.describe(), "The data is ready.", sep="\n")
    return 0


def _preset_for(dataset: str) -> Path:
    """The preset whose data settings are checked when only a data set is named: ProtoNets', if it has one."""
    check_choice("The data set", dataset, DATASETS)
    names = [name for name, path in presets().items() if read_config(path)["dataset"] == dataset]
    return PRESETS / max(names, key=lambda name: "protonet" in name)


@contextmanager
def offering_download(config: dict[str, Any]) -> Iterator[None]:
    """Adds the command that gets the data to the message that it is missing."""
    try:
        yield
    except DataNotFound as error:
        if not (what := DATASETS[config["dataset"]].downloadable):
            raise
        root = Path(config["data"]["root"])
        root = root.parent if root.name.lower().endswith(ARCHIVE_SUFFIXES) else root
        words = ["mnorm", "data", config["dataset"], "--data.root", str(root), "--download"]
        if config["data"].get("sources"):  # then only these domains are needed
            words += [
                "--data.target",
                config["data"]["target"],
                "--data.sources",
                json.dumps(config["data"]["sources"]),
            ]
        command = shlex.join(map(str, words))
        raise DataError(f"{error} To download {what}:\n  {command}") from error

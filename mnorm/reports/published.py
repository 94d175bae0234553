"""The papers' figures, for the records whose protocol is the published one."""

from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import yaml

from mnorm.reports.records import Record
from mnorm.reports.tables import episode_shape

OMNIGLOT_SPLITS = ([1100, 100, 423], [1028, 172, 423])  # characters: the paper's, and Vinyals' lists
PAPER_DEFAULTS = {"model.norm_options.hidden": 128, "model.norm_options.kl_target": "inferred"}


class Published(NamedTuple):
    """In percent, as printed. `row` names the paper's model."""

    row: str
    accuracy: float
    ci95: float | None
    source: str


def published_for(record: Record) -> Published | None:
    config, protocol = record.result.config, record.protocol
    column = episode_shape(record) or protocol.target
    for table in _tables():
        is_about = (table["dataset"], table["algorithm"]) == (config.dataset, config.algorithm)
        if is_about and column in table["columns"] and _has_protocol(record, table):
            name = next((name for name in _names(record) if name in table["rows"]), None)
            if name is not None:
                accuracy, _, margin = str(table["rows"][name][table["columns"].index(column)]).partition("±")
                row = name.replace(" ", ", ")
                return Published(row, float(accuracy), float(margin) if margin else None, table["source"])
    return None


@cache
def _tables() -> list[dict[str, Any]]:
    return list(yaml.safe_load(files("mnorm.reports").joinpath("published.yaml").read_bytes()))


def _has_protocol(record: Record, table: dict[str, Any]) -> bool:
    """The same images, split, image size and kind of backbone. Not the same length of training."""
    protocol, settings = record.protocol, record.settings
    if record.result.split != "test" or protocol.pretraining_saw_test_classes:
        return False
    if protocol.preprocessing["size"] != table["image_size"] or settings.keys() & {"data.train_image_size"}:
        return False
    if "." in settings.get("model.backbone", ""):  # a user's own network, whatever its name
        return False
    backbone = f"{settings.get('model.backbone', '')} {settings.get('model.pretrained', '')}"
    if protocol.setting == "domains":
        is_resnet18 = "resnet18" in backbone or ("model.backbone" not in settings and "timm/" not in backbone)
        is_whole = len(record.ids) == table["images"][table["columns"].index(protocol.target)]
        return "model.pretrained" in settings and is_resnet18 and is_whole and len(protocol.sources or ()) == 3
    if "model.pretrained" in settings or not settings.get("model.backbone", "conv").startswith("conv"):
        return False
    if record.result.transductive and protocol.queries != table.get("queries", protocol.shots):
        return False  # a transductive norm gains from more queries
    if table["dataset"] == "omniglot":
        return [(protocol.classes or {})[split] for split in ("train", "val", "test")] in OMNIGLOT_SPLITS
    is_split = protocol.split_rule.partition(".")[0] == table["split_rule"]
    return is_split and protocol.target == table.get("target")


def _names(record: Record) -> list[str]:
    """The names that this model's row could have in published.yaml: with and without the size of its target set."""
    settings = record.settings
    words = [record.norm.removesuffix("_direct")]
    if settings.get("model.kl_weight") == 0:
        words.append("kl_weight=0")
    for key, value in settings.items():
        is_option = key.startswith("model.norm_options.") and PAPER_DEFAULTS.get(key) != value
        is_either_scope = key.endswith(".scope") and (value == "support" or record.protocol.target is not None)
        if key == "model.query_mode" or (is_option and not is_either_scope):
            words.append(f"{key.rpartition('.')[2]}={value}")
    queries = settings.get("data.train_queries", record.protocol.queries)
    return [" ".join([*words, f"train_queries={queries}"]), " ".join(words)]

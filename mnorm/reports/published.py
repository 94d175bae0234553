"""The paper's accuracies, for the records whose protocol is the published one."""

from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import yaml

from mnorm.reports.records import Record
from mnorm.reports.tables import episode_shape


class Published(NamedTuple):
    """In percent, as printed. `row` names the paper's model."""

    row: str
    accuracy: float
    ci95: float | None
    source: str


def published_for(record: Record, model: str | None = None) -> Published | None:
    """The paper's value for the record's own model, or for `model`, a row of published.yaml."""
    config, column = record.result.config, episode_shape(record) or record.protocol.target or ""
    for table in _paper()["tables"]:
        is_about = (table["dataset"], table["algorithm"]) == (config.dataset, config.algorithm)
        if is_about and column in table["columns"] and _has_protocol(record, table):
            rows = [model] if model else _row_names(record, table)
            return next(filter(None, (_published(table, row, column) for row in rows)), None)
    return None


def _published(table: dict[str, Any], row: str, column: str) -> Published | None:
    if row not in table["rows"]:
        return None
    accuracy, _, margin = str(table["rows"][row][table["columns"].index(column)]).partition("±")
    return Published(row.replace(" ", ", "), float(accuracy), float(margin) if margin else None, table["source"])


@cache
def _paper() -> dict[str, Any]:
    return dict(yaml.safe_load(files("mnorm.reports").joinpath("published.yaml").read_bytes()))


def _has_protocol(record: Record, table: dict[str, Any]) -> bool:
    """The same images, split, image size and kind of backbone. Not the same length of training."""
    protocol, settings = record.protocol, record.settings
    backbone, pretrained = str(settings.get("model.backbone", "")), str(settings.get("model.pretrained", ""))
    if record.result.split != "test" or protocol.pretraining_saw_test_classes:
        return False
    if protocol.preprocessing["size"] != table["image_size"] or "data.train_image_size" in settings:
        return False
    if "." in backbone:  # a user's own network, whatever its name
        return False
    if protocol.has_fixed_classes:
        is_resnet18 = "resnet18" in backbone + pretrained or not (backbone or pretrained.startswith("timm/"))
        is_whole = len(record.ids) == table["images"][table["columns"].index(protocol.target)]
        return bool(pretrained) and is_resnet18 and is_whole and len(protocol.sources or ()) == 3
    if pretrained or not (backbone or "conv").startswith("conv"):
        return False
    if record.result.transductive and protocol.queries != table.get("queries", protocol.shots):
        return False  # a transductive norm gains from more queries
    if "classes" in table:
        return [(protocol.classes or {}).get(split) for split in ("train", "val", "test")] in table["classes"]
    return protocol.split_rule.partition(".")[0] == table["split_rule"] and protocol.target == table.get("target")


def _row_names(record: Record, table: dict[str, Any]) -> list[str]:
    """The names that this model's row could have in the table: with and without the size of its target set."""
    settings = record.settings
    words = [_paper()["compared_with"].get(record.norm, record.norm)]
    if settings.get("model.kl_weight") == 0:
        words.append("kl_weight=0")
    keys = [key for key in settings if key.startswith(("model.query_mode", "model.norm_options."))]
    options = [f"{key.rpartition('.')[2]}={settings[key]}" for key in keys]
    words += [option for option in options if option not in _paper()["paper_options"] + table.get("also_allows", [])]
    queries = settings.get("data.train_queries", record.protocol.queries)
    return [" ".join([*words, f"train_queries={queries}"]), " ".join(words)]

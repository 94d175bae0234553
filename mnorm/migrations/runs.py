"""Format 1 to 2: a run's record and its results."""

from typing import Any

# In format 1, several ranks gave the weights of one only with these norms.
RANK_INDEPENDENT_NORMS = (
    "frozen",
    "metabn",
    "tasknorm_i",
    "tasknorm_l",
    "in",
    "ln",
    "gn",
    "rn",
    "dsbn",
    "dson",
    "native",
)


def migrate_record(checkpoint: dict[str, Any]) -> None:
    """Changes the checkpoint's `mnorm_run` in place, but for its config and protocol."""
    record = checkpoint["mnorm_run"]
    record["callbacks"] = record.get("callbacks") or []  # the first release did not record them


def migrate_scores(results: dict[str, Any]) -> None:
    """Changes the contents of results.json in place, but for its config and protocol."""
    ways, model = results["protocol"].get("ways"), results["config"]["model"]
    results["chance"] = 1 / ways if ways else None
    is_pretrained_metanorm = model["norm"].startswith("metanorm") and model.get("pretrained") is not None
    is_independent = is_pretrained_metanorm or model["norm"] in RANK_INDEPENDENT_NORMS
    results["ranks"] = 1 if is_independent else results["hardware"]["devices"]

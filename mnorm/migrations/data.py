"""Format 1 to 2: the data settings with which a stored run still reads and splits its images as it did."""

from typing import Any

IGNORED_BY_FIRST_RELEASE = ("*.jpe", "*.mpo", "*.heif", "*.hif", "*.jp2", "*.pbm", "*.pnm")


def migrate_data(config: dict[str, Any], protocol: dict[str, Any] | None) -> None:
    """Changes a run's config in place. A run's config.yaml comes without a protocol."""
    data = config.get("data")
    if not isinstance(data, dict) or "eval_seed" not in data:  # a user's data module may take none of these
        return
    data["keep_apart"] = False
    if "train_max_ways" in data:  # Meta-Dataset
        data["upright"] = True
    is_torch_dataset = "dataset_options" in data or not data.keys() & {"root", "images_per_class"}
    if "split_folders" in data or is_torch_dataset:
        data["literal"] = True
    is_first_release = "bit_depth" not in data if protocol is None else "split_fingerprint" not in protocol
    if is_first_release and "split_folders" in data:
        data["ignore"] = list(IGNORED_BY_FIRST_RELEASE)
    if is_first_release and protocol and protocol.get("skipped_images"):  # some of them can be decoded now
        data["skip_images"] = protocol["skipped_images"]

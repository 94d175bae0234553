"""The folder that `mnorm adapt` writes."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from data_modules.errors import truncated_list
from mnorm.errors import ConfigError
from mnorm.inference.adapting import check_report_path, check_to_label_path
from mnorm.inference.classifier import Classifier
from mnorm.inference.exporting import check_export_path
from mnorm.inference.files import check_predictions_path, write_predictions


class SiteFolder:
    """With labels there is no to_label.csv to write, so the filled-in one may lie in this very folder."""

    def __init__(self, path: Path, has_labels: bool) -> None:
        self.path = path
        self.model, self.report, self.labels = path / "model.onnx", path / "report.html", path / "labels.csv"
        self.to_label = None if has_labels else path / "to_label.csv"

    def check(self, inputs: Sequence[object]) -> None:
        """Refuses to replace any file but its own unedited ones. Call it before the work."""
        if self.path.exists() and not self.path.is_dir():
            raise ConfigError(f"--output {self.path} is a file. Give a folder.")
        check_export_path(self.model, inputs)
        check_report_path(self.report)
        check_predictions_path(self.labels, inputs)
        if self.to_label is not None:
            check_to_label_path(self.to_label, inputs)

    def write(self, classifier: Classifier, site: Any, skip_broken: bool) -> list[str]:
        """Returns the lines that tell the user what was done."""
        adapted = classifier.adapted
        assert adapted is not None
        rows = classifier.predict(site, skip_broken=skip_broken)
        classifier.export(self.model)
        write_predictions(self.labels, rows)
        adapted.save_report(self.report)
        lines = [f"Classes: {truncated_list(classifier.classes)}"]
        if not math.isnan(adapted.shift):
            lines.append(f"Shift: {adapted.shift:.2f} (distance from the training images; 2 or more is large)")
        lines += [
            str(adapted),
            "",
            f"{self.report}  what changed, with pictures",
            f"{self.model}  the model to use at this site",
            f"{self.labels}  the predicted label of each of the {len(rows):,} images",
        ]
        if self.to_label is not None and adapted.to_label:
            adapted.save_to_label(self.to_label)
            lines.append(
                f"{self.to_label}  {len(adapted.to_label)} images to label. To measure the accuracy, fill in their "
                f"labels and run again with --labelled {self.to_label}"
            )
        return lines

"""For fixed classes, what a test got wrong: each image's prediction, the accuracy by class, and two pictures."""

import io
from typing import Any, NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from PIL import Image

from data_modules.errors import truncated_list
from data_modules.settings.domains import DomainsDataModule
from mnorm.runs.folder import RunFolder
from mnorm.runs.pictures import captioned_sheet, confusion_picture
from mnorm.spreadsheets import as_csv, path_text
from mnorm.writing import atomic_write, writing

ERRORS_SHOWN = 24
CLASSES_PRINTED = 12


class Prediction(NamedTuple):
    id: int
    label: int
    prediction: int
    probability: float


class CollectPredictions(pl.Callback):
    """Keeps the prediction for each image of one test or validation, from all ranks."""

    def __init__(self) -> None:
        self.rows: list[Prediction] = []

    def on_test_batch_end(
        self, trainer: pl.Trainer, model: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if isinstance(outputs, dict) and outputs.get("logits") is not None:
            best = outputs["logits"].softmax(1).max(1)
            columns = (batch.ids, batch.labels, best.indices, best.values)
            self.rows += map(Prediction, *(column.tolist() for column in columns))

    def on_test_epoch_end(self, trainer: pl.Trainer, model: Any) -> None:
        gathered = [self.rows] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(gathered, self.rows)
        self.rows = sorted({row.id: row for rows in gathered for row in rows}.values())  # ranks pad with repeats

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.on_test_batch_end(*args, **kwargs)

    def on_validation_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self.on_test_epoch_end(*args, **kwargs)


class Mistakes:
    """The predictions of one test, with the data that they are about."""

    def __init__(self, rows: list[Prediction], data: DomainsDataModule) -> None:
        self.rows, self.data, self.classes = rows, data, data.spec["classes"]

    def accuracy_by_class(self) -> dict[str, float]:
        _, labels, predictions, _ = np.array(self.rows).T
        present = np.unique(labels)
        return {self.classes[int(label)]: float((predictions[labels == label] == label).mean()) for label in present}

    def __str__(self) -> str:
        ranked = sorted(self.accuracy_by_class().items(), key=lambda pair: pair[1])
        texts = (f"{name} {accuracy:.1%}" for name, accuracy in ranked)
        return f"By class, the worst first: {truncated_list(texts, CLASSES_PRINTED)}"

    def write(self, folder: RunFolder, split: str, step: int, events: Any = None) -> None:
        """Writes predictions.csv and mistakes.jpg. `events`, a SummaryWriter, also gets the confusion matrix."""
        paths, names = self.data.relative_paths(), self.classes
        lines = [(n, path_text(paths[n]), names[label], names[guess], round(p, 6)) for n, label, guess, p in self.rows]
        table = as_csv(["id", "path", *Prediction._fields[1:]], lines)
        atomic_write(folder.predictions, table.encode(errors="surrogateescape"))
        pictures = {}
        if (sheet := self._most_confident_errors()) is not None:
            sheet.save(buffer := io.BytesIO(), "JPEG", quality=85)
            atomic_write(folder.mistakes, buffer.getvalue())
            pictures["mistakes"] = sheet
        if events is not None:
            pictures["confusion"] = confusion_picture([(row.label, row.prediction) for row in self.rows], names)
            with writing(folder.path):
                for name, picture in pictures.items():
                    events.add_image(f"{split}/{name}", np.array(picture), step, dataformats="HWC")
                for name, accuracy in self.accuracy_by_class().items():
                    events.add_scalar(f"{split}_by_class/{name}", accuracy, step)

    def _most_confident_errors(self) -> Image.Image | None:
        errors = sorted((row for row in self.rows if row.prediction != row.label), key=lambda row: -row.probability)
        if not (errors := errors[:ERRORS_SHOWN]):
            return None
        captions = [
            (f"is {self.classes[label]}", f"{probability:.0%} {self.classes[guess]}", f"id {number}")
            for number, label, guess, probability in errors
        ]
        return captioned_sheet(self.data.cache[np.array([row.id for row in errors])], captions)

"""Result folders with made-up scores, patterned on those of real runs."""

import copy
import csv
import json
from pathlib import Path

import numpy as np


def write_run(pattern, path, correct, total=10, **changes):
    """`changes` has keys such as config__model__norm. `correct` holds each episode's or image's count."""
    results = copy.deepcopy(pattern) | {"n": len(correct), "accuracy": np.mean(correct) / total}
    results |= {"chance": None, "cross_entropy": 1.0, "last_val_cross_entropy": 1.0}
    for key, value in changes.items():
        *parents, name = key.split("__")
        place = results
        for parent in parents:
            place = place[parent]
        place[name] = value
    Path(path).mkdir(parents=True)
    Path(path, "results.json").write_text(json.dumps(results))
    rows = "".join(f"{number},{count},{total},1\n" for number, count in enumerate(correct))
    Path(path, "scores.csv").write_text(f"id,correct,total,cross_entropy\n{rows}")


def csv_lines(mnorm, flags=""):
    mnorm("report . --output table.csv", flags)
    return list(csv.DictReader(Path("table.csv").read_text().splitlines()))


def markdown_rows(text):
    """The first table, by each row's name."""
    lines = next(part for part in text.split("\n\n") if part.startswith("| ")).splitlines()
    return {cells[0]: cells[1:] for cells in (line[2:-2].split(" | ") for line in lines)}

"""Writes a classifier as ONNX or as a torch.export program, each with its description inside."""

import io
import json
import logging
import re
import warnings
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from data_modules.storage.decoding import Preprocessing
from mnorm.errors import ConfigError, RunError
from mnorm.inference.sharing import SHARED_KEY
from mnorm.inference.trained import FixedClasses
from mnorm.migrations import FORMAT
from mnorm.writing import check_output, write_output

ONNX_PACKAGES = ("onnx", "onnxruntime", "onnxscript")
DESCRIPTION = re.compile(rb'\{"format_version": \d+, "classes": ')
ONNX_OPSET, ONNX_IR_VERSION = 18, 8  # the oldest that torch writes, so that onnxruntime 1.14 reads the file
TOLERANCE = 1e-3  # of a probability
Serialized = tuple[bytes, Callable[[Tensor], Any]]  # a file's content, and the model read back from it


def check_export_path(path: Path, inputs: Iterable[object] = ()) -> None:
    suffix = path.suffix.lower()
    if suffix not in (*WRITERS, ".ckpt"):
        raise ConfigError(f"{path} must end in .onnx, in .pt2 for torch.export, or in .ckpt for a checkpoint to share.")
    if suffix == ".onnx" and not all(map(find_spec, ONNX_PACKAGES)):
        raise ConfigError(f"Writing ONNX needs three more packages: pip install {' '.join(ONNX_PACKAGES)}")
    own_mark = re.compile(SHARED_KEY.encode()) if suffix == ".ckpt" else DESCRIPTION
    check_output(path, own_mark.search, inputs)


class WithUnlikeness(nn.Module):
    """Gives a second output, `unlike`."""

    def __init__(self, classifier: FixedClasses) -> None:
        super().__init__()
        self.classifier = classifier
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.classifier.with_unlikeness(images)


def export_classifier(
    module: nn.Module,
    classes: list[str],
    preprocessing: Preprocessing,
    origin: dict[str, Any],
    path: Path,
    real_images: Tensor | None,
) -> None:
    """Nothing is written unless the file's outputs agree with the module's.

    Args:
        module: Maps (B, C, S, S) uint8 to probabilities, on the CPU.
        origin: Further entries of the description.
        real_images: To check on. An adapted network may be unstable on images that are nothing like its site's.
    """
    description = {
        "format_version": FORMAT,
        "classes": classes,
        "preprocessing": {key: value for key, value in preprocessing.as_dict().items() if key != "invert"},
        **origin,
    }
    suffix = path.suffix.lower()
    if suffix == ".onnx" and isinstance(module, FixedClasses) and module.knows_unlike:
        module = WithUnlikeness(module)
    images = _made_images(preprocessing) if real_images is None else real_images[torch.arange(4) % len(real_images)]
    images = images.contiguous()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # the exporters warn about their own internals
        batch = torch.export.Dim("batch", min=1)
        program = torch.export.export(module, (images[:2].clone(),), dynamic_shapes=({0: batch},))
        for part in program.graph_module.modules():
            for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
                node.meta.pop("stack_trace", None)  # it holds this machine's paths
        program.example_inputs = (torch.zeros_like(images[:2]),), {}  # the file must not hold a user's images
        content, exported = WRITERS[suffix](program, json.dumps(description))
        gap = max(_largest_gap(exported(part), module(part)) for part in images.split([1, 3]))
    if not gap <= TOLERANCE:
        raise RunError(
            f"The exported model's outputs differ from the classifier's by {gap:.2g}, so {path} was not written. "
            "Try the other format."
        )
    write_output(path, content)


def _made_images(preprocessing: Preprocessing) -> Tensor:
    """Four smooth images, from flat to full of contrast."""
    coarse = torch.rand(4, preprocessing.channels, 4, 4, generator=torch.Generator().manual_seed(0)) - 0.5
    smooth = torch.nn.functional.interpolate(coarse, preprocessing.size, mode="bilinear")
    return (127.5 + 255 * smooth * torch.linspace(0.1, 1, 4).view(-1, 1, 1, 1)).to(torch.uint8)


def _largest_gap(first: Any, second: Any) -> float:
    """Between two results, each one tensor or several. It is relative for values above 1, and infinite for NaN."""
    ours, theirs = (torch.cat([part.flatten() for part in tree_leaves(outputs)]) for outputs in (first, second))
    return ((ours - theirs).abs() / theirs.abs().clamp(min=1)).nan_to_num(torch.inf).max().item()


def _as_pt2(program: ExportedProgram, description: str) -> Serialized:
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files={"mnorm": description})
    return buffer.getvalue(), torch.export.load(io.BytesIO(buffer.getvalue())).module()


def _as_onnx(program: ExportedProgram, description: str) -> Serialized:
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    converted = torch.onnx.export(
        program,
        input_names=["images"],
        output_names=["probabilities", "unlike"][: len(program.graph_signature.user_outputs)],
        dynamic_shapes=({0: "batch"},),
        opset_version=ONNX_OPSET,
        verbose=False,
    )
    assert converted is not None
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()  # where in the source code each came from
    for value in (*converted.model.graph.inputs, *converted.model.graph.outputs):
        value.metadata_props.clear()
    converted.model.graph.metadata_props.clear()
    converted.model.ir_version = ONNX_IR_VERSION
    converted.model.metadata_props["mnorm"] = description
    content = converted.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda images: list(map(torch.from_numpy, session.run(None, {"images": images.numpy()})))


WRITERS = {".onnx": _as_onnx, ".pt2": _as_pt2}

"""Writes a classifier as ONNX or as a torch.export program, each with its description inside."""

import io
import json
import logging
import re
import warnings
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from data_modules.storage.decoding import Preprocessing
from mnorm.errors import ConfigError, RunError
from mnorm.migrations import FORMAT
from mnorm.writing import check_output, write_output

ONNX_PACKAGES = ("onnx", "onnxruntime", "onnxscript")
DESCRIPTION = re.compile(rb'\{"format_version": \d+, "classes": ')
TOLERANCE = 1e-3  # of a probability
Serialized = tuple[bytes, Callable[[Tensor], Tensor]]  # a file's content, and the model read back from it


def check_export_path(path: Path, inputs: Iterable[object] = ()) -> None:
    if path.suffix.lower() not in WRITERS:
        raise ConfigError(f"{path} must end in .onnx, for ONNX, or in .pt2, for torch.export.")
    if path.suffix.lower() == ".onnx" and not all(map(find_spec, ONNX_PACKAGES)):
        raise ConfigError(f"Export to a .pt2 file, or install what ONNX needs: pip install {' '.join(ONNX_PACKAGES)}")
    check_output(path, DESCRIPTION.search, inputs)


def export_classifier(
    module: nn.Module, classes: list[str], preprocessing: Preprocessing, path: Path, site_images: int = 0
) -> None:
    """`module` maps (B, C, S, S) uint8 to probabilities, on the CPU. Nothing is written unless the export agrees."""
    description = {
        "format_version": FORMAT,
        "classes": classes,
        "preprocessing": {key: value for key, value in preprocessing.as_dict().items() if key != "invert"},
    } | ({"site_images": site_images} if site_images else {})
    # From flat to noisy, so that the check covers several kinds of input.
    noise = torch.rand(4, preprocessing.channels, *[preprocessing.size] * 2, generator=torch.Generator().manual_seed(0))
    images = (255 * (1 - noise * torch.linspace(0.1, 1, 4).view(-1, 1, 1, 1))).to(torch.uint8)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # the exporters warn about their own internals
        batch = torch.export.Dim("batch", min=1)
        program = torch.export.export(module, (images[:2].clone(),), dynamic_shapes=({0: batch},))
        for part in program.graph_module.modules():
            for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
                node.meta.pop("stack_trace", None)  # it holds this machine's paths
        content, exported = WRITERS[path.suffix.lower()](program, json.dumps(description))
        gap = torch.cat([exported(part) - module(part) for part in images.split([1, 3])]).abs().max()
    if not gap <= TOLERANCE:
        raise RunError(
            f"The exported model's probabilities differ from the classifier's by {gap:.2g}, so {path} was not "
            "written. Try the other format."
        )
    write_output(path, content)


def _as_pt2(program: ExportedProgram, description: str) -> Serialized:
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files={"mnorm": description})
    return buffer.getvalue(), torch.export.load(io.BytesIO(buffer.getvalue())).module()


def _as_onnx(program: ExportedProgram, description: str) -> Serialized:
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    converted = torch.onnx.export(
        program, input_names=["images"], output_names=["probabilities"], dynamic_shapes=({0: "batch"},), verbose=False
    )
    assert converted is not None
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()  # where in the source code each came from
    converted.model.metadata_props["mnorm"] = description
    content = converted.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


WRITERS = {".onnx": _as_onnx, ".pt2": _as_pt2}

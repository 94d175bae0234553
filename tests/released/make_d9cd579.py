"""Makes d9cd579.zip. Run it with that commit installed, never with later code, beside make_8e0a8b7.py:

    python make_d9cd579.py CHECKOUT_OF_THE_COMMIT d9cd579.zip

Paths and the host's name end up in the files, so use a neutral working directory.
"""

import contextlib
import json
import shutil
import socket
import sys
from pathlib import Path

import own_objects
import torch
from make_8e0a8b7 import EPISODES, GLYPHS, SMALL, copy_interface, make_photos, run

import mnorm
from mnorm.backbones.factory import create_backbone

HIDDEN = "--model.norm_options.hidden 2"
PHOTOS = f"{SMALL} --data.root photos --data.target night --model.backbone conv4"
DOMAINS = f"--config folder_domains.yaml {PHOTOS} --data.batch_size 4"
PRETRAINED = f"--config pacs_metanorm.yaml --dataset folder_domains {PHOTOS} --data.batch_size 4"
PRETRAINED += " --model.pretrained weights.pth"
ACROSS = f"--config folder_fewshot_domains.yaml {PHOTOS} {EPISODES} --model.pretrained weights.pth"
RUNS = {
    "gated": f"{PRETRAINED} {HIDDEN} --model.norm_options.layers 2 --model.average_decay 0.5",
    "frozen": f"{PRETRAINED} --model.norm frozen",
    "gated_scratch": f"{DOMAINS} --model.pretrained null --model.norm metanorm {HIDDEN} --model.norm_options.layers 2",
    "instcal": f"{DOMAINS} --model.pretrained null",
    "gated_tasks": f"{GLYPHS} {HIDDEN} --model.norm_options.layers 2",
    "anchored": f"{ACROSS} --model.norm metanorm {HIDDEN} --model.norm_options.layers 3",
    "direct": f"{GLYPHS} --model.norm metanorm_direct {HIDDEN}",
    "copies": f"--config folder_classes.yaml {SMALL} --data.root copies --model.pretrained null --model.backbone conv4"
    " --model.norm cbn --model.probe_images null --data.batch_size 4",
    "float32": f"{PRETRAINED} {HIDDEN} --model.norm_options.layers 2 --trainer.precision 32",
}
CUT = {"gated": "val", "gated_scratch": "train", "instcal": "train", "gated_tasks": "train", "copies": "train"}
SWEEP = "grid: {model.norm: [metabn, metanorm]}\ntests: {data.shots: [1, 2]}\n"
CONFIG = (
    "extends: generated_domains.yaml\nmodel:\n  norm: metanorm\n  norm_options: {gated: true, layers: 2, hidden: 2}\n"
)


def make_inputs():
    make_photos()
    shutil.copytree("photos/day", "copies")
    for path in sorted(Path("copies").glob("*/*.png")):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    torch.manual_seed(0)
    network = create_backbone("conv4", None, 3, 16, 2, "cbn").network.train()
    for _ in range(10):
        network(torch.rand(8, 3, 16, 16))
    torch.save(network.state_dict(), "weights.pth")


def make_runs():
    for name, flags in RUNS.items():
        run(f"fit {flags} --run_dir runs/{name}")
    for name, during in CUT.items():
        stop = f"--trainer.callbacks+=make_8e0a8b7.Stop --trainer.callbacks.during={during}"
        run(f"fit {RUNS[name]} --run_dir cut/{name} {stop}", status=143)
    Path("grid.yaml").write_text(SWEEP)
    run(f"sweep grid.yaml {GLYPHS} --sweep_dir sweep --index 0")
    shutil.copytree("sweep", "whole_sweep")
    run(f"sweep grid.yaml {GLYPHS} --sweep_dir whole_sweep")
    run("report whole_sweep --baseline metabn --output sweep_report.csv")
    run("report runs --output report.csv")
    model = "--ckpt_path runs/float32/checkpoints/best.ckpt"
    run(f"predict {model} --output predictions.csv photos/night")
    for suffix in ("pt2", "onnx"):
        run(f"export {model} --output model.{suffix}")
    Path("commands.json").write_text(json.dumps({"runs": RUNS, "sweep": f"grid.yaml {GLYPHS}"}, indent=1))
    Path("mine.yaml").write_text(CONFIG)
    Path("mine_printed.yaml").write_text(run("fit --config mine.yaml --print_config"))


def make_state_dicts():
    """What a user's own training loop saved."""
    saved = {"images": torch.rand(4, 3, 4, 4)}
    for name, options in {"metanorm": {"gated": True, "layers": 1, "hidden": 2}, "instcal": {}}.items():
        original = torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.Conv2d(3, 3, 1), torch.nn.BatchNorm2d(3))
        net = mnorm.convert(original, name, **options)
        for parameter in net.parameters():
            parameter.data.uniform_(0, 0.1)
        net(torch.rand(4, 3, 4, 4))
        saved[name] = {"state_dict": net.state_dict(), "output": net.eval()(saved["images"]).detach()}
    torch.save(saved, "state_dicts.pt")


if __name__ == "__main__":
    checkout, archive = (Path(argument).absolute() for argument in sys.argv[1:])
    socket.gethostname = lambda: "host"
    Path("released").mkdir()
    with contextlib.chdir("released"):
        make_inputs()
        make_runs()
        make_state_dicts()
        own_objects.fit("objects/run", max_steps=2)
        own_objects.fit("objects/longer", max_steps=4)
        copy_interface(checkout)
        for events in Path().rglob("*sweep/**/events.*"):
            events.rename(events.with_name(".".join([*events.name.split(".")[:4], "host"])))
    shutil.make_archive(archive.with_suffix(""), "zip", "released")

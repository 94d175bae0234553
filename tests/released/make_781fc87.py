"""Makes 781fc87.zip. Run it with that commit installed, never with later code, beside the other make_*.py:

    python make_781fc87.py 781fc87.zip

Paths and the host's name end up in the files, so use a neutral working directory.
"""

import contextlib
import json
import shutil
import socket
import sys
from pathlib import Path

import numpy as np
import torch
from make_8e0a8b7 import EPISODES, GLYPHS, SMALL, make_photos, run
from PIL import Image

import mnorm
from mnorm.backbones.factory import create_backbone
from mnorm.config.files import presets

HIDDEN = "--model.norm_options.hidden 2"
CONV = f"{SMALL} --model.backbone conv4"
DOMAINS = f"--config folder_domains.yaml {CONV} --data.root photos --data.target night --data.batch_size 4"
PRETRAINED, SCRATCH = "--model.pretrained weights.pth", "--model.pretrained null"
DIRECT = f"--model.norm metanorm_direct {HIDDEN} --model.hypernet_lr 0.01"
SITES = f"--config folder_sites.yaml {CONV} {PRETRAINED} --data.batch_size 12 --data.episode_size 6"
SITES += " --data.site_images 4"
SHIPPED = f"{SITES} --data.root photos --data.target night --trainer.precision 32"
CLASSES = f"--config folder_classes.yaml {CONV} {SCRATCH} --model.norm cbn --model.probe_images null"
CLASSES += " --data.batch_size 4"
RUNS = {
    "direct": f"{DOMAINS} {PRETRAINED} {DIRECT} --model.average_decay 0.5",
    "direct_scratch": f"{DOMAINS} {SCRATCH} {DIRECT}",
    "direct_tasks": f"{GLYPHS} {DIRECT}",
    "direct_maml": f"{GLYPHS} {DIRECT} --algorithm maml --model.inner_lr 0.01",
    "gated": f"{DOMAINS} {PRETRAINED} --model.norm metanorm_gated {HIDDEN} --model.norm_options.layers 2",
    "gated_maml": f"{GLYPHS} {HIDDEN} --algorithm maml --model.inner_lr 0.01 --data.batch_size 2",
    "anchored": f"--config folder_fewshot_domains.yaml {CONV} {EPISODES} {SCRATCH} --data.root photos"
    f" --data.target night --model.norm metanorm {HIDDEN}",
    "site": f"{SHIPPED} {HIDDEN} --model.norm_options.layers 2",
    "site_tasknorm": f"{SHIPPED} --model.norm tasknorm_i",
    "site_frozen": f"{SHIPPED} --model.norm frozen",
    # Files on which this release guessed. A later one may read them otherwise, but these runs keep their splits.
    "patients": f"{DOMAINS} {SCRATCH} --data.root patients.csv",
    "pooled": f"{CLASSES} --data.root hospitals.csv",
    "slides": f"{CLASSES} --data.root slides --data.subfolders same_class",
    "masks": f"{CLASSES} --data.root masks",
}
CUT = ("direct", "direct_tasks", "gated_maml", "site", "patients", "pooled", "slides", "masks")
SEARCH = "grid: {model.norm: [metabn, metanorm_gated]}\nsearch: {trials: 2, space: {model.lr: {log: [1.0e-4, 0.01]}}}\n"


def make_inputs():
    make_photos()
    patients, hospitals = ["path,label,domain,patient_id"], ["path,label,hospital"]
    for path in sorted(Path("photos").glob("*/class [0-2]/*.png")):
        domain, label = path.parts[1:3]
        first_patient = 8 if domain == "night" else 0  # so one number occurs at the sources and at the target
        patient = first_patient + 3 * int(label[-1]) + int(path.stem)
        patients.append(f"{path.as_posix()},{label},{domain},{patient}")
        hospitals.append(f"{path.as_posix()},{label},{domain}")
        (slide := Path("slides", label, f"{domain} {label[-1]}")).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, slide)
    Path("patients.csv").write_text("\n".join(patients))
    Path("hospitals.csv").write_text("\n".join(hospitals))
    rng = np.random.RandomState(0)
    for path in sorted(Path("photos").glob("d*/class [0-1]/*.png")):
        (folder := Path("masks", path.parent.name)).mkdir(parents=True, exist_ok=True)
        name = f"{path.parts[1]}{path.stem}"
        shutil.copy(path, folder / f"{name}.png")
        Image.fromarray(rng.rand(4, 4) > 0.5).save(folder / f"{name}_mask.png")
    torch.manual_seed(0)
    network = create_backbone("conv4", None, 3, 16, 2).network.train()
    for _ in range(10):
        network(torch.rand(8, 3, 16, 16))
    torch.save(network.state_dict(), "weights.pth")


def make_runs():
    for name, flags in RUNS.items():
        run(f"fit {flags} --run_dir runs/{name}")
    stop = "--trainer.callbacks+=make_8e0a8b7.Stop --trainer.callbacks.during=train"
    for name in CUT:
        run(f"fit {RUNS[name]} --run_dir cut/{name} {stop}", status=143)
    Path("search.yaml").write_text(SEARCH)
    run(f"sweep search.yaml {GLYPHS} --sweep_dir search --index 0")
    run("report runs --output report.csv")
    for name in ("site", "site_tasknorm"):
        model = f"--ckpt_path runs/{name}/checkpoints/best.ckpt --site photos/night"
        run(f"predict {model} --output {name}.csv photos/night")
    for suffix in ("pt2", "onnx"):
        run(f"export --ckpt_path runs/site/checkpoints/best.ckpt --site photos/night --output model.{suffix}")
    Path("commands.json").write_text(json.dumps({"runs": RUNS, "search": f"search.yaml {GLYPHS}"}, indent=1))


def make_state_dicts():
    """What a user's own training loop saved: a state dict, and the whole network."""
    saved = {"images": torch.rand(4, 3, 4, 4)}
    for name in ("metanorm", "metanorm_gated", "metanorm_site", "metanorm_direct"):
        original = torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.Conv2d(3, 3, 1), torch.nn.BatchNorm2d(3))
        net = mnorm.convert(original, name, layers=1, hidden=2)
        with torch.no_grad():
            net(torch.rand(4, 3, 4, 4))
            for parameter in net.parameters():
                parameter.uniform_(0, 0.5)
            saved[name] = {"state_dict": net.state_dict(), "output": net.eval()(saved["images"])}
        torch.save(net, f"{name}.pt")
    torch.save(saved, "state_dicts.pt")


if __name__ == "__main__":
    archive = Path(sys.argv[1]).absolute()
    socket.gethostname = lambda: "host"
    Path("released").mkdir()
    with contextlib.chdir("released"):
        make_inputs()
        make_runs()
        make_state_dicts()
        Path("presets").mkdir()
        for preset in presets().keys() - {"pretraining.yaml"}:  # which is only given after another
            Path("presets", preset).write_text(run(f"fit --config {preset} --print_config"))
        for events in Path().rglob("search/**/events.*"):
            events.rename(events.with_name(".".join([*events.name.split(".")[:4], "host"])))
        for events in Path("runs").rglob("events.*"):
            if events.stat().st_size > 100_000:  # it holds pictures of the mistakes
                events.unlink()
    shutil.make_archive(archive.with_suffix(""), "zip", "released")

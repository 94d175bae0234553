"""Makes the files that the tests of a release open. Run it with that release installed, never with later code:

    python make_8e0a8b7.py CHECKOUT_OF_THE_RELEASE tests/released/v1.zip

Paths and the host's name end up in the files, so use a neutral working directory.
"""

import contextlib
import io
import json
import os
import re
import shutil
import signal
import socket
import sys
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from PIL import Image

from mnorm.cli.main import main

# In float64, so that a test on another processor gives the same counts.
SMALL = (
    "--data.image_size 16 --model.filters 2 --trainer.max_steps 4 --trainer.val_check_interval 2 "
    "--trainer.accelerator cpu --trainer.precision 64 --trainer.log_every_n_steps 1"
)
EPISODES = "--data.ways 2 --data.shots 1 --data.queries 2 --data.val_episodes 2 --data.test_episodes 5"
GLYPHS = f"--config generated_fewshot.yaml {SMALL} {EPISODES} --data.classes 10 --data.images_per_class 3"
GLYPHS += " --data.train_queries 2"
METANORM = "--model.norm_options.hidden 2"
PHOTOS = f"{SMALL} --data.root photos --data.target night --model.pretrained null --model.backbone conv4"
RUNS = {
    "protonet": f"{GLYPHS} {METANORM}",
    "maml": f"{GLYPHS} --algorithm maml --model.norm tasknorm_i --model.first_order false --data.batch_size 2",
    "domains": f"--config folder_domains.yaml {PHOTOS} {METANORM} --data.batch_size 4",
    "fewshot_domains": f"--config folder_fewshot_domains_cosine.yaml {PHOTOS} {EPISODES} --model.norm brn",
    "float32": f"{GLYPHS} {METANORM} --trainer.precision 32",
}
CUT = {"protonet": "val", "maml": "train", "domains": "train"}
SWEEP = "grid: {model.norm: [metabn, tbn]}\ntests: {data.shots: [1, 2]}\n"


class Stop(pl.Callback):
    def __init__(self, during: str):
        self.during = during

    def on_before_backward(self, trainer, *_):
        if (self.during, trainer.global_step) == ("train", 2):
            os.kill(os.getpid(), signal.SIGTERM)

    def on_validation_batch_end(self, *_):
        if self.during == "val":
            os.kill(os.getpid(), signal.SIGTERM)


def run(command, status=0):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            ended = main(command.split())
        except SystemExit as exit:
            ended = exit.code
    assert ended == status, command
    return printed.getvalue()


def make_photos():
    rng = np.random.RandomState(0)
    for name in range(8):
        pattern = rng.randint(256, size=(4, 4, 3))
        for domain, light in (("day", 1.0), ("dusk", 0.7), ("night", 0.4)):
            (folder := Path("photos", domain, f"class {name}")).mkdir(parents=True)
            for number in range(3):
                pixels = (light * pattern + rng.normal(0, 40, pattern.shape)).clip(0, 255)
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")


def make_runs():
    for name, flags in RUNS.items():
        run(f"fit {flags} --run_dir runs/{name}")
    for name, during in CUT.items():
        stop = f"--trainer.callbacks+=__main__.Stop --trainer.callbacks.during={during}"
        run(f"fit {RUNS[name]} --run_dir cut/{name} {stop}", status=143)
    Path("grid.yaml").write_text(SWEEP)
    run(f"sweep grid.yaml {GLYPHS} --sweep_dir sweep --index 0")
    shutil.copytree("sweep", "whole_sweep")
    run(f"sweep grid.yaml {GLYPHS} --sweep_dir whole_sweep")
    run("report runs whole_sweep --baseline metabn --output report.csv")
    shutil.rmtree("whole_sweep")
    model = "--ckpt_path runs/float32/checkpoints/best.ckpt --support photos/day"
    run(f"predict {model} --output predictions.csv photos/night")
    for suffix in ("pt2", "onnx"):
        run(f"export {model} --output model.{suffix}")
    Path("commands.json").write_text(json.dumps({"runs": RUNS, "sweep": f"grid.yaml {GLYPHS}"}, indent=1))


def make_network():
    """A converted network that was saved whole, which names the modules of its classes."""
    import mnorm

    net, images = mnorm.convert(torch.nn.BatchNorm2d(3), "metanorm", hidden=2).eval(), torch.rand(2, 3, 4, 4)
    for parameter in net.parameters():
        parameter.data.normal_()
    torch.save({"network": net, "images": images, "output": net(images).detach()}, "network.pt")


def copy_interface(checkout):
    """Each preset's settings, and the code blocks of the docs."""
    Path("presets").mkdir()
    for preset in (checkout / "configs").glob("*.yaml"):
        Path("presets", preset.name).write_text(run(f"fit --config {preset.name} --print_config"))
    Path("docs").mkdir()
    for page in [checkout / "README.md", *(checkout / "docs").glob("*.md")]:
        blocks = re.findall(r"^```\w+\n.*?^```\n", page.read_text(), re.DOTALL | re.MULTILINE)
        Path("docs", page.name).write_text("\n".join(blocks))


if __name__ == "__main__":
    checkout, archive = (Path(argument).absolute() for argument in sys.argv[1:])
    socket.gethostname = lambda: "host"
    Path("released").mkdir()
    with contextlib.chdir("released"):
        make_photos()
        make_runs()
        make_network()
        copy_interface(checkout)
        for events in Path("sweep").rglob("events.*"):
            events.rename(events.with_name(".".join([*events.name.split(".")[:4], "host"])))
    shutil.make_archive(archive.with_suffix(""), "zip", "released")

"""Makes d9cd579_episodes.zip, with several tasks in an update. Run it as make_d9cd579.py, with the archive's path."""

import contextlib
import json
import shutil
import socket
import sys
from pathlib import Path

from make_8e0a8b7 import GLYPHS, run

SEVERAL = "--data.batch_size 3 --model.norm_options.hidden 2"
RUNS = {
    "dropout": f"{GLYPHS} {SEVERAL} --model.backbone conv4_versa",
    "gated_maml": f"{GLYPHS} {SEVERAL} --algorithm maml --model.first_order false --model.inner_lr 0.01",
}

if __name__ == "__main__":
    archive = Path(sys.argv[1]).absolute()
    socket.gethostname = lambda: "host"
    Path("released").mkdir()
    with contextlib.chdir("released"):
        stop = "--trainer.callbacks+=make_8e0a8b7.Stop --trainer.callbacks.during=train"
        for name, flags in RUNS.items():
            run(f"fit {flags} --run_dir runs/{name}")
            run(f"fit {flags} --run_dir cut/{name} {stop}", status=143)
        Path("commands.json").write_text(json.dumps({"runs": RUNS}, indent=1))
    shutil.make_archive(archive.with_suffix(""), "zip", "released")

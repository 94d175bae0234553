"""Loader workers that are not forked, as on Python 3.14, macOS and Windows."""

import os
import pickle
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from data_modules.sampling.loading import TrainingStream
from tests.command import FEW_SHOT, assert_same_run, checkpoint
from tests.runs.faults import fault
from tests.runs.processes import TIMEOUT, Process

FIT = f"fit {FEW_SHOT} --trainer.accelerator cpu --trainer.max_steps 6 --data.batch_size 2"
LAUNCHER = """
import multiprocessing, sys
from mnorm.cli.main import run

if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    del sys.argv[1:4]  # the method, and `-m mnorm`
    run()
"""


def test_a_lambda_reaches_a_spawned_worker():
    stream = TrainingStream(lambda part: part.step, range(3), batch_size=1, rank=0, ranks=1, passes=1)
    assert list(pickle.loads(pickle.dumps(stream))) == [0, 1, 2]


def wait_for_a_worker_that_is_still_importing(process):
    pid, deadline = process.popen.pid, time.monotonic() + TIMEOUT
    while time.monotonic() < deadline:
        with suppress(OSError):  # a child may end while it is looked at
            for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
                if re.search(r"multiprocessing\.(spawn|forkserver)", Path(f"/proc/{child}/cmdline").read_text()):
                    return
        time.sleep(0.05)
    pytest.fail(process.output)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_signal_to_all_processes_saves_and_the_run_ends_as_without_workers(mnorm, method):
    Path("launch.py").write_text(LAUNCHER)
    command, launcher = (FIT, "--run_dir run --data.num_workers 1"), f"launch.py {method}"
    with Process(*command, fault("Announce", step=2, pause=2), launcher=launcher) as process:
        process.wait_for("started")
        os.killpg(process.popen.pid, signal.SIGTERM)
        assert "Traceback" not in process.finish(status=143)
    assert checkpoint("run")["global_step"] == 3

    with Process(*command, launcher=launcher) as process:
        wait_for_a_worker_that_is_still_importing(process)
        os.killpg(process.popen.pid, signal.SIGTERM if method == "spawn" else signal.SIGINT)
        assert "Traceback" not in process.finish(status=143 if method == "spawn" else 130)

    with Process(*command, launcher=launcher) as process:
        assert "Traceback" not in process.finish()
    mnorm(FIT, "--run_dir unbroken")
    assert_same_run("run", "unbroken")

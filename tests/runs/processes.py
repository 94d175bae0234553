"""Runs the command in processes of its own, each in a new session so that all its children can be found."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.command import words

REPOSITORY = Path(__file__).parents[2]
TIMEOUT = 300


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Process:
    def __init__(self, *parts, launcher="", env=None, **options):
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        base = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(REPOSITORY), "GLOO_SOCKET_IFNAME": "lo"}
        self.popen = subprocess.Popen(
            [sys.executable, *words([launcher, "-m mnorm", *parts])],
            env=os.environ | base | (env or {}),
            stdout=self.log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            **options,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()
        self.log.close()

    @property
    def output(self):
        self.log.seek(0)
        return self.log.read()

    def wait_for(self, path):
        deadline = time.monotonic() + TIMEOUT
        while not Path(path).exists():
            assert self.popen.poll() is None, self.output
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def finish(self, status=0):
        """Waits for the exit status, and for every process of the session to be gone."""
        assert self.popen.wait(TIMEOUT) == status, self.output
        deadline = time.monotonic() + 30
        while self._alive():
            assert time.monotonic() < deadline, "a process was left over"
            time.sleep(0.1)
        return self.output

    def _alive(self):
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                state, _, _, session = stat.read_text().rpartition(")")[2].split()[:4]
                if int(session) == self.popen.pid and state != "Z":
                    return True
        return False


def run_process(*parts, status=0, **options):
    with Process(*parts, **options) as process:
        return process.finish(status)

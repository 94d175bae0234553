"""Runs one contestant in a process of its own, so that its allocator and its peak memory are its own."""

import multiprocessing
import os
import platform
import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple


class Machine(NamedTuple):
    """What all contestants share."""

    data: Path
    scratch: Path
    device: str
    threads: int


class Contestant(NamedTuple):
    """`function`, as module:name, is called with the machine and `arguments`, and returns its `Stopwatch`."""

    function: str
    arguments: dict[str, Any]
    tunes_process: bool = True  # the allocator and OpenMP, as the mnorm command does
    threads: int | None = None  # in place of the machine's
    crowded: bool = False  # whether other jobs keep every core busy meanwhile


def describe(machine: Machine) -> str:
    """The processor, the libraries, and the arithmetic that it has."""
    import torch
    from torch import backends

    from mnorm.runs.precision import has_bfloat16

    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "pytorch-lightning"))
    if machine.device == "cuda":
        switches = {"convolutions": backends.cudnn.allow_tf32, "matrix products": backends.cuda.matmul.allow_tf32}
        tf32 = " and ".join(f"{'on' if is_on else 'off'} for {name}" for name, is_on in switches.items())
        return f"{torch.cuda.get_device_name()}, float32 with TF32 {tf32}; {libraries}."
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    units = "with" if has_bfloat16(torch.device("cpu")) else "without"
    return (
        f"{named[1] if named else platform.machine()}, {machine.threads} threads, {units} bfloat16 units; {libraries}."
    )


class Sample(NamedTuple):
    seconds: list[float]  # each step, its data included
    waiting: list[float]  # the part of each step before its batch was at hand
    peak_bytes: int


@dataclass
class Stopwatch:
    """Times steps from the end of one to the end of the next, after `warm_up` of them."""

    device: str
    warm_up: int = 0
    seconds: list[float] = field(default_factory=list)
    waiting: list[float] = field(default_factory=list)
    _last: float = field(default_factory=time.perf_counter)
    _waited: float = 0.0

    def restart(self) -> None:
        self._last = time.perf_counter()

    def batch_arrived(self) -> None:
        self._waited = time.perf_counter() - self._last

    def step_ended(self) -> None:
        if self.device == "cuda":
            import torch

            torch.cuda.synchronize()
        before, self._last = self._last, time.perf_counter()
        self.warm_up -= 1
        if self.warm_up < 0:
            self.seconds.append(self._last - before)
            self.waiting.append(self._waited)


def timed(step: Callable[[], object], machine: Machine, steps: int, warm_up: int) -> Stopwatch:
    stopwatch = Stopwatch(machine.device, warm_up)
    for _ in range(warm_up + steps):
        step()
        stopwatch.step_ended()
    return stopwatch


def measure(contestant: Contestant, machine: Machine) -> Sample:
    with ExitStack() as stack:
        for _ in range(machine.threads * contestant.crowded):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        return process.submit(_in_own_process, contestant, machine).result()


def _in_own_process(contestant: Contestant, machine: Machine) -> Sample:
    os.environ["MNORM_CACHE_DIR"] = str(machine.scratch / "cache")
    if contestant.tunes_process:
        from mnorm.runs.process import limit_spinning, tune_allocator

        tune_allocator()
        limit_spinning()
    import torch

    torch.set_num_threads(contestant.threads or machine.threads)
    with redirect_stdout(sys.stderr):
        stopwatch = resolve_name(f"benchmarks.{contestant.function}")(machine, **contestant.arguments)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if machine.device == "cuda" else resident
    return Sample(stopwatch.seconds, stopwatch.waiting, peak)

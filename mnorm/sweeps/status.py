"""One view of a sweep: what is done, running, failed and left, with each failure's log."""

import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from mnorm.sweeps.launchers import slurm_queue
from mnorm.sweeps.plans import Plan
from mnorm.sweeps.steps import Note, Step, is_locked
from mnorm.text import show

URGENT = ("failed", "running", "queued")


def show_status(plans: list[Plan], sweep_dir: Path) -> None:
    queue, states, lines = cache(_queue), [], []
    for plan in plans:
        steps = []
        for step in plan.steps():
            note = Note.read(step.folder)
            steps.append((step, _state_of_step(step, note, note.launcher == "slurm" and note.job_id in queue())))
        states.append(_state_of_cell(plan, steps))
        lines.append(f"{plan.index:4}  {states[-1]:7}  {plan.cell.name}{_details(plan, bool(steps))}")
        for step, state in steps:
            if state in ("failed", "running"):
                part = os.path.relpath(step.folder, plan.path)
                which = "" if part == "." else f"{part} {state}. "
                if remark := (which + describe_job(step.folder)).strip():
                    lines.append(f"{'':15}{remark}")
    show(f"{len(plans)} cell(s) in {sweep_dir}: {counted(states)}", *lines)


def counted(states: Iterable[str]) -> str:
    return ", ".join(f"{count} {state}" for state, count in Counter(states).items())


def describe_job(folder: Path) -> str:
    """Why the latest job in a folder failed, if it did, and where its log is."""
    note = Note.read(folder)
    log = note.log and f"The log of job {note.job_id}: {os.path.normpath(folder / note.log)}"
    return " ".join(filter(None, [note.failure, log]))


def _queue() -> set[str]:
    with suppress(subprocess.CalledProcessError):
        return slurm_queue() if shutil.which("squeue") else set()
    return set()


def _state_of_step(step: Step, note: Note, is_in_queue: bool) -> str:
    if is_locked(step.folder):
        return "running"
    return "failed" if note.failure else "queued" if is_in_queue else "waiting"


def _state_of_cell(plan: Plan, steps: list[tuple[Step, str]]) -> str:
    if plan.refusal is not None:
        return "refused"
    if not steps:
        return "done"
    if urgent := [state for state in URGENT if any(step_state == state for _, step_state in steps)]:
        return urgent[0]
    if all(step.kind == "test" for step, _ in steps):
        return "test"
    return "resume" if any(run.folder.config.exists() for run in plan.runs) else "new"


def _details(plan: Plan, has_steps: bool) -> str:
    if plan.refusal is not None:
        return f": {plan.refusal}"
    if plan.search is None:
        return f" + {len(plan.runs[0].tests)} test(s)" if plan.runs[0].tests else ""
    progress = f": {plan.ended_trials()} of {plan.search.trials} trials"
    if has_steps or plan.select == "oracle":
        return progress
    (run,) = plan.chosen()
    values = ", ".join(f"{key}={value}" for key, value in run.cell.fixed.items() if key not in plan.cell.fixed)
    return f"{progress}; chose {run.folder.path.name}, with {values}"

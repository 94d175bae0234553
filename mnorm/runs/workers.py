# MOVED
from contextlib import nullcontext as ForkServer  # noqa: F401

from mnorm.runs import process


def call_in_worker(job, server=None):
    return process.call_in_worker(job)

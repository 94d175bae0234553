"""What mnorm may do to a process that is its own: the command's or a worker's, never that of a user's program."""

import ctypes
import io
import platform
import sys

_is_own = False


def claim_process() -> None:
    global _is_own
    _is_own = True
    tune_allocator()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows has an encoding without Greek letters
        sys.stdout.reconfigure(errors="backslashreplace")


def is_own_process() -> bool:
    """If so, Lightning may start further DDP ranks by running this process's command line again."""
    return _is_own


def tune_allocator() -> None:
    """Makes glibc keep freed memory. By default it returns each large tensor's pages, and faults them in next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)

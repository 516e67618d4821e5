"""This module finds how much memory this process may use, and has it reuse what it frees."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

CGROUPS, OWN_CGROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
LARGEST_REUSED = 2**25  # bytes. glibc raises its own threshold this far as it frees large blocks.


def free_memory(cgroups: Path = CGROUPS, own: Path = OWN_CGROUP) -> int:
    """Return how many more bytes this process may allocate."""
    limits, held = [psutil.virtual_memory().available], psutil.Process().memory_info().rss
    for group in _control_groups(own):
        version_1 = cgroups / "memory" / group / "memory.limit_in_bytes"
        texts = (_read(path).strip() for path in (cgroups / group / "memory.max", version_1))
        limits += [max(0, int(text) - held) for text in texts if text.isdigit()]
    return min(limits + _room_under_ulimits())


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Have glibc keep freed memory inside the block, unless the user has tuned it.

    Otherwise it gives a batch's activations back to the system, and the next batch waits for every
    page of them again.
    """
    is_tuned = any(v for k, v in os.environ.items() if k.startswith(("GLIBC_TUNABLES", "MALLOC_")))
    if is_tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, LARGEST_REUSED)
    libc.mallopt(M_TRIM_THRESHOLD, 32 * LARGEST_REUSED)
    try:
        yield
    finally:
        libc.mallopt(M_TRIM_THRESHOLD, 2 * LARGEST_REUSED)  # as glibc itself pairs them
        libc.malloc_trim(0)


def gigabytes(size: float) -> str:
    """Format a number of bytes as gigabytes."""
    return f"{size / 1e9:,.1f} GB"


def _room_under_ulimits() -> list[int]:
    """Return the bytes that are left under each of Linux's `ulimit -d` and `ulimit -v`, if set."""
    if sys.platform != "linux":
        return []
    process = psutil.Process()
    memory = process.memory_info()
    used = {psutil.RLIMIT_DATA: memory.data, psutil.RLIMIT_AS: memory.vms}
    limits = {kind: process.rlimit(kind)[0] for kind in used}
    return [max(0, most - used[k]) for k, most in limits.items() if most != psutil.RLIM_INFINITY]


def _control_groups(own: Path) -> set[Path]:
    """Return this process's Linux control groups, and all their parents."""
    paths = {Path(line.rpartition(":")[2].lstrip("/")) for line in _read(own).splitlines()}
    return {Path(), *paths, *(parent for path in paths for parent in path.parents)}


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""

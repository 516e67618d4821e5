"""This module finds how much memory this process may use, within a container's limits."""

from pathlib import Path

import psutil

CGROUPS, OWN_CGROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def free_memory(cgroups: Path = CGROUPS, own: Path = OWN_CGROUP) -> int:
    """Return how many more bytes this process may allocate."""
    limits, held = [psutil.virtual_memory().available], psutil.Process().memory_info().rss
    for group in _control_groups(own):
        version_1 = cgroups / "memory" / group / "memory.limit_in_bytes"
        texts = (_read(path).strip() for path in (cgroups / group / "memory.max", version_1))
        limits += [max(0, int(text) - held) for text in texts if text.isdigit()]
    return min(limits)


def gigabytes(size: float) -> str:
    """Format a number of bytes as gigabytes."""
    return f"{size / 1e9:,.1f} GB"


def _control_groups(own: Path) -> set[Path]:
    """Return this process's Linux control groups, and all their parents."""
    paths = {Path(line.rpartition(":")[2].lstrip("/")) for line in _read(own).splitlines()}
    return {Path(), *paths, *(parent for path in paths for parent in path.parents)}


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""

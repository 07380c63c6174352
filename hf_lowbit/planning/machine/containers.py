"""The limits that a Linux control group, version 1 or 2, puts on this process."""

import math
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")
UNLIMITED = 2**60
"""Version 1 spells "no limit" as a number near 2^63."""


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _numbers(*paths: Path) -> list[int]:
    """The positive numbers in these files, which leaves out `max` and -1."""
    return [int(word) for path in paths for word in _words(path) if word.isdecimal() and int(word)]


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and its ancestors. A container may see only the top one."""
    for line in _words(MEMBERSHIP):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            top, own = MOUNT / (controller if controllers else ""), Path(path.lstrip("/"))
            yield from (top / folder for folder in (own, *own.parents))


def memory_left() -> int | None:
    """Bytes under the tightest limit, or `None` with no limit. The kernel drops cached files before it kills."""
    left = []
    for group in _groups("memory"):
        for limit in _numbers(group / "memory.max", group / "memory.limit_in_bytes"):
            words = _words(group / "memory.stat")
            counts = dict(zip(words[::2], words[1::2], strict=False))
            cached = sum(
                int(counts.get(f"total_{key}", counts.get(key, 0))) for key in ("active_file", "inactive_file")
            )
            used = sum(_numbers(group / "memory.current", group / "memory.usage_in_bytes")) - cached
            if limit < UNLIMITED:
                left.append(max(limit - max(used, 0), 0))
    return min(left, default=None)


def core_quota() -> int | None:
    """Cores' worth of processor time under the tightest quota, or `None` with no quota."""
    quotas = []
    for group in _groups("cpu"):
        match _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period]:
                quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)

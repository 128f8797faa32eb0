"""This machine: its names, and what this process may use of it, inside a container too."""

import ipaddress
import math
import os
import subprocess
import sys
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_DEVICES = Path("/sys/devices")
_PERFORMANCE_CAPACITY = 0.7
"""A core that the kernel rates below this share of the best is an efficiency core."""


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _limit(name: str) -> list[int]:
    words = _text(_CGROUP / name).split()
    return [] if "max" in words else [int(word) for word in words]


def available_memory() -> int:
    available: int = psutil.virtual_memory().available
    own: int = psutil.Process().memory_info().rss
    limits = _limit("memory.max") + _limit("memory/memory.limit_in_bytes")
    return min([available, *(limit - own for limit in limits)])


def usable_cores() -> int:
    """Physical cores, since a second thread on a core gains little; but two where there are two.

    Where a CPU has two kinds, only the performance cores count: each step of a pass waits for its
    slowest thread.
    """
    allowed = set(range(os.cpu_count() or 1))
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
    logical = len(allowed)
    if len(quota := _limit("cpu.max")) == 2:
        logical = min(logical, math.ceil(quota[0] / quota[1]))
    physical = _performance_cores(allowed) or psutil.cpu_count(logical=False) or logical
    return min(logical, max(physical, 2))


def _performance_cores(allowed: set[int]) -> int:
    """The physical cores of the faster kind among `allowed`; 0 where the system does not tell."""
    if sys.platform == "darwin":
        asked = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
        return int(subprocess.run(asked, capture_output=True, text=True).stdout or 0)
    folders = {cpu: _DEVICES / "system" / "cpu" / f"cpu{cpu}" for cpu in allowed}
    fast = allowed & _cpu_list(_DEVICES / "cpu_core" / "cpus")  # Intel's own list
    if not fast:
        capacity = {cpu: int(_text(path / "cpu_capacity") or 0) for cpu, path in folders.items()}
        least = max(capacity.values()) * _PERFORMANCE_CAPACITY
        fast = {cpu for cpu in allowed if capacity[cpu] >= least}
    return len({_text(folders[cpu] / "topology" / "thread_siblings_list") for cpu in fast} - {""})


def _cpu_list(path: Path) -> set[int]:
    """The CPUs in a list such as `0-7,16`."""
    spans = (part.split("-") for part in _text(path).split(",") if part)
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _text(path: Path) -> str:
    """What the kernel says in `path`, or nothing where this system has no such file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""

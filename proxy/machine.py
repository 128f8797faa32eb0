"""This machine: its names, and what this process may use of it, inside a container too."""

import ipaddress
import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _limit(name: str) -> list[int]:
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):  # no such control, or "max"
        return []


def available_memory() -> int:
    available: int = psutil.virtual_memory().available
    own: int = psutil.Process().memory_info().rss
    limits = _limit("memory.max") + _limit("memory/memory.limit_in_bytes")
    return min([available, *(limit - own for limit in limits)])


def usable_cores() -> int:
    """Physical cores, since a second thread on a core gains little; but two where there are two."""
    logical = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        logical = len(os.sched_getaffinity(0))
    if len(quota := _limit("cpu.max")) == 2:
        logical = min(logical, math.ceil(quota[0] / quota[1]))
    return min(logical, max(psutil.cpu_count(logical=False) or logical, 2))

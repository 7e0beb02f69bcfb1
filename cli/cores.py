"""How many threads a process can keep busy."""

import contextlib
import math
import os
from pathlib import Path

_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores(quota: Path = _QUOTA) -> int:
    """Those that it may run on. Threads beyond a container's quota only use it up sooner."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):
        allowed, period = map(int, quota.read_text().split())
        return min(cores or 1, math.ceil(allowed / period))
    return cores or 1


def master_threads() -> int:
    stated = os.environ.get("OMP_NUM_THREADS", "")
    return int(stated) if stated.isdecimal() and int(stated) else usable_cores()

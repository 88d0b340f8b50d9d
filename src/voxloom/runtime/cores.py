"""How many cores this process may keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

# The files of a control group that hold its quota and period, in versions 2 and 1.
_QUOTA_FILES = ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")


def usable_cores() -> int:
    """The cores that the process may run on, or as many as its container's CPU quota pays for."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *map(math.ceil, cpu_quotas(Path("/")))])


def cpu_quotas(root: Path) -> Iterator[float]:
    """The quota, in cores, of each Linux control group that holds this process and has one."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in memberships):
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container may see the host's name for its group, but only the group itself, mounted at the top.
        for ancestor in (inner := PurePosixPath(group.lstrip("/")), *inner.parents):
            folder = root / "sys/fs/cgroup" / controllers / ancestor
            with suppress(OSError, ValueError):  # no limit is "max" in version 2, and -1 in version 1
                text = " ".join((folder / name).read_text() for name in _QUOTA_FILES[bool(controllers)])
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota / period

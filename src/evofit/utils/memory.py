"""The memory that is still available to this process.

psutil reports only the machine. Containers, SLURM and systemd set their limits on a cgroup: the
process's own, or any ancestor.
"""

from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import psutil


class _CgroupLayout(NamedTuple):
    mount: str
    limit_files: tuple[str, ...]
    # Keys of memory.stat. The cgroup's total would include the page cache, which is reclaimable.
    usage_keys: tuple[str, ...]


_CGROUP_V1 = _CgroupLayout(
    "sys/fs/cgroup/memory", ("memory.limit_in_bytes",), ("total_rss", "total_shmem")
)
_CGROUP_V2 = _CgroupLayout("sys/fs/cgroup", ("memory.max", "memory.high"), ("anon", "shmem"))


def get_available_memory(root: Path = Path("/")) -> int:
    """Return the available bytes. `root` is the directory that contains `proc` and `sys`."""
    available = int(psutil.virtual_memory().available)
    for cgroup, layout in _iterate_cgroups(root):
        for name in layout.limit_files:
            if (limit := _read_optional_file(cgroup / name).strip()).isdigit():  # not "max"
                available = min(available, int(limit) - _read_used_bytes(cgroup, layout))
    return max(available, 0)


def _iterate_cgroups(root: Path) -> Iterator[tuple[Path, _CgroupLayout]]:
    """In a container the listed path may be the host's; then only the mount point exists."""
    for line in _read_optional_file(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            layout = _CGROUP_V1 if controllers else _CGROUP_V2
            leaf = PurePosixPath(path.lstrip("/"))
            for cgroup in (leaf, *leaf.parents):
                yield root / layout.mount / cgroup, layout


def _read_used_bytes(cgroup: Path, layout: _CgroupLayout) -> int:
    lines = _read_optional_file(cgroup / "memory.stat").splitlines()
    entries = (line.partition(" ") for line in lines)
    used_bytes = sum(int(size) for key, _, size in entries if key in layout.usage_keys)
    return used_bytes or int(psutil.Process().memory_info().rss)


def _read_optional_file(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


@cache
def raise_malloc_thresholds() -> None:
    """Keep temporary arrays of a few MB in the heap; their page faults can take a third of a loop.

    On freeing a mapped block of up to 32 MB, glibc raises its thresholds for mapping and trimming
    to match (see mallopt(3)). The block's pages are never touched.
    """
    np.empty(30 * 2**20, np.uint8)

"""Memory limits, read from a directory that mimics the kernel's cgroup files."""

import psutil
import pytest

from evofit.utils.memory import get_available_memory

MB = 2**20
UNLIMITED_1 = 9223372036854771712

LAYOUTS = {
    "SLURM, version 1": (
        "5:cpu,cpuacct:/other\n4:memory:/slurm/uid_1/job_7/step_0\n0::/user.slice",
        {
            "memory/slurm/uid_1/job_7/step_0/memory.limit_in_bytes": UNLIMITED_1,
            "memory/slurm/uid_1/job_7/memory.limit_in_bytes": 100 * MB,
            "memory/slurm/uid_1/job_7/memory.stat": f"total_cache {MB}\ntotal_rss {30 * MB}",
            "memory/other/memory.limit_in_bytes": MB,
        },
    ),
    "systemd, where a sibling holds part of the slice": (
        "0::/work.slice/fit.service",
        {
            "work.slice/fit.service/memory.max": 90 * MB,
            "work.slice/fit.service/memory.stat": f"anon {10 * MB}",
            "work.slice/memory.max": 200 * MB,
            "work.slice/memory.stat": f"anon {120 * MB}\nfile {60 * MB}\nshmem {10 * MB}",
        },
    ),
    "systemd's MemoryHigh": (
        "0::/a:b.scope",
        {
            "a:b.scope/memory.max": "max",
            "a:b.scope/memory.high": 80 * MB,
            "a:b.scope/memory.stat": f"anon {10 * MB}",
        },
    ),
    "a container that shows the host's path": (
        "9:memory:/docker/abc",
        {"memory/memory.limit_in_bytes": 80 * MB, "memory/memory.stat": f"total_rss {10 * MB}"},
    ),
    "a container": ("0::/", {"memory.max": 80 * MB, "memory.stat": f"anon {10 * MB}"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_available_memory_is_the_lowest_cgroup_limit(tmp_path, layout):
    membership, files = LAYOUTS[layout]
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert get_available_memory(tmp_path) == 70 * MB


def test_available_memory_without_cgroups_is_the_machines(tmp_path):
    assert 0 < get_available_memory(tmp_path) < psutil.virtual_memory().total

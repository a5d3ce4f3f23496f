"""The cores and memory that this process may use, and how busy they are."""

from __future__ import annotations

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

import psutil

from gpu_callbacks.model.units import MIB

SHORTEST_READING_S = 0.05  # Linux counts CPU time in ticks of 10 ms, so a share of less than five would be noise
CGROUP, OWN_CGROUPS, CPUS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"), Path("/sys/devices/system/cpu")
VMSTAT = Path("/proc/vmstat")
NO_LIMIT = 2**62  # bytes: version 1 of cgroups writes "none" as a number above this


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroups(controller: str = "") -> list[Path]:
    """This process's cgroup and those above it: any may set the limit. Version 1 has a tree for each controller."""
    entries = (word.split(":", 2) for word in _words(OWN_CGROUPS) if word.count(":") >= 2)
    own = Path(next((path for _, names, path in entries if controller in names.split(",")), "").lstrip("/"))
    return [own, *own.parents]


def _cpu_quota(root: Path) -> tuple[float, Path] | None:
    """The tightest CPU quota of any cgroup, in cores, and the file that counts that cgroup's CPU time."""
    limits = [(_words(root / group / "cpu.max"), root / group / "cpu.stat") for group in _cgroups()]
    for group in _cgroups("cpu"):
        words = _words(root / "cpu" / group / "cpu.cfs_quota_us") + _words(root / "cpu" / group / "cpu.cfs_period_us")
        limits.append((words, root / "cpuacct" / group / "cpuacct.usage"))
    quotas = [
        (int(words[0]) / int(words[1]), usage) for words, usage in limits if len(words) == 2 and words[0].isdigit()
    ]
    return min(quotas, default=None)


def _counters(path: Path) -> dict[str, int]:
    words = _words(path)
    return {name: int(value) for name, value in zip(words[::2], words[1::2], strict=False) if value.isdigit()}


def _memory_files(root: Path, in_version_2: str, in_version_1: str) -> list[Path]:
    files = [root / group / in_version_2 for group in _cgroups()]
    return files + [root / "memory" / group / in_version_1 for group in _cgroups("memory")]


def free_ram_mib(root: Path | None = None) -> float:
    """Under the tightest limit, the machine's or a cgroup's. The page cache counts as free."""
    free = [psutil.virtual_memory().available]
    for file in _memory_files(root or CGROUP, "memory.max", "memory.limit_in_bytes"):
        limit = _words(file)
        if limit and limit[0].isdigit() and int(limit[0]) < NO_LIMIT:
            stat = _counters(file.with_name("memory.stat"))
            in_use = ("anon", "shmem") if file.name == "memory.max" else ("total_rss", "total_shmem")
            free.append(int(limit[0]) - sum(stat.get(name, 0) for name in in_use))
    return round(float(min(free)) / MIB)


def kills_for_ram() -> int | None:
    """How many processes the kernel has killed for RAM: in the nearest cgroup that counts them, or on the machine."""
    files = [*_memory_files(CGROUP, "memory.events", "memory.oom_control"), VMSTAT]
    return next((counters["oom_kill"] for counters in map(_counters, files) if "oom_kill" in counters), None)


def free_shared_memory_mib(folder: str = "/dev/shm") -> float | None:
    """None on a system that has no such folder."""
    try:
        return round(shutil.disk_usage(folder).free / MIB)
    except OSError:
        return None


class Cores:
    def __init__(self, root: Path = CGROUP) -> None:
        self._allowed = set(range(os.cpu_count() or 1))
        with suppress(AttributeError, psutil.Error):  # macOS has no affinity
            self._allowed = set(psutil.Process().cpu_affinity())
        self.count: float = len(self._allowed)
        self._usage: Path | None = None
        if (quota := _cpu_quota(root)) and quota[0] < self.count:
            self.count, self._usage = quota
        self._before = self._busy_and_total()

    def physical(self, cpus: Path = CPUS) -> float | None:
        """How many cores the allowed vCPUs or hyperthreads run on. None where the system does not tell."""
        siblings = {"".join(_words(cpus / f"cpu{cpu}/topology/thread_siblings_list")) for cpu in self._allowed}
        return None if "" in siblings else min(len(siblings), self.count)

    def busy_pct(self) -> float | None:
        """How busy the cores were since the last answer. None if that was too recent to tell."""
        now = self._busy_and_total()
        busy, total = now[0] - self._before[0], now[1] - self._before[1]
        if total < SHORTEST_READING_S * self.count:
            return None
        self._before = now
        return min(100.0, max(0.0, 100 * busy / total))

    def _busy_and_total(self) -> tuple[float, float]:
        if self._usage and (words := _words(self._usage)):
            seconds = int(words[1]) / 1e6 if words[0] == "usage_usec" else int(words[0]) / 1e9
            return seconds, time.perf_counter() * self.count
        cores = [times for index, times in enumerate(psutil.cpu_times(percpu=True)) if index in self._allowed]
        total = sum(map(sum, cores))
        return total - sum(times.idle + getattr(times, "iowait", 0) for times in cores), total

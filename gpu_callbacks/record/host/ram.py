"""The RAM that the training process and its workers hold, from counters that Linux keeps ready.

The resident size would count mapped files, which the kernel can drop. An exact account of shared pages, as from
psutil's `memory_full_info`, walks every page and takes milliseconds for each process.
"""

from __future__ import annotations

import multiprocessing.process
import os
import re
from contextlib import suppress
from math import inf

from gpu_callbacks.model.units import MIB
from gpu_callbacks.record.host.resources import free_ram_mib

MOVED_MIB = 64  # free RAM takes longer to read, so it is read again only when the fit's own has moved this far
LONGEST_FILE = 16384  # bytes: these files have under 2,000, but a status lists all of the user's groups
_SIZE = re.compile(rb"\n(RssAnon|VmSwap|RssShmem|Shmem):\s+(\d+) kB")


def _sizes_mib(name: str) -> dict[bytes, float]:
    """From a file of /proc. Empty if the process has ended, or the system does not tell."""
    with suppress(OSError):
        file = os.open(f"/proc/{name}", os.O_RDONLY)
        try:
            return {kind: int(kib) / 1024 for kind, kib in _SIZE.findall(os.read(file, LONGEST_FILE))}
        finally:
            os.close(file)
    return {}


def _held_mib(sizes: dict[bytes, float]) -> float | None:
    return sizes[b"RssAnon"] + sizes.get(b"VmSwap", 0) if b"RssAnon" in sizes else None


def _children() -> list[int]:
    """`active_children()` would also collect the exit status of those that have ended, which is the loader's to do."""
    pids = []
    for child in getattr(multiprocessing.process, "_children", set()).copy():
        with suppress(ValueError, AttributeError):  # it has just been closed
            pids.append(child.pid)
    return pids


class Ram:
    def __init__(self) -> None:
        self._shared_before_mib = _sizes_mib("meminfo").get(b"Shmem", 0)
        self._first_seen_mib: dict[int, float] = {}
        self._when_free_was_read_mib = inf
        self.in_use_mib = 0.0
        self.limit_mib = inf  # what `in_use_mib` can reach

    def read(self, recorded_bytes: int) -> dict[str, float]:
        """The columns of a sample. `recorded_bytes` are our own record's, which is not the program's growth."""
        sizes, sample = _sizes_mib("self/status"), {}
        if (own := _held_mib(sizes)) is not None:
            own += self._new_shared_mib(sizes.get(b"RssShmem", 0)) - recorded_bytes / MIB
            sample = {"ram_mib": own, "worker_ram_gain_mib": self._workers_gain_mib()}
        self.in_use_mib = sum(sample.values())
        if abs(self.in_use_mib - self._when_free_was_read_mib) >= MOVED_MIB:
            sample["ram_free_mib"] = free = free_ram_mib()
            self._when_free_was_read_mib, self.limit_mib = self.in_use_mib, self.in_use_mib + free
        return sample

    def _new_shared_mib(self, mapped_mib: float) -> float:
        """Workers' batches arrive in shared memory. To read what was there before, as in /dev/shm, takes no RAM."""
        return mapped_mib and min(mapped_mib, max(0, _sizes_mib("meminfo").get(b"Shmem", 0) - self._shared_before_mib))

    def _workers_gain_mib(self) -> float:
        """A forked worker begins with all of its parent's pages, and shares them. So only what it adds counts."""
        now = {pid: mib for pid in _children() if (mib := _held_mib(_sizes_mib(f"{pid}/status"))) is not None}
        self._first_seen_mib = {pid: self._first_seen_mib.get(pid, mib) for pid, mib in now.items()}
        return sum(now.values()) - sum(self._first_seen_mib.values())

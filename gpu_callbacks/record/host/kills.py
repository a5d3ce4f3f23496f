"""Whether the kernel has killed a process because RAM ran out.

Only the kernel's log names the victim, and users may not read it. So we watch the kernel's count of such kills, and
whether the program outlives a rise in it.
"""

from __future__ import annotations

import re
import time
from contextlib import suppress
from math import inf
from pathlib import Path

from gpu_callbacks.record.host.resources import kills_for_ram

LOOK_EVERY_S = 0.5  # the kernel counts a kill just before it sends the signal, so by the next look that has come
RECENT_S = 40.0  # torchrun gives the other ranks 30 s to end, and a loader looks at its workers every 5 s
SIGKILL_BIT = 1 << 8  # signal 9, in a mask of pending signals


class Kills:
    """Create it before the program starts. Call `look` while that runs, and once more when it has ended."""

    def __init__(self) -> None:
        self._count, self._rose_at = kills_for_ram(), -inf
        self.spared_the_program = True

    @property
    def is_recent(self) -> bool:
        return time.monotonic() - self._rose_at < RECENT_S

    def look(self, pid: int) -> float:
        count = kills_for_ram()
        if count is not None and self._count is not None and count > self._count:
            self._count, self._rose_at, self.spared_the_program = count, time.monotonic(), False
        elif not self.spared_the_program:
            self.spared_the_program = _lives_on(pid)
        return LOOK_EVERY_S


def _lives_on(pid: int) -> bool:
    """A killed process takes seconds to give back much RAM, and all that time its signal shows as pending."""
    with suppress(OSError):
        pending = re.search(rb"ShdPnd:\s+(\w+)", Path(f"/proc/{pid}/status").read_bytes())
        return not (pending and int(pending[1], 16) & SIGKILL_BIT)
    return False

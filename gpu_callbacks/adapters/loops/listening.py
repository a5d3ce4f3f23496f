"""Whose training the hooks record for one callback, in a `with` block or under `gpudiag run`."""

from __future__ import annotations

import os
import sys
import threading
from dataclasses import dataclass, field
from time import perf_counter

# Each task of a pool is a fit. But a report costs about 0.1 s, and some programs send thousands of small tasks. So a
# worker reports on this many short tasks, enough for a small sweep, and the later ones run together as one fit.
MOST_SHORT_TASKS = 8
SHORT_TASK_S = 10.0  # the report on a longer task costs 1% of it


@dataclass
class Listening:
    """It follows one thread of one process, and the processes that are forked from that process."""

    fits_before: int
    ends_with_block: bool  # otherwise its fit ends with the process
    thread: int = field(default_factory=threading.get_ident)
    pid: int = field(default_factory=os.getpid)
    in_framework: bool = False  # a framework's fit is running, and that framework's adapter records it
    cannot_begin: bool = False  # beginning a fit has failed, and that has been logged
    has_exit_handler: bool = False
    _short_tasks: int = 0
    _task_began_at: float = field(default_factory=perf_counter)

    def follows_this_thread(self) -> bool:
        """In a forked process, the main thread is whichever one forked. A pool replaces workers from a thread."""
        if self.pid == os.getpid():
            return self.thread == threading.get_ident()
        return threading.current_thread() is threading.main_thread() and not is_a_loader_worker()

    def task_ends_its_fit(self) -> bool:
        """Call it once as each task that has trained ends."""
        began_at, self._task_began_at = self._task_began_at, perf_counter()
        is_short = self._task_began_at - began_at < SHORT_TASK_S
        self._short_tasks += is_short
        return not is_short or self._short_tasks <= MOST_SHORT_TASKS


def is_a_loader_worker() -> bool:
    return getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None) is not None

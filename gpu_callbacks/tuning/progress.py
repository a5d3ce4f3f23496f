"""A bar that counts the budget's seconds, and names the trial that is running."""

from __future__ import annotations

import sys
import threading
import time

from tqdm import tqdm

from gpu_callbacks.model.tuning import Change, Kind
from gpu_callbacks.render.tuning import label


class _Bar(tqdm):  # type: ignore[misc]
    monitor_interval = 0  # tqdm's monitor thread would outlive the bar


_Bar.set_lock(threading.RLock())  # making tqdm's own lock would fix multiprocessing's start method for good


class Progress:
    def __init__(self, budget_s: float, verbose: bool) -> None:
        self._began = time.perf_counter()
        layout = "tune |{bar:20}| {n:.0f} of at most {total:.0f}s  {desc}"
        self._bar = _Bar(total=budget_s, bar_format=layout, file=sys.stdout, leave=False, disable=not verbose)

    def announce(self, kind: Kind, change: Change) -> None:
        if not self._bar.disable:
            self._bar.n = min(time.perf_counter() - self._began, self._bar.total)
            self._bar.set_description_str(label(kind, change))

    def close(self) -> None:
        self._bar.close()

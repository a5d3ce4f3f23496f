"""End a trial that has stopped making steps."""

from __future__ import annotations

import signal
import time
from typing import Any

from gpu_callbacks.tuning.state.process import on_main_thread


class Hung(BaseException):
    """Not an `Exception`, which a dataset that retries its reads would swallow."""


class Watchdog:
    """Raises `Hung` in the training thread. Windows has no alarm, and only the main thread receives one."""

    def __init__(self, patience_s: float) -> None:
        self.works = hasattr(signal, "setitimer") and on_main_thread()
        self.patience_s = patience_s

    def __enter__(self) -> Watchdog:
        if self.works:
            self._began = time.monotonic()
            self._users_timer = signal.setitimer(signal.ITIMER_REAL, 0)
            self._users_handler = signal.signal(signal.SIGALRM, self._bark)
        self.start_again()
        return self

    def start_again(self) -> None:
        if self.works:
            signal.setitimer(signal.ITIMER_REAL, self.patience_s, self.patience_s)

    def __exit__(self, *error: object) -> None:
        if self.works:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, self._users_handler or signal.SIG_DFL)
            due_s, interval_s = self._users_timer
            if due_s:
                signal.setitimer(signal.ITIMER_REAL, max(0.001, due_s - (time.monotonic() - self._began)), interval_s)

    def _bark(self, *arguments: Any) -> None:
        raise Hung

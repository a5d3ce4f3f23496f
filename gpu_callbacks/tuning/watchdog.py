"""End a trial that has stopped making steps."""

from __future__ import annotations

import signal
import sys
import time
from contextlib import ExitStack
from typing import Any

from gpu_callbacks.tuning.state.process import on_main_thread


class Hung(BaseException):
    """Not an `Exception`, which a dataset that retries its reads would swallow."""


class Watchdog:
    """Raises `Hung` in the training thread by SIGALRM, so it works neither on Windows nor outside the main thread.

    A compiled model compiles again for a new shape or precision. That is not a hang, and may take `compiling_s`.
    """

    def __init__(self, patience_s: float, compiling_s: float = 0.0) -> None:
        self.works = hasattr(signal, "setitimer") and on_main_thread()
        self.patience_s, self._compiling_s = patience_s, compiling_s
        self.is_compiling = False
        self._exit = ExitStack()

    def __enter__(self) -> Watchdog:
        self._began = time.monotonic()
        if self.works:
            self._exit.callback(self._give_back_the_timer, *signal.setitimer(signal.ITIMER_REAL, 0))
            self._exit.callback(
                signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, self._ring) or signal.SIG_DFL
            )
            self._exit.callback(signal.setitimer, signal.ITIMER_REAL, 0)
            if dynamo := sys.modules.get("torch._dynamo"):
                self._listen_to(dynamo.callback_handler)
        self.start_again()
        return self

    def __exit__(self, *error: object) -> None:
        self._exit.close()

    def start_again(self) -> None:
        self._progress_at = time.monotonic()
        if self.works:
            signal.setitimer(signal.ITIMER_REAL, self.patience_s, self.patience_s)

    def _listen_to(self, compiler: Any) -> None:
        def began(*arguments: Any) -> None:
            self.is_compiling = True

        def ended(*arguments: Any) -> None:
            self.is_compiling = False
            self.start_again()

        for listeners, listener in ((compiler.start_callbacks, began), (compiler.end_callbacks, ended)):
            listeners.append(listener)
            self._exit.callback(_discard, listeners, listener)

    def _ring(self, *arguments: Any) -> None:
        now = time.monotonic()
        if self.is_compiling and now - self._began < self._compiling_s:
            return
        # Python handles an alarm late if it rang during compiled code, such as a backward pass that was compiling.
        if now - self._progress_at >= self.patience_s:
            raise Hung("stopped: the time ran out while compiling" if self.is_compiling else "")

    def _give_back_the_timer(self, due_s: float, interval_s: float) -> None:
        if due_s:
            overdue_s = 0.001  # zero would switch it off
            signal.setitimer(signal.ITIMER_REAL, max(overdue_s, due_s - (time.monotonic() - self._began)), interval_s)


def _discard(items: list[Any], item: Any) -> None:
    if item in items:  # `torch.compiler.reset` empties the list
        items.remove(item)

"""`with GPUDiag():` around code that tracks nothing, and `gpudiag run`: which fits there are, and when they end."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from gpu_callbacks.adapters.base import STEPS, guarded
from gpu_callbacks.adapters.frameworks.attaching import attach
from gpu_callbacks.adapters.loops import hooks
from gpu_callbacks.adapters.loops.finder import FinderAdapter
from gpu_callbacks.adapters.loops.passes import user_frame
from gpu_callbacks.adapters.unwatched import is_unwatched
from gpu_callbacks.live.history import latest_history
from gpu_callbacks.model.containment import contained
from gpu_callbacks.model.errors import CPUFallbackError

if TYPE_CHECKING:
    from gpu_callbacks.live.monitor import Monitor

LONGEST_LAST_STEP = 10  # usual steps. One that is longer holds what the program did after training


class UntrackedAdapter(FinderAdapter):
    _thread: int | None = None  # the one that is listened to
    _own: Monitor | None = None
    _in_framework = False
    cannot_begin = False  # an attempt has failed, and has been told
    _fits_before = 0
    _block_pid: int | None = None  # of the process in which a `with` block will end the fit
    _awaits_exit_of: int | None = None

    @property
    def monitor(self) -> Monitor | None:
        """Never a fit of `track`'s, which has the same source."""
        return self._own if self._own is self.history.running else None

    @property
    def is_listening(self) -> bool:
        return self._thread is not None

    def listen(self, in_block: bool) -> None:
        self._thread, self._pid = threading.get_ident(), os.getpid()
        self._block_pid = self._pid if in_block else None
        self._fits_before = len(self.history.recordings)
        hooks.stop_listening(self)
        hooks.listen(self)
        if in_block:
            self._begin_fit()

    def stop(self) -> None:
        hooks.stop_listening(self)
        self._thread = self._own = None
        self._forget_fit()

    @guarded(STEPS)
    def hand_over(self) -> None:
        """From now on only tracked loaders count. A fit that has seen nothing yet goes on."""
        monitor, has_seen_any = self.monitor, bool(self._open or self._backwards)
        self.stop()
        if monitor and (has_seen_any or monitor.recording.step_count):
            monitor.drop()
        elif monitor:
            monitor.in_case = False
            self.history.make_latest_results()

    def is_on_training_thread(self) -> bool:
        return threading.get_ident() == self._thread and os.getpid() == self._pid

    def hears(self) -> bool:
        if self.in_loader or self._in_framework or threading.get_ident() != self._thread or is_unwatched():
            return False
        if os.getpid() != self._pid:
            return self._goes_on_in_fork()
        latest = latest_history()
        return latest is None or latest.running in (None, self._own)

    def _goes_on_in_fork(self) -> bool:
        """A forked process may be a rank. The fit that it inherits is its parent's."""
        if _is_a_loader_worker():
            return False
        self._pid, self._own, self.history.running = os.getpid(), None, None
        self._forget_fit()
        return self.hears()

    # Its fits

    def fit(self) -> Monitor | None:
        if self.monitor is None and not (self.cannot_begin or _is_a_loader_worker()):
            self._begin_fit()
        return self.monitor

    @guarded(STEPS)
    def _begin_fit(self) -> None:
        self._forget_fit()
        self.cannot_begin = True
        self._own = self.begin(user_file=user_frame().f_code.co_filename, stage=self._stage_of_workers, in_case=True)
        self.cannot_begin = False
        self._own.cleanups.append(self._close_last_step)
        if self._pid not in (self._block_pid, self._awaits_exit_of):
            self._awaits_exit_of = self._pid
            # Unlike atexit, this also runs in a multiprocessing child, and before a process group is torn down.
            threading._register_atexit(self._process_ends)  # type: ignore[attr-defined]

    def _stage_of_workers(self) -> str:
        running: Any = self.history.running  # `track` may have taken the fit over
        return self.starting_stage if self.is_listening else str(running.timer.stage)

    @guarded(STEPS)
    def backward_began(self, losses: Any) -> None:
        monitor = self.monitor
        if monitor and monitor.fit.device == "cpu" and getattr(losses[0], "is_cuda", False) and self.hears():
            monitor.finish()  # that was a trial on the CPU, and the training on the GPU is another fit
        super().backward_began(losses)

    def process_group_ends(self) -> None:
        if self.hears() and (monitor := self.monitor) and monitor.has_started:
            self.end_fit(sys.exc_info()[1])

    def _process_ends(self) -> None:
        if os.getpid() != self._pid or not self.is_listening:
            return
        error = getattr(sys, "last_value", None)
        if type(error).__name__ == "OutOfMemoryError" and not self.history.recordings:
            self._begin_fit()
        self.end_fit(error)

    @guarded("the report")
    def end_fit(self, error: BaseException | None) -> None:
        """A fit in which nothing trained is kept only to explain an error, or as the one result of a block."""
        if not (monitor := self.monitor):
            return
        is_first = len(self.history.recordings) == self._fits_before + 1
        if isinstance(error, Exception) and (monitor.has_started or is_first):
            self._place_error(monitor)
        if not monitor.has_started and not (is_first and self._pid == self._block_pid):
            monitor.drop()
            return
        if monitor.has_started and error is None:
            self._close_last_step()
            monitor.loop_ended_some_time_ago()
        monitor.finish(error)

    def _place_error(self, monitor: Monitor) -> None:
        """One that came before a pass's first backward pass may still have come in training."""
        in_doubt = [one for one in self._open if one.stage == "valid"]
        with suppress(CPUFallbackError):  # the program is ending with an error of its own
            if not monitor.has_started and (in_doubt or sys.modules["torch"].cuda.is_initialized()):
                monitor.start(None)
        if in_doubt and in_doubt[-1].looks_like_training:
            monitor.pass_trains(self._epoch + 1, in_doubt[-1].loader, self._model())

    def _close_last_step(self) -> None:
        self.leave_steps_without_loader()
        if (monitor := self.monitor) and monitor.timer.in_step:
            timer = monitor.timer
            if timer.counts["train"] and timer.running_s > max(1.0, LONGEST_LAST_STEP * timer.step_s):
                monitor.step_put_off()
        self._close_all()

    # A framework's fits

    @contextmanager
    def framework_fit(self, package: str, owner: Any, arguments: list[Any]) -> Iterator[None]:
        if not self.hears():
            yield
            return
        detach, self._in_framework = None, True
        with contained(self.faults, f"joining {package}"):
            detach = attach(self.callback(), package, owner, arguments)
        try:
            yield
        finally:
            self._in_framework = False
            with contained(self.faults, f"leaving {package}"):
                if detach:
                    detach()


def _is_a_loader_worker() -> bool:
    return getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None) is not None

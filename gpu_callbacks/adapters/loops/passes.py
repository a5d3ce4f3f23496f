"""Turn the calls on a plain loop's loaders into passes and steps. Several loaders may be open at once."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter, thread_time
from types import FrameType
from typing import TYPE_CHECKING, Any

from gpu_callbacks.adapters.base import STEPS, Adapter, guarded
from gpu_callbacks.adapters.uncompiled import uncompiled
from gpu_callbacks.live.history import History
from gpu_callbacks.live.settings import Settings

if TYPE_CHECKING:
    from gpu_callbacks.live.monitor import Monitor

# No step is this short. A second loader that is asked so soon, as by `zip`, feeds the same step as the first.
SAME_STEP_S = 0.0001
_LOOP_HELPERS = (
    "gpu_callbacks.adapters",
    "torch.",
    "tqdm",
    "contextlib",
    "accelerate.",
    "lightning.fabric.",
    "lightning_fabric.",
)


@dataclass(eq=False)
class Iteration:
    """One pass over one loader."""

    loader: Any
    model: Any
    stage: str
    has_given: bool = False
    follows: bool = False  # its latest batch joined a step that another's batch began
    exhausted: bool = False
    # What tells the stage, where `track` has not.
    with_gradients: bool = True  # they were on when it was last asked
    looks_like_training: bool = True
    batches: int = 0
    backwards_when_given: int = -1  # how many backward passes had run when it gave its latest batch


def loaders_of(iterations: list[Iteration]) -> Any:
    """The one loader, or a list of several."""
    return [one.loader for one in iterations] if len(iterations) > 1 else iterations[0].loader


class PassAdapter(Adapter):
    source = "loop"

    def __init__(self, callback: Any, settings: Settings, history: History) -> None:
        super().__init__(callback, settings, history)
        self._pid = os.getpid()
        self._forget_fit()

    def _forget_fit(self) -> None:
        self._model: Callable[[], Any] = lambda: None  # a weak reference, for passes that name no model
        self._open: list[Iteration] = []
        self._in_step: list[Iteration] = []  # those that gave a batch to the latest step
        self._epoch = -1
        self._began_epoch: Iteration | None = None
        self._arrived_at = self._cpu_at_arrival = 0.0
        self.in_loader = False  # a loader may wrap another, and then only the outer one counts

    def hears(self) -> bool:
        """Whether a call on a loader counts now."""
        return not self.in_loader

    def opened(self, iteration: Iteration) -> Monitor | None:
        """None if this pass is not recorded."""
        raise NotImplementedError

    def _open_beside_partners(self, iteration: Iteration) -> list[Iteration]:
        """Gives all that feed the pass that begins."""
        partners = [other for other in self._open if self._goes_along_with(other, iteration)]
        self._open = [*(other for other in self._open if other.stage != iteration.stage), *partners, iteration]
        return [*partners, iteration]

    def _goes_along_with(self, other: Iteration, new: Iteration) -> bool:
        """As in `zip`, or where a second loader starts again in mid-epoch. A pass that was left half-way does not."""
        if other is new or other.stage != new.stage:
            return False
        return not other.has_given or (other in self._in_step and other.loader is not new.loader)

    @guarded(STEPS)
    def starting(self, iteration: Iteration) -> None:
        """`iter(loader)` starts the workers, which is part of the wait for the first batch."""
        if all(other.loader is not iteration.loader for other in self._in_step):
            self._put_off_step_for(iteration)
        if monitor := self.opened(iteration):
            monitor.fetch_began(iteration.stage)

    @guarded(STEPS)
    def asked(self, iteration: Iteration) -> None:
        self._put_off_step_for(iteration)
        if monitor := self.monitor if iteration in self._open else self.opened(iteration):
            monitor.fetch_began(iteration.stage)

    def _put_off_step_for(self, iteration: Iteration) -> None:
        iteration.follows = self._joins_step(iteration)
        if iteration.follows and (monitor := self.monitor):
            monitor.step_put_off()

    def _joins_step(self, iteration: Iteration) -> bool:
        if iteration in self._in_step or not self._in_step or self._in_step[0].stage != iteration.stage:
            return False
        if not self._arrived_at:  # the step is already waiting for this loader, which failed or started again
            return True
        if perf_counter() - self._arrived_at < SAME_STEP_S:
            return True
        return iteration.follows and thread_time() - self._cpu_at_arrival < SAME_STEP_S  # we only lost our core

    @guarded(STEPS)
    def arrived(self, iteration: Iteration, batch: Any) -> None:
        iteration.has_given, iteration.exhausted = True, False
        if (monitor := self.monitor) is None or iteration not in self._open:
            return
        if iteration.follows:
            self._in_step.append(iteration)
        else:
            self._in_step = [iteration]
        monitor.step_began(batch, iteration.stage)
        if len(self._open) > 1:
            self._cpu_at_arrival = thread_time()
        self._arrived_at = perf_counter()

    @guarded(STEPS)
    def gave_nothing(self, iteration: Iteration) -> None:
        if monitor := self.monitor:
            monitor.fetch_paused()
        if iteration.follows:
            self._arrived_at = 0.0

    @guarded(STEPS)
    def closed(self, iteration: Iteration) -> None:
        """It has run out, or the program has let go of it."""
        was_open, led_the_step = iteration in self._open, self._in_step[:1] == [iteration]
        self._open = [other for other in self._open if other is not iteration]
        self._in_step = [other for other in self._in_step if other is not iteration]
        if self._began_epoch is iteration:
            self._began_epoch = None
        if was_open and (led_the_step or all(other.stage != iteration.stage for other in self._open)):
            self._open = [other for other in self._open if other.stage != iteration.stage]
            self._in_step = [other for other in self._in_step if other.stage != iteration.stage]
            if (monitor := self.monitor) and os.getpid() == self._pid:  # a forked worker drops its copies too
                monitor.pass_ended(iteration.stage)


class Watcher:
    """Tells the adapter of one stand-in's calls. Whatever the loader gives or raises passes through as it is."""

    def __init__(self, adapter: PassAdapter, iteration: Iteration) -> None:
        self._adapter, self._iteration = adapter, iteration

    def iterate(self, original: Any) -> tuple[Any, Watcher]:
        adapter, own = self._adapter, self._iteration
        if hasattr(type(original), "__next__") and not own.exhausted:  # an iterator goes on where it was
            watcher = self
        else:
            watcher = Watcher(adapter, Iteration(own.loader, own.model, own.stage))
        if not adapter.hears() or (watcher is self and own.has_given):
            return iter(original), watcher
        return watcher.start(partial(iter, original)), watcher

    def start(self, make_iterator: Callable[[], Any]) -> Any:
        adapter = self._adapter
        adapter.starting(self._iteration)
        adapter.in_loader = True
        try:
            return make_iterator()
        finally:
            adapter.in_loader = False
            adapter.gave_nothing(self._iteration)

    def fetch(self, iterator: Any) -> Any:
        adapter, iteration = self._adapter, self._iteration
        if not adapter.hears():
            return next(iterator)
        if not iteration.exhausted:
            adapter.asked(iteration)
        adapter.in_loader = True
        try:
            batch = next(iterator)
        except BaseException as error:
            if not iteration.exhausted:
                adapter.gave_nothing(iteration)
            if isinstance(error, StopIteration):
                iteration.exhausted = True
                adapter.closed(iteration)
            raise
        finally:
            adapter.in_loader = False
        adapter.arrived(iteration, batch)
        return batch

    @uncompiled
    def __del__(self) -> None:
        """A `break` gives no other sign."""
        self._adapter.closed(self._iteration)


def user_frame(helpers: tuple[str, ...] = _LOOP_HELPERS) -> FrameType:
    """The innermost frame that is neither ours nor that of a helper for loops."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(helpers):
        frame = frame.f_back
    return frame

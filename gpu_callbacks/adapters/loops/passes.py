"""Turn the batches of a plain loop's loaders into steps. Several loaders may be open at once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter, thread_time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpu_callbacks.live.monitor import Monitor

# No step is this short. A second loader that is asked so soon, as by `zip`, feeds the same step as the first.
SAME_STEP_S = 0.0001


@dataclass(eq=False)
class LoaderPass:
    """One pass over one loader."""

    loader: Any
    is_tracked: bool  # given to `track`, and not found by a hook
    model: Any = None
    stage: str = "valid"
    batches_asked: int = 0
    has_given: bool = False
    joins_step: bool = False  # its latest batch went to a step that another loader's batch began
    exhausted: bool = False
    # Signs of its stage, for a loader that is not tracked.
    with_gradients: bool = True  # they were enabled when it was last asked
    looks_like_training: bool = True
    backwards_when_asked: int = -1  # how many backward passes had run by then


def loaders_of(passes: list[LoaderPass]) -> Any:
    """The one loader, or a list of several."""
    return [one.loader for one in passes] if len(passes) > 1 else passes[0].loader


class Passes:
    """The open passes of one fit."""

    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.model: Callable[[], Any] = lambda: None  # a weak reference, once the model is known
        self.epoch = -1
        self.open: list[LoaderPass] = []
        self.in_step: list[LoaderPass] = []  # those that gave a batch to the latest step
        self._arrived_at = self._cpu_at_arrival = 0.0

    def add(self, new: LoaderPass) -> list[LoaderPass]:
        """Open it in place of the earlier passes of its stage. Gives all that feed the steps from now on."""
        together = [*(other for other in self.open if self._goes_along_with(other, new)), new]
        self.open = [*(other for other in self.open if other.stage != new.stage), *together]
        return together

    def _goes_along_with(self, other: LoaderPass, new: LoaderPass) -> bool:
        """True in `zip`, or where a second loader starts again in mid-epoch. False of a pass that was left half-way."""
        if other is new or other.stage != new.stage:
            return False
        return not other.has_given or (other in self.in_step and other.loader is not new.loader)

    def put_off_step_for(self, asked: LoaderPass) -> None:
        """If its batch is for the step that has just begun, that step begins again when the batch has come."""
        asked.joins_step = self._joins_step(asked)
        if asked.joins_step:
            self.monitor.step_put_off()

    def _joins_step(self, asked: LoaderPass) -> bool:
        if asked in self.in_step or not self.in_step or self.in_step[0].stage != asked.stage:
            return False
        if not self._arrived_at:  # the step is already waiting for this loader, which failed or started again
            return True
        if perf_counter() - self._arrived_at < SAME_STEP_S:
            return True
        # If it joined the last step too, the time may only have gone in waiting for a core.
        return asked.joins_step and thread_time() - self._cpu_at_arrival < SAME_STEP_S

    def batch_arrived(self, giver: LoaderPass, batch: Any) -> None:
        if giver not in self.open:
            return
        if giver.joins_step:
            self.in_step.append(giver)
        else:
            self.in_step = [giver]
        self.monitor.step_began(batch, giver.stage)
        if len(self.open) > 1:
            self._cpu_at_arrival = thread_time()
        self._arrived_at = perf_counter()

    def no_batch_arrived(self, asked: LoaderPass) -> None:
        self.monitor.fetch_paused()
        if asked.joins_step:
            self._arrived_at = 0.0

    def close(self, ended: LoaderPass) -> None:
        """A stage's pass is over once its first loader, or its last open one, has ended."""
        was_open, was_first = ended in self.open, self.in_step[:1] == [ended]
        self.open = [other for other in self.open if other is not ended]
        self.in_step = [other for other in self.in_step if other is not ended]
        if was_open and (was_first or all(other.stage != ended.stage for other in self.open)):
            self.open = [other for other in self.open if other.stage != ended.stage]
            self.in_step = [other for other in self.in_step if other.stage != ended.stage]
            self.monitor.pass_ended(ended.stage)

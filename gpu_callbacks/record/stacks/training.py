"""Sample the stacks of the threads that work for the training step."""

from __future__ import annotations

import random
import sys
import threading
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

from gpu_callbacks.model.facts import Site
from gpu_callbacks.model.places import Place
from gpu_callbacks.record.recording import STEP_FIELDS, Recording
from gpu_callbacks.record.stacks.frames import Anchor, Frame, stack_of, thread_ids
from gpu_callbacks.record.stacks.gil import LATE_S, GilWait, interval_is_a_samplers
from gpu_callbacks.record.stacks.places import StackReader
from gpu_callbacks.record.stacks.probes import CallProbe, GpuQueue
from gpu_callbacks.record.stacks.tally import Sighting, Tally, Total, Totals, add_to, make_site

if TYPE_CHECKING:
    from gpu_callbacks.record.clock.steps import StepTimer

# Samples are frequent in the first seconds of training, so that a short fit is understood, and then grow rare.
SHORTEST_PERIOD_S, LONGEST_PERIOD_S = 0.008, 0.4
FREQUENT_FOR_S, PERIOD_PER_S = 3.0, 1 / 100
# Handing the GIL over costs a host-bound loop about half a millisecond, so a loop of tiny steps is sampled less.
TINY_STEP_S, TINY_PERIOD_S = 0.004, 0.04
_BACKWARD = ("_engine_run_backward", "backward", "grad")


class _Moment(NamedTuple):
    stage: str
    phase: str
    row: int
    stack: list[Frame]
    in_backward: bool
    gpu_busy: bool | None


class StackSampler:
    """Create it on the training thread. `tick` runs on another."""

    def __init__(
        self, timer: StepTimer, recording: Recording, tally: Tally, reader: StackReader, top: Anchor | None
    ) -> None:
        self._timer, self._recording, self._tally, self._reader, self._top = timer, recording, tally, reader, top
        self._thread = threading.get_ident()
        self._random = random.Random()  # never the global generator, which the user may have seeded
        self._training_since = self._counted_to = self._due = perf_counter()
        self._usual_interval: float | None = None
        self._gil, self._period_s, self._wake_at = GilWait(self._due), SHORTEST_PERIOD_S, self._due
        self._probe = CallProbe()
        self._queue: GpuQueue | None = None
        # Only a step's row shows its stage, and whether what came before it was the turn of an epoch.
        self._of_next_row: tuple[int, Totals] = (0, {})
        self._anomaly_enabled = sys.modules["torch"].is_anomaly_enabled
        self.saw_anomaly_mode = False

    def use_gpu(self, device: str) -> None:
        self._queue = GpuQueue(device)

    def note_training_loop(self) -> None:
        """Call it on the training thread, as a pass gives its first batch."""
        self._reader.note_training_loop(self._stack())

    def place(self) -> Place:
        return self._reader.read(self._stack())

    def fit_has_ended(self) -> bool:
        """Whether the framework's fit has left the training thread's stack."""
        stack = self._stack()
        return bool(self._top and stack and not self._top.is_in(stack))

    def _stack(self) -> list[Frame]:
        return [] if self._recording.fit.light else stack_of(self._thread)

    def sites(self) -> list[Site]:
        return self._tally.sites(self._placed(*self._of_next_row))

    def copies(self) -> list[Site]:
        return [make_site("train", "step", place) for place in self._reader.copies()]

    def tick(self) -> float:
        now = perf_counter()
        # This comes first: after one switch interval, the program takes the GIL back and moves on.
        moment = self._capture() if now >= self._due else None
        self._gil.note(now, now - self._wake_at if moment else 0.0, self._period_s)
        if moment:
            self._lower_interval()  # reading a new stack gives up the GIL, and has to get it back
            self._sample(now, moment)
            self._take_due_time(perf_counter())  # what fell due meanwhile was not seen, and is not the next stack's
        if self._gil.can_rest(self._due - perf_counter()):
            self.restore()
            self._wake_at = self._due - self._gil.lead_s
        else:
            self._lower_interval()
            self._wake_at = self._due
        return max(0.0, self._wake_at - perf_counter())

    def restore(self) -> None:
        usual, self._usual_interval = self._usual_interval, None
        if usual is not None and interval_is_a_samplers():  # else the user has set it
            sys.setswitchinterval(usual + 1e-9)  # it is truncated to microseconds

    def _lower_interval(self) -> None:
        if self._usual_interval is None or not interval_is_a_samplers():
            self._usual_interval = sys.getswitchinterval()
        sys.setswitchinterval(self._gil.interval_s)

    def _capture(self) -> _Moment:
        stage, phase, row = self._timer.stage, self._timer.phase, self._recording.step_count
        if not self._timer.counts["train"]:  # the first training step, and all before it, is start-up
            return _Moment(stage, phase, row, [], in_backward=False, gpu_busy=None)
        stack = stack_of(self._thread)
        if in_backward := bool(stack) and _is_backward(stack[0]):
            stack = _on_autograds_thread() + stack
        return _Moment(stage, phase, row, stack, in_backward, self._queue.is_busy() if self._queue else None)

    def _sample(self, now: float, moment: _Moment) -> None:
        held = now - self._due > LATE_S  # it was kept waiting by one long call
        seconds, row = self._take_due_time(now), moment.row
        if not self._timer.counts["train"]:
            self._training_since = now
        if not moment.stack:
            return
        sighting = Sighting(moment.stage, moment.phase, self._reader.read(moment.stack), moment.gpu_busy)
        if not (moment.in_backward or held) and self._worth_a_look(sighting):
            self._look_again(sighting, moment.stack[0])
        self._add(sighting, Total(seconds, seconds if held else 0.0, row, row, steps=1), row)
        self.saw_anomaly_mode |= self._anomaly_enabled()

    def _take_due_time(self, now: float) -> float:
        """A call that holds the GIL makes us late, and every sample that fell due meanwhile belongs to it."""
        period = (now - self._training_since - FREQUENT_FOR_S) * PERIOD_PER_S
        period = min(LONGEST_PERIOD_S, max(SHORTEST_PERIOD_S, period))
        if self._timer.step_s < TINY_STEP_S:
            period = max(period, TINY_PERIOD_S)
        self._period_s, counted_from = period, self._counted_to
        while self._due <= now:
            self._counted_to = self._due
            self._due += period * self._random.uniform(0.5, 1.5)
        return self._counted_to - counted_from

    def _worth_a_look(self, sighting: Sighting) -> bool:
        """Library code is known by its name, unless it may be waiting for the GPU."""
        place = sighting.place
        may_block = place.call != "python" and (sighting.gpu_busy or not place.below)
        return bool(self._queue and may_block) and self._tally.wants_a_look(sighting)

    def _look_again(self, sighting: Sighting, innermost: Frame) -> None:
        if not self._still_at(innermost):  # reading a new stack takes long enough to lose the GIL
            return
        if (blocks := self._probe.blocks()) is not None:
            self._tally.add_look(sighting, blocks)

    def _still_at(self, frame: Frame) -> bool:
        return [now[:2] for now in stack_of(self._thread)[:1]] == [frame[:2]]

    def _add(self, sighting: Sighting, total: Total, row: int) -> None:
        earlier_row, earlier = self._of_next_row
        if row > earlier_row:
            self._of_next_row = row, {}
            for placed in self._placed(earlier_row, earlier).items():
                self._tally.add(*placed)
        add_to(self._of_next_row[1], sighting, total)

    def _placed(self, row: int, seen: Totals) -> Totals:
        """What was seen before and in this row's step, with the stage of that step, or as the end if none came."""
        placed: Totals = {}
        if row >= self._recording.step_count:
            for sighting, total in seen.copy().items():
                add_to(placed, sighting._replace(phase="end"), total)
            return placed
        valid = self._cell(row, "valid")
        turn = self._cell(row, "batch") == 0 or valid != self._cell(row - 1, "valid")
        for (_, phase, place, gpu_busy, _), total in seen.copy().items():
            sighting = Sighting("valid" if valid else "train", phase, place, gpu_busy, turn and phase != "step")
            add_to(placed, sighting, total)
        return placed

    def _cell(self, row: int, field: str) -> float:
        return self._recording.step_rows[row * len(STEP_FIELDS) + STEP_FIELDS.index(field)]


def _is_backward(frame: Frame) -> bool:
    code, _, scope = frame
    return code.co_name in _BACKWARD and str(scope.get("__name__")).startswith("torch.autograd")


def _on_autograds_thread() -> list[Frame]:
    """Hooks and custom backward functions run on a thread that Python did not start."""
    pythons = {thread.ident for thread in threading.enumerate() if type(thread).__name__ != "_DummyThread"}
    return next((stack_of(thread) for thread in thread_ids() if thread not in pythons), [])

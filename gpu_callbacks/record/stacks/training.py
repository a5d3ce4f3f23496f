"""Sample the training thread's stack, and during the backward pass that of autograd's thread too."""

from __future__ import annotations

import sys
import threading
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

from gpu_callbacks.model.facts import Site
from gpu_callbacks.model.places import Place
from gpu_callbacks.record.background import timer_tick_s
from gpu_callbacks.record.recording import Recording
from gpu_callbacks.record.stacks.frames import Anchor, Frame, stack_of, thread_ids
from gpu_callbacks.record.stacks.places import StackReader
from gpu_callbacks.record.stacks.probes import CallProbe, GpuQueue
from gpu_callbacks.record.stacks.sampler import Sampler, Schedule
from gpu_callbacks.record.stacks.tally import Sighting, Tally, Total, Totals, add_to, make_site

if TYPE_CHECKING:
    from gpu_callbacks.record.clock.steps import StepTimer

# About 400 samples in the first 4 s of training, and the longest period from 43 s on.
SCHEDULE = Schedule(shortest_s=0.008, longest_s=0.4, grows_after_s=3.0, growth=1 / 100)
# A sample pauses Python for about 0.5 ms. Steps this short are limited by Python and lose all of that, so they are
# sampled no more often than costs about 1%.
TINY_STEP_S, TINY_STEPS_PERIOD_S = 0.004, 0.04
_BACKWARD = ("_engine_run_backward", "backward", "grad")


class _Moment(NamedTuple):
    stage: str
    phase: str
    row: int  # of the steps table: the running step's, or between steps the next one's
    stack: list[Frame]
    in_backward: bool
    gpu_busy: bool | None


class StackSampler(Sampler[_Moment]):
    def __init__(
        self, timer: StepTimer, recording: Recording, tally: Tally, reader: StackReader, top: Anchor | None
    ) -> None:
        """`top` is the frame of the framework's fit."""
        super().__init__(timer_tick_s())
        self._timer, self._recording, self._tally, self._reader, self._top = timer, recording, tally, reader, top
        self._training_since = perf_counter()
        self._probe = CallProbe()
        self._queue: GpuQueue | None = None
        # Samples wait here until their step has ended. Only its row tells its stage, and whether it begins an epoch.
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
        """Whether the framework's fit function is no longer on the training thread's stack."""
        stack = self._stack()
        return bool(self._top and stack and not self._top.is_in(stack))

    def _stack(self) -> list[Frame]:
        return [] if self._recording.fit.light else stack_of(self._thread)

    def sites(self) -> list[Site]:
        return self._tally.sites(self._with_stage(*self._of_next_row))

    def copies(self) -> list[Site]:
        return [make_site("train", "step", place) for place in self._reader.copies()]

    def _period_s(self, now: float) -> float:
        period_s = SCHEDULE.period_s(now - self._training_since)
        return max(period_s, TINY_STEPS_PERIOD_S) if self._timer.step_s < TINY_STEP_S else period_s

    def _capture(self) -> _Moment:
        stage, phase, row = self._timer.stage, self._timer.phase, self._recording.step_count
        if not self._timer.counts["train"]:  # the first training step, and all before it, is start-up
            self._training_since = perf_counter()
            return _Moment(stage, phase, row, [], in_backward=False, gpu_busy=None)
        stack = stack_of(self._thread)
        if in_backward := bool(stack) and _is_backward(stack[0]):
            stack = _on_autograds_thread() + stack
        return _Moment(stage, phase, row, stack, in_backward, self._queue.is_busy() if self._queue else None)

    def _record(self, captured: _Moment, seconds: float, in_a_long_call: bool) -> None:
        if not captured.stack:
            return
        sighting = Sighting(captured.stage, captured.phase, self._reader.read(captured.stack), captured.gpu_busy)
        if not (captured.in_backward or in_a_long_call) and self._is_worth_probing(sighting):
            self._probe_the_call(sighting, captured.stack[0])
        held_s, row = seconds if in_a_long_call else 0.0, captured.row
        self._add(sighting, Total(seconds, held_s, row, row, steps=1), row)
        self.saw_anomaly_mode |= self._anomaly_enabled()

    def _is_worth_probing(self, sighting: Sighting) -> bool:
        """A library function's name tells what it does, so it is probed only when it may be waiting for the GPU."""
        place = sighting.place
        may_block = place.call != "python" and (sighting.gpu_busy or not place.below)
        return bool(self._queue and may_block) and self._tally.wants_a_probe(sighting)

    def _probe_the_call(self, sighting: Sighting, innermost: Frame) -> None:
        if not self._is_still_at(innermost):  # reading a new stack takes long enough to lose the GIL
            return
        if (blocks := self._probe.blocks()) is not None:
            self._tally.add_probe(sighting, blocks)

    def _is_still_at(self, frame: Frame) -> bool:
        return [now[:2] for now in stack_of(self._thread)[:1]] == [frame[:2]]

    def _add(self, sighting: Sighting, total: Total, row: int) -> None:
        earlier_row, earlier = self._of_next_row
        if row > earlier_row:
            self._of_next_row = row, {}
            for staged in self._with_stage(earlier_row, earlier).items():
                self._tally.add(*staged)
        add_to(self._of_next_row[1], sighting, total)

    def _with_stage(self, row: int, seen: Totals) -> Totals:
        """Label the samples from before and in a step with its stage. If no step came, they belong to the fit's end."""
        staged: Totals = {}
        if row >= self._recording.step_count:
            for sighting, total in seen.copy().items():
                add_to(staged, sighting._replace(phase="end"), total)
            return staged
        cell = self._recording.cell
        valid = cell(row, "valid")
        begins_a_pass = cell(row, "batch") == 0 or valid != cell(row - 1, "valid")
        for (_, phase, place, gpu_busy, _), total in seen.copy().items():
            sighting = Sighting(
                "valid" if valid else "train", phase, place, gpu_busy, begins_a_pass and phase != "step"
            )
            add_to(staged, sighting, total)
        return staged


def _is_backward(frame: Frame) -> bool:
    code, _, _ = frame
    return code.co_name in _BACKWARD and _module_of(frame).startswith("torch.autograd")


def _on_autograds_thread() -> list[Frame]:
    """Hooks and custom backward functions run on a thread that Python did not start."""
    pythons = {thread.ident for thread in threading.enumerate() if type(thread).__name__ != "_DummyThread"}
    stacks = (stack_of(thread) for thread in thread_ids() if thread not in pythons)
    # One of Python's threads is missing from that list as it starts and ends, but its outermost frame shows it.
    return next((stack for stack in stacks if stack and _module_of(stack[-1]) != "threading"), [])


def _module_of(frame: Frame) -> str:
    _, _, scope = frame
    return str(scope.get("__name__"))

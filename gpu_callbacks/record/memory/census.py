"""Count the allocations of a few steady training steps: when to do so, and what is kept of them."""

from __future__ import annotations

import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import groupby, pairwise
from math import inf
from typing import Any

import torch

from gpu_callbacks.model.containment import contained
from gpu_callbacks.model.facts import Census, Fit
from gpu_callbacks.model.units import MIB
from gpu_callbacks.record.clock.events import Memory, allocator_mib
from gpu_callbacks.record.memory import history
from gpu_callbacks.record.memory.blocks import Block, Weight, fullest_moments, inputs_vary, largest_mib, mark_the_fixed
from gpu_callbacks.record.memory.holders import Trainee, optimizers_of
from gpu_callbacks.record.memory.lines import line_with_most_blocks, line_without_gradients

PART = "the census of memory"
STEPS = 3  # the first shows what a step leaves to the next, and of two more, one may begin with gradients and one not
MOST_BLOCKS_A_STEP = 12_000  # reading the history of more would take over 0.3 s
MOST_STEPS_TO_AN_UPDATE = 512  # an optimiser that has no state by then keeps none
MOST_TRIES = 3  # each validation that interrupts the steps ends one


class CensusTaker:
    """Its `step_ended` runs after each step for as long as `is_active`."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self.optimizers: Callable[[], Iterable[Any]] | None = None  # an adapter sets it, where its framework has them
        self.is_active = False
        self._model: Callable[[], Any] = lambda: None
        self._found: list[weakref.ref[Any]] | None = None  # the optimisers, where we had to look for them
        self._most_trainable_pct = -inf
        self._history: history.History | None = None
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._steps = self._tries = 0
        self._begins_after: float = 1  # the first step allocates the optimiser's state, and cuDNN's trials
        self._awaits_state = True
        self._readings: list[Memory] = []  # before the counted steps, and after each
        self._latest: Memory | None = None
        self._first_freed_mib = self._most_freed_mib = 0.0  # in the first step, and in any later one
        self._counted = (0.0, 0.0)  # in the heaviest counted step: all that it freed, and the growing part of that

    def leave_out(self) -> None:
        self._most_trainable_pct = inf

    def pass_began(self, stage: str, model: Any, trainable_pct: float) -> None:
        """It starts again when more layers train. With fewer, the fit's heaviest steps have been counted already."""
        self._latest = None
        if stage != "train" or PART in self._fit.faults:
            return
        if isinstance(model, torch.nn.Module):
            self._model = weakref.ref(model)
        if self._model() is None:
            self._fit.why_no_census = "the model is unknown: pass model= to track()"
        elif trainable_pct > self._most_trainable_pct:
            self.stop()
            self._start_afresh()
            self._most_trainable_pct = trainable_pct
            self._fit.census, self._fit.why_no_census = None, "too few training steps have run"
            self.is_active, self._latest = True, allocator_mib(self._fit.device or "")

    def trainee(self, or_model: torch.nn.Module | None = None) -> Trainee | None:
        model, device = or_model if self._model() is None else self._model(), self._fit.device
        if model is None or not (device and self._fit.on_cuda):
            return None
        if self.optimizers is None and self._found is None and not self._fit.light:
            self._found = [weakref.ref(one) for one in optimizers_of(model)]
        return Trainee(model, self._optimizers_now(), device)

    def step_ended(self, stage: str) -> None:
        with contained(self._fit.faults, PART):
            if not self._fit.on_cuda:
                self.stop()
            elif stage == "train":
                self._follow_training()
            else:
                self._interrupt()
        if PART in self._fit.faults:
            self.stop()

    def _follow_training(self) -> None:
        now, before = allocator_mib(self._fit.device or ""), self._latest
        self._steps, self._latest = self._steps + 1, now
        if before and not now.tried_algorithms_since(before):
            if self._steps == 1:
                self._first_freed_mib = now.ever_freed - before.ever_freed
            else:
                self._note_inputs(now.ever_freed - before.ever_freed)
        if self._awaits_state:
            self._look_for_state()
        if self._history:
            self._readings.append(now)
            if len(self._readings) > STEPS:
                self._count()
        elif self._steps >= self._begins_after and self.is_active:
            self._begin(now)
        is_done = self._begins_after == inf and not (self._history or self._awaits_state)
        if is_done and not (self._fit.census and self._fit.census.inputs_vary):
            self.is_active = False

    def _look_for_state(self) -> None:
        """With accumulation, the optimiser's state comes late. Then the steps up to the next update are counted."""
        if self._steps > 1 and not any(one.state for one in self._optimizers_now()):
            self._awaits_state = self._steps < MOST_STEPS_TO_AN_UPDATE
            return
        trainee = self.trainee()
        if not (trainee and trainee.is_readable):
            self._give_up("the weights are sharded or packed")
            return
        self._fit.holders = trainee.holders()
        self._awaits_state = trainee.lacks_its_state
        if self._fit.light:
            self._give_up("a light fit counts no allocations")
        elif self._steps > 1:
            self._end_history()
            self._begins_after = max(self._steps, 2 * self._steps - STEPS)

    def _optimizers_now(self) -> Iterable[Any]:
        found = self.optimizers() if self.optimizers else [one() for one in self._found or ()]
        return [one for one in found if one is not None]

    def _begin(self, now: Memory) -> None:
        self._begins_after, self._tries = inf, self._tries + 1
        if reason := history.why_unavailable():
            self._give_up(reason)
        else:
            self._history, self._readings = history.History(self._fit.device or "", STEPS * MOST_BLOCKS_A_STEP), [now]

    def _interrupt(self) -> None:
        """A validation step has run."""
        self._latest = None
        if not self._history:
            return
        self._end_history()
        if self._tries < MOST_TRIES:
            self._begins_after = self._steps + 1
        else:
            self._give_up(f"validation comes before {STEPS + 1} training steps have run")

    def _count(self) -> None:
        taken, readings, trainee = self._history, self._readings, self.trainee()
        assert taken and trainee
        ends = [reading.blocks - readings[0].blocks for reading in readings[1:]]
        if not taken.is_ours:
            return self._give_up("the program records PyTorch's memory history itself")
        if ends[-1] > STEPS * MOST_BLOCKS_A_STEP:
            return self._give_up(f"a step makes over {MOST_BLOCKS_A_STEP:,} allocations")
        blocks, older_frees = taken.read(lambda number: min(bisect_right(ends, number), STEPS - 1))
        self._end_history()
        steps = [list(step) for _, step in groupby(blocks, lambda block: block.step)]
        if len(steps) < STEPS or not all(any(block.in_backward for block in step) for step in steps):
            return self._give_up("a step allocated nothing in a backward pass, as under CUDA graphs")
        weights = [_sizes_of(weight) for weight in trainee.weights]
        for step in steps:
            mark_the_fixed(step, weights)
        return self._keep(trainee, steps, fullest_moments(blocks, older_frees, since=steps[1][0].born))

    def _keep(self, trainee: Trainee, steps: list[list[Block]], moments: list[tuple[int, int]]) -> None:
        readings, holders = self._readings, trainee.holders()
        growing_mib = [sum(block.bytes for block in step if block.grows) / MIB for step in steps]
        still_held = sum(block.bytes for step in steps for block in step if block.grows and block.died == inf) / MIB
        known_mib = holders.weights_mib + holders.gradients_now_mib + (holders.optimizer_mib or 0) + still_held
        freed_mib = max(after.ever_freed - before.ever_freed for before, after in pairwise(readings[1:]))
        self._fit.census = census = Census(
            moments=[
                (round(readings[0].allocated + fixed / MIB, 2), round(grows / MIB, 3)) for fixed, grows in moments
            ],
            allocations=min(map(len, steps)),
            largest_block_mib=largest_mib(one for step in steps for one in step if one.grows),
            largest_fixed_block_mib=largest_mib(one for step in steps for one in step if not one.grows),
            leftovers_mib=round(max(0.0, readings[-1].allocated - known_mib), 1),
            resting_mib=round(max(reading.allocated for reading in readings), 1),
            inputs_vary=inputs_vary(steps),
            allocated_in_a_step_mib=(round(freed_mib - max(growing_mib[1:]), 1), round(max(growing_mib[1:]), 1)),
            line_without_gradients=line_without_gradients(steps[-1]),
            line_with_most_blocks=line_with_most_blocks(steps[-1]),
        )
        self._counted = freed_mib, max(growing_mib[1:])
        self._fit.holders, self._fit.why_no_census = holders, None
        # The first step may have compiled the model. But a sampler that groups by length begins with the longest.
        self._note_inputs(self._first_freed_mib if census.inputs_vary else 0.0)

    def _note_inputs(self, freed_mib: float) -> None:
        """A step with longer inputs allocates and frees more, and all of the excess is of the growing kind."""
        self._most_freed_mib = max(self._most_freed_mib, freed_mib)
        counted_mib, growing_mib = self._counted
        if self._fit.census and growing_mib:
            longest = 1 + max(0.0, self._most_freed_mib - counted_mib) / growing_mib
            self._fit.census = replace(self._fit.census, longest_inputs=round(longest, 3))

    def _give_up(self, reason: str) -> None:
        self._fit.census, self._fit.why_no_census = None, reason
        self._begins_after, self._awaits_state = inf, False
        self.stop()

    def _end_history(self) -> None:
        if self._history:
            self._history.stop()
        self._history = None

    def stop(self) -> None:
        self._end_history()
        self.is_active = False

    def close(self) -> None:
        self.stop()
        self.optimizers = None


def _sizes_of(weight: torch.Tensor) -> Weight:
    size = weight.numel() * weight.element_size()
    return Weight(size, size // 2 if weight.dtype == torch.float32 else None, weight.requires_grad)

"""With several ranks: how long this rank's GPU takes to compute a step's gradients, before it waits for the others."""

from __future__ import annotations

from collections import deque
from statistics import median
from typing import Any

import torch

from gpu_callbacks.model.containment import contained
from gpu_callbacks.model.facts import Fit

PART = "timing the gradients"
FEWEST_STEPS = 3  # so that the slow first step cannot be the median
MOST_STEPS = 1000  # only the latest are kept, so that our memory does not grow with the fit


class GradientClock:
    """A CUDA event at a step's start, and one at the first parameter's gradient, which is computed last.

    One step is timed at a time, and the next only once the GPU has passed it. Nothing synchronises.
    """

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._times_ms: deque[float] = deque(maxlen=MOST_STEPS)
        self._hook: Any = None
        self._device: torch.device | None = None
        self._start: Any = None
        self._end: Any = None
        self._is_timing = False

    def follow(self, model: Any) -> None:
        """Called before each pass of training, since other layers may train in it."""
        self._unhook()
        if self._fit.world_size == 1 or not isinstance(model, torch.nn.Module):
            return
        with contained(self._fit.faults, PART):
            first = next((one for one in model.parameters() if one.requires_grad), None)
            # A sharded or lazy parameter is of another class, and may never get a gradient of its own.
            if type(first) is torch.nn.Parameter and first.is_cuda:
                self._device, self._hook = first.device, first.register_hook(self._gradient_came)

    def step_began(self) -> None:
        self._is_timing = False
        if self._hook is None or PART in self._fit.faults:
            return
        with contained(self._fit.faults, PART):
            if torch.cuda.is_current_stream_capturing() or (self._end and not self._end.query()):
                return
            if self._start and self._end:
                self._times_ms.append(self._start.elapsed_time(self._end))
            self._start, self._end = self._mark(), None
            self._is_timing = True

    def _gradient_came(self, gradient: torch.Tensor) -> None:
        """This runs on autograd's thread, while the training thread waits in the backward pass."""
        if self._is_timing:
            self._is_timing = False
            with contained(self._fit.faults, PART):
                self._end = None if torch.cuda.is_current_stream_capturing() else self._mark()

    def _mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def usual_ms(self) -> float | None:
        times_ms = self._times_ms.copy()
        return round(median(times_ms), 3) if len(times_ms) >= FEWEST_STEPS else None

    def _unhook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook = None

    def close(self) -> None:
        self._unhook()
        self._start = self._end = None

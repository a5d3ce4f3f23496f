"""Finds the steps in a trace, and those of them that are start-up."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpu_callbacks.model.tables import Floats
from gpu_callbacks.readers.traces.events import Events
from gpu_callbacks.readers.traces.host import Host
from gpu_callbacks.readers.traces.spans import Mask, Spans

WARMING_UP = 3  # a leading step that takes this many times as long as the later ones is still starting up
SMALLEST_STEP = 0.05  # of a step's usual number of operators: making a loader's iterator takes fewer


@dataclass(frozen=True, eq=False)
class Steps:
    begin_s: float  # of what is judged: the profiler's steps, or else the whole trace
    end_s: float
    ends: Floats  # each step begins where the one before it ends
    trains: Mask  # False for validation
    startup: int

    @property
    def edges(self) -> Floats:
        return np.append(self.begin_s, self.ends)

    @property
    def steady(self) -> Spans:
        """The steps after start-up, or everything if there are none."""
        if not len(self.ends):
            return Spans.between(self.begin_s, self.end_s)
        return Spans.between(self.edges[self.startup], self.ends[-1])


def find_steps(events: Events, host: Host) -> Steps:
    bounds = host.markers if len(host.markers) else events
    begin_s, end_s = float(bounds.begins.min()), float(bounds.ends.max())
    ends = _step_ends(host, begin_s, end_s)
    is_under_way = len(host.markers) > 0 and not len(host.markers.named(r"ProfilerStep#0\b"))
    if len(ends) == 1 and not is_under_way:  # Nothing tells a lone first step from start-up.
        ends = ends[:0]
    edges = np.append(begin_s, ends)
    goes_backward = host.backward.seconds_within(edges) > 0
    trains = goes_backward if goes_backward.any() else np.ones(len(ends), bool)
    seconds = np.diff(edges)
    if is_under_way:  # A long wait for a batch is then the loader's rhythm, and no sign of start-up.
        seconds = seconds - host.fetches.seconds_within(edges)
    return Steps(begin_s, end_s, ends, trains, _startup_steps(seconds))


def _step_ends(host: Host, begin_s: float, end_s: float) -> Floats:
    """By the profiler's markers, unless there are none or each holds several batches or updates."""
    window = Spans.between(begin_s, end_s)
    marked = _marker_ends(host, end_s)
    for ends in (_batch_ends(host, window), (host.updates.spans() & window).ends):
        if len(ends) >= 2 * max(1, len(marked)):
            return ends
    return marked


def _marker_ends(host: Host, end_s: float) -> Floats:
    """A loop's last call of prof.step() may open a marker that no step follows."""
    begins = np.unique(host.markers.begins)
    edges = np.append(begins[begins < end_s], end_s)
    is_a_step = _holds_a_step(host, edges)
    return edges[1:-1] if is_a_step.any() and not is_a_step[-1] else edges[1:]


def _batch_ends(host: Host, window: Spans) -> Floats:
    """A batch's step ends where the next fetch begins. Fetches with no work between them give one batch."""
    fetched = (host.fetches & window).begins
    if not len(fetched):
        return fetched
    # What follows the last update may be anything, such as saving the model.
    updated = (host.updates.spans() & window).ends
    last_is_an_update = len(updated) > 0 and updated[-1] > fetched[-1]
    edges = np.append(fetched, updated[-1] if last_is_an_update else (host.in_pytorch & window).ends[-1])
    return edges[1:][_holds_a_step(host, edges)]


def _holds_a_step(host: Host, edges: Floats) -> Mask:
    operators = np.diff(np.searchsorted(host.work_begins, edges))
    return np.asarray(operators > SMALLEST_STEP * (np.median(operators) if len(operators) else 0))


def _startup_steps(seconds: Floats) -> int:
    count = 0
    while count < len(seconds) // 2 and seconds[count] > WARMING_UP * np.median(seconds[count + 1 :]):
        count += 1
    return count

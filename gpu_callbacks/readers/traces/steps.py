"""Finds the steps in a trace, and those of them that are start-up."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from gpu_callbacks.model.tables import Floats
from gpu_callbacks.readers.traces.events import Events
from gpu_callbacks.readers.traces.host import Host
from gpu_callbacks.readers.traces.spans import Mask, Spans

WARMING_UP = 3  # a leading step that takes this many times as long as the later ones is still starting up
SMALLEST_STEP = 0.05  # of the usual number of operators between two fetches: fewer only make a loader's iterator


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
    """A step is a batch, or else what the profiler was told is one, or else an update of the weights."""
    markers = host.markers
    bounds = markers if len(markers) else events
    begin_s, end_s = float(bounds.begins.min()), float(bounds.ends.max())
    marked = np.append(np.unique(markers.begins)[1:], end_s) if len(markers) else np.empty(0)
    window = Spans.between(begin_s, end_s)
    found = (_batch_ends(host, window), (host.updates.spans() & window).ends)
    # A marker may hold several batches, as when prof.step() is called once an epoch.
    ends = next((ends for ends in found if len(ends) >= max(2, 2 * len(marked))), marked)
    warm = len(markers) > 0 and not re.match(r"ProfilerStep#0\b", markers.names[markers.name_codes[0]])
    if len(ends) == 1 and not warm:  # Nothing tells a lone first step from start-up.
        ends = ends[:0]
    edges = np.append(begin_s, ends)
    goes_backward = host.backward.seconds_within(edges) > 0
    trains = goes_backward if goes_backward.any() else np.ones(len(ends), bool)
    # Once training is under way, a long wait for a batch is the loader's rhythm.
    seconds = np.diff(edges) - host.fetches.seconds_within(edges) if warm else np.diff(edges)
    return Steps(begin_s, end_s, ends, trains, _startup_steps(seconds))


def _batch_ends(host: Host, window: Spans) -> Floats:
    """A batch's step ends where the next fetch begins. Fetches with no work between them give one batch."""
    fetched, work = (host.fetches & window).begins, host.in_pytorch & window
    if not len(fetched):
        return np.empty(0)
    # What follows the last update may be anything, such as saving the model.
    updated = (host.updates.spans() & window).ends
    last_end_s = updated[-1] if len(updated) and updated[-1] > fetched[-1] else work.ends[-1]
    edges = np.append(fetched, last_end_s)
    operators = np.diff(np.searchsorted(host.work_begins(), edges))
    return edges[1:][operators > SMALLEST_STEP * np.median(operators)]


def _startup_steps(seconds: Floats) -> int:
    count = 0
    while count < len(seconds) // 2 and seconds[count] > WARMING_UP * np.median(seconds[count + 1 :]):
        count += 1
    return count

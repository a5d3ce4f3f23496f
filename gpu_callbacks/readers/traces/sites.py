"""Adds up the host's time by what it did and where, with the part in which the GPU waited for it."""

from __future__ import annotations

import numpy as np
import pandas as pd

from gpu_callbacks.model.facts import Operation, Site
from gpu_callbacks.readers.traces.host import Host
from gpu_callbacks.readers.traces.spans import Spans
from gpu_callbacks.readers.traces.stacks import Stacks
from gpu_callbacks.readers.traces.steps import Steps

MOST_PLACES = 400  # the time at all others is kept without its stack
# The call that a live fit would have seen, for a trace whose stacks do not show it.
_CALLS: dict[Operation, str] = {
    "blocking copy": ".to",
    "copy": ".to(non_blocking)",
    "synchronize": "torch._C._cuda_synchronize",
}


def sites_of(host: Host, stacks: Stacks, steps: Steps, idle: Spans) -> list[Site]:
    """Of the steps after start-up."""
    operations = host.operations(steps.steady)
    names: list[Operation] = [*operations, "launch"]
    changes = [times for spans in (*operations.values(), host.fetches) for times in (spans.begins, spans.ends)]
    edges = np.unique(np.concatenate([steps.edges, stacks.times, *changes]))
    edges = edges[(edges >= steps.edges[steps.startup]) & (edges <= steps.ends[-1])]
    # Nothing changes on the host between two of these edges.
    begins = edges[:-1]
    step = np.searchsorted(steps.ends, begins, "right")
    pieces = pd.DataFrame(
        {
            "trains": steps.trains[step],
            "fetches": host.fetches.covers(begins),
            "operation": np.select([one.covers(begins) for one in operations.values()], range(len(operations)), -1),
            "place": stacks.at(begins),
            "step": step,
            "seconds": np.diff(edges),
            "idle_s": idle.seconds_within(edges),
        }
    )
    longest_first = np.argsort(-np.bincount(pieces.place, pieces.seconds + pieces.idle_s))
    pieces.loc[pieces.place.isin(longest_first[MOST_PLACES:]), "place"] = 0
    totals = pieces.groupby(["trains", "fetches", "operation", "place"]).agg(
        seconds=("seconds", "sum"),
        idle_s=("idle_s", "sum"),
        steps=("step", "nunique"),
        first_step=("step", "min"),
        last_step=("step", "max"),
    )
    sites = []
    for (trains, fetches, operation, place), figures in zip(totals.index, totals.to_dict("records"), strict=True):
        site = stacks.places[place].as_site(operation=names[operation])
        site.call = _CALLS.get(names[operation], site.call)
        site.stage, site.phase = "train" if trains else "valid", "fetch" if fetches else "step"
        site.seconds, site.idle_s = round(figures["seconds"], 9), round(figures["idle_s"], 9)
        site.steps, site.first_step, site.last_step = figures["steps"], figures["first_step"], figures["last_step"]
        sites.append(site)
    return sites

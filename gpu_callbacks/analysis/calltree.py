"""Follow sampled time down the user's calls, to the function and the line that hold most of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from gpu_callbacks.analysis.frames import library_of, lines_of
from gpu_callbacks.analysis.ledger import Entry, idle_s
from gpu_callbacks.model.facts import Line, Site
from gpu_callbacks.model.report import Location

Weighted = list[tuple[Site, float]]
Function = tuple[str, str]  # the file and the name
K = TypeVar("K", bound=Hashable)
LOCATED_SHARE = 0.25  # of a cause's time: a function with less is not where the cause is
# What the user's own code does under these is saving or compiling, so the line to change is the one above.
_CALLS_BACK = ("torch.serialization.", "torch._dynamo.convert_frame.", "torch._dynamo.output_graph.")


def total(weighted: Iterable[tuple[Site, float]]) -> float:
    return sum(seconds for _, seconds in weighted)


def grouped(weighted: Weighted, key: Callable[[Site], K]) -> dict[K, Weighted]:
    """The largest group first."""
    groups: defaultdict[K, Weighted] = defaultdict(list)
    for site, seconds in weighted:
        groups[key(site)].append((site, seconds))
    return dict(sorted(groups.items(), key=lambda item: -total(item[1])))


def function_of(line: Line) -> Function:
    return line.file, line.function


def own_line(site: Site) -> Line | None:
    """The line that this time is attributed to."""
    lines = lines_of(site)
    if len(lines) > 1 and any(name.startswith(_CALLS_BACK) for name in site.above):
        return lines[1]
    return lines[0] if lines else None


def locate(weighted: Weighted) -> Location | None:
    """The hottest line of the innermost function that holds most of the time, with all that it calls."""
    if not (function := _hottest_function(weighted)):
        return None
    inside = [(site, seconds) for site, seconds in weighted if _line_in(site, function)]
    on_line = next(iter(grouped(inside, lambda site: getattr(_line_in(site, function), "line", None)).values()))
    line = _line_in(on_line[0][0], function)
    assert line is not None
    directly = [(site, seconds) for site, seconds in on_line if (site.file, site.line) == (line.file, line.line)]
    return Location(line.file, line.line, line.function, line.source, hottest_library(directly))


def hottest_library(weighted: Weighted) -> str | None:
    return next(iter(grouped(weighted, library_of)), None)


def _chain(site: Site) -> list[Line]:
    lines, own = lines_of(site), own_line(site)
    return lines[lines.index(own) :] if own else []


def _line_in(site: Site, function: Function) -> Line | None:
    return next((line for line in _chain(site) if function_of(line) == function), None)


def _hottest_function(weighted: Weighted) -> Function | None:
    inclusive: defaultdict[Function, float] = defaultdict(float)
    exclusive: defaultdict[Function, float] = defaultdict(float)
    for site, seconds in weighted:
        if chain := _chain(site):
            exclusive[function_of(chain[0])] += seconds
            for function in {function_of(line) for line in chain}:
                inclusive[function] += seconds
    whole = total(weighted)
    hottest = max(exclusive, key=exclusive.__getitem__, default=None)
    if hottest and exclusive[hottest] >= LOCATED_SHARE * whole > 0:
        return hottest
    # The time is spread over helpers, so it goes to the smallest caller that holds most of it.
    holders = [function for function, seconds in inclusive.items() if seconds > whole / 2]
    return min(holders, key=inclusive.__getitem__, default=None)


def by_idle_time(entries: list[Entry]) -> Weighted:
    """To locate a cause. One that costs nothing now, and would after another fix, goes by its host time."""
    if idle_s(entries) > 0:
        return [(one.site, one.idle_s) for one in entries if one.idle_s]
    return [(one.site, one.host_s) for one in entries if not one.waiting]

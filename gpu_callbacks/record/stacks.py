"""Sample the training thread's stack in short bursts, and add up where it was."""

from __future__ import annotations

import inspect
import linecache
import random
import sys
import threading
from collections.abc import Iterable
from time import perf_counter
from typing import TYPE_CHECKING, Any

from gpu_callbacks.model.facts import Site
from gpu_callbacks.record.activity import Place, StackReader
from gpu_callbacks.record.snapshot import Anchor, stack_of

if TYPE_CHECKING:
    from gpu_callbacks.record.steps import StepTimer

# A sampler runs only when it gets the GIL. At Python's usual 5 ms it would blame the calls that release it.
SWITCH_INTERVAL_S = 0.0002
BURST_S = 0.1
PERIOD_S, SHORTEST_REST_S, LONGEST_REST_S = 0.007, 0.03, 1.5
# Handing the GIL over costs a host-bound loop about half a millisecond, so a loop of tiny steps is sampled less.
TINY_STEP_S, TINY_PERIOD_S, TINY_REST_S = 0.004, 0.02, 0.12
MOST_SITES = 150


class Tally:
    """Seconds by stage, phase and place. One thread adds; any may read."""

    def __init__(self) -> None:
        self._totals: dict[tuple[str, str, Place], list[float]] = {}

    def add(self, stage: str, phase: str, place: Place, seconds: float, step: int | None = None) -> None:
        total = self._totals.setdefault((stage, phase, place), [0.0, 0, -1])
        total[0] += seconds
        if step != total[2]:
            total[1:] = total[1] + 1, -1 if step is None else step

    def sites(self) -> list[Site]:
        """Beyond the largest, only the activity is kept."""
        ranked = sorted(self._totals.copy().items(), key=lambda item: -item[1][0])
        rest = Tally()
        for (stage, phase, place), (seconds, *_) in ranked[MOST_SITES:]:
            rest.add(stage, phase, Place(place.activity, None, None, None, None, place.callback), seconds)
        return [
            make_site(stage, phase, place, round(seconds, 4), int(steps))
            for (stage, phase, place), (seconds, steps, _) in (*ranked[:MOST_SITES], *rest._totals.items())
        ]


def make_site(stage: str, phase: str, place: Place, seconds: float = 0, steps: int = 0) -> Site:
    activity, file, line, function, library, callback = place
    source = linecache.getline(file, line).strip()[:200] if file and line else None
    return Site(
        stage, phase, activity, file and _shown(file), line, function, source or None, library, callback, seconds, steps
    )


def _shown(file: str) -> str:
    """A notebook cell goes by its number, not by the temporary file that it was compiled as."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    name_of = getattr(getattr(shell, "compile", None), "format_code_name", None)
    label = name_of(file) if name_of else None
    return " ".join(label) if label else file


def name_callbacks(callbacks: Iterable[Any]) -> dict[int, str]:
    """The id of each method's code, with its callback's name. Code that two callbacks share names neither."""
    owners: dict[int, set[str]] = {}
    for callback in callbacks:
        bases = [
            base for base in type(callback).__mro__ if not base.__module__.startswith(("gpu_callbacks", "fastcore"))
        ]
        spaces = [vars(base) for base in bases if base.__name__ != "Callback"] + [getattr(callback, "__dict__", {})]
        for member in (member for space in spaces for member in space.values()):
            if inspect.isfunction(member) and (code := getattr(inspect.unwrap(member), "__code__", None)):
                owners.setdefault(id(code), set()).add(type(callback).__name__)
    return {code: names.pop() for code, names in owners.items() if len(names) == 1}


class StackSampler:
    """Bursts are frequent at first, so that a short fit is understood, and then rare."""

    def __init__(self, timer: StepTimer, tally: Tally, reader: StackReader, top: Anchor | None) -> None:
        self._timer, self._tally, self._reader, self._top = timer, tally, reader, top
        self._thread = threading.get_ident()
        self._random = random.Random()  # never the global generator, which the user may have seeded
        self._born = self._sampled_at = self._burst_ends = perf_counter()
        self._weight = 1.0
        self._usual_interval: float | None = None
        self._anomaly_enabled = sys.modules["torch"].is_anomaly_enabled
        self.saw_anomaly_mode = False

    def place(self) -> Place:
        stack = stack_of(self._thread)
        return self._reader.read(stack[: -self._top.depth] if self._top else stack)

    def fit_has_ended(self) -> bool:
        """Whether the framework's fit has left the training thread's stack."""
        stack = stack_of(self._thread)
        return bool(self._top and stack and not self._top.is_in(stack))

    def tick(self) -> float:
        now, timer = perf_counter(), self._timer
        stage, phase, step = timer.stage, timer.phase, timer.counts["train"]
        # A call that holds the GIL makes us late, and the time that we were late belongs to it.
        seconds, self._sampled_at = min(now, self._burst_ends) - self._sampled_at, now
        if step and seconds > 0:
            self._tally.add(stage, phase, self.place(), seconds * self._weight, step + timer.counts["valid"])
            self.saw_anomaly_mode |= self._anomaly_enabled()
        tiny = timer.step_s < TINY_STEP_S
        if now < self._burst_ends:
            if self._usual_interval is None:
                self._usual_interval = sys.getswitchinterval()
                sys.setswitchinterval(SWITCH_INTERVAL_S)
            return (TINY_PERIOD_S if tiny else PERIOD_S) * self._random.uniform(0.5, 1.5)
        self.restore()
        mean_rest = min(LONGEST_REST_S, max(TINY_REST_S if tiny else SHORTEST_REST_S, (now - self._born) / 40))
        rest = mean_rest * self._random.uniform(0.2, 1.8)
        self._sampled_at = self._burst_ends + rest
        while self._sampled_at + BURST_S < now:  # bursts that one long call swallowed whole
            self._tally.add(
                stage, phase, self.place(), BURST_S * self._weight if step else 0, step + timer.counts["valid"]
            )
            self._sampled_at += BURST_S + mean_rest
        self._burst_ends, self._weight = self._sampled_at + BURST_S, 1 + mean_rest / BURST_S
        return max(0.0, self._sampled_at - now)

    def restore(self) -> None:
        usual, self._usual_interval = self._usual_interval, None
        if usual is not None and abs(sys.getswitchinterval() - SWITCH_INTERVAL_S) < 2e-6:  # else the user has set it
            sys.setswitchinterval(usual + 1e-9)  # it is truncated to microseconds

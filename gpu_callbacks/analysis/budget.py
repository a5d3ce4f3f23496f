"""Share out the GPU's idle time among its causes.

Stack samples say how the host spent each phase, and the step table says exactly how long the phases were. A cause
costs the host time that it took, but never more than the GPU was idle in that phase: the rest was hidden.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from gpu_callbacks.model.facts import Site
from gpu_callbacks.model.report import TIME_PARTS, Location

if TYPE_CHECKING:
    from gpu_callbacks.analysis.timeline import Timeline

PINNED_MIB_PER_S = 11_500  # PCIe 3 x16, the usual link
SLOWEST_MIB_PER_S = 1_500  # a copy that takes longer than this was waiting for the GPU
ONE_LINE_SHARE = 0.2  # launching one operation never takes this much of a step
BACKWARD_TO_FORWARD = 2.0  # the host's time, when backward only launches work
LAUNCH_TO_TRACE = 1 / 3  # launching an operation, forward and back, beside taking its stack trace
WAITS = ("sync", "copy", "collective")


@dataclass
class Cost:
    seconds: float = 0.0
    sites: list[Site] = field(default_factory=list)

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.seconds + other.seconds, self.sites + other.sites)

    @property
    def host_s(self) -> float:
        return total(self.sites)

    @property
    def recurs(self) -> bool:
        """A lazy import or a compilation happens once."""
        return any(site.steps > 1 for site in self.sites)


def total(sites: Iterable[Site]) -> float:
    return sum(site.seconds for site in sites)


def hottest(sites: list[Site], at_least: float = 0.25) -> tuple[Location | None, str | None]:
    """The hottest line of the user's hottest function, and the library function that took most time there."""

    def top(among: list[Site], key: Callable[[Site], object]) -> list[Site]:
        seconds: dict[object, float] = {}
        for site in among:
            seconds[key(site)] = seconds.get(key(site), 0) + site.seconds
        best = max(seconds, key=seconds.__getitem__, default=None)
        return [site for site in among if key(site) == best]

    in_function = top([site for site in sites if site.file], lambda site: (site.file, site.function))
    if not in_function or total(in_function) < at_least * total(sites):
        return None, next((site.library for site in top(sites, lambda site: site.library)), None)
    site = top(top(in_function, lambda site: site.line), lambda site: site.library)[0]
    return Location(site.file or "", site.line or 0, site.function or "", site.source, site.library), site.library


class Budget:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._fit = timeline, timeline.fit
        train, rows = timeline.train, timeline.rows
        self.step = self._scaled(lambda site: (site.stage, site.phase) == ("train", "step"), train.host.sum())
        self.fetch = self._scaled(lambda site: (site.stage, site.phase) == ("train", "fetch"), train.data.sum())
        self.shutdown_s = min(sum(loader.shutdown_s for loader in self._fit.loaders.values()), timeline.pause_s)
        between_s = rows.other.sum() + timeline.pause_s - rows.paused.sum() - self.shutdown_s
        self.between = self._scaled(lambda site: site.phase == "between", between_s)

    def _scaled(self, wanted: Callable[[Site], bool], seconds: float) -> list[Site]:
        sites = list(filter(wanted, self._fit.sites))
        if self._timeline.startup_steps > 1:  # they were sampled, but are not in `seconds`
            sites = [site for site in sites if site.activity != "compile"]
        # A short phase that a few samples caught must not be blown up to all of its time.
        scale = min(float(seconds) / sampled, 3.0) if (sampled := total(sites)) else 0
        return [replace(site, seconds=site.seconds * scale) for site in sites]

    def host_s(self, *activities: str) -> float:
        return total(site for site in self.step if site.activity in activities)

    @cached_property
    def idle_in_step_s(self) -> float | None:
        """On the CPU nothing hides host work, so all of a step may be lost to it."""
        steps_s = float(self._timeline.train.on_gpu.sum())
        if self._fit.device == "cpu":
            return steps_s
        return None if self._timeline.busy_s is None else steps_s - self._timeline.busy_s

    def cost(self, wanted: Callable[[Site], bool]) -> Cost:
        """Of host work that is certainly not a wait for the GPU."""
        inside, between = list(filter(wanted, self.step)), list(filter(wanted, self.between))
        working = total(site for site in self.between if site.activity not in WAITS)
        exposed = min(1.0, (self._timeline.pause_s - self.shutdown_s) / working) if working else 0
        return Cost(min(total(inside), self.idle_in_step_s or 0) + total(between) * exposed, inside + between)

    @cached_property
    def checkpoint(self) -> Cost:
        return self.cost(lambda site: site.activity == "checkpoint")

    @cached_property
    def cache(self) -> Cost:
        return self.cost(lambda site: site.activity == "cache")

    @cached_property
    def callbacks(self) -> dict[str, Cost]:
        theirs = (*WAITS, "checkpoint", "cache", "anomaly", "loader")

        def of(name: str) -> Cost:
            return self.cost(lambda site: site.callback == name and site.activity not in theirs)

        return {
            name: of(name) for name in sorted({site.callback for site in self.step + self.between if site.callback})
        }

    @cached_property
    def anomaly(self) -> Cost:
        """A stack trace for each operation going forward, and a check of each gradient going back."""
        if not self._fit.model.anomaly_mode:
            return Cost()
        traces = self.cost(lambda site: site.activity == "anomaly")
        checks = max(0.0, self.host_s("torch", "op", "backward") - traces.host_s * LAUNCH_TO_TRACE)
        return Cost(min(traces.seconds + checks * self._fit.on_cuda, self.idle_in_step_s or 0), traces.sites)

    @cached_property
    def _plain_python(self) -> Cost:
        return self.cost(lambda site: site.activity == "python" and not site.callback)

    @cached_property
    def _heavy_lines(self) -> list[Site]:
        """Calls too slow to be launches: work on the CPU, or a hidden wait for the GPU."""
        calls = [site for site in self.step if site.activity == "op" and not site.callback and self._fit.on_cuda]
        by_line: Counter[tuple[str | None, int | None]] = Counter()
        for site in calls:
            by_line[site.file, site.line] += site.seconds  # type: ignore[assignment]
        return [site for site in calls if by_line[site.file, site.line] > ONE_LINE_SHARE * total(self.step)]

    @cached_property
    def launch_s(self) -> float:
        """Host time in PyTorch's own work. Backward in a distributed fit also waits for the other ranks."""
        forward = total(site for site in self.step if site.activity in ("torch", "op") and not site.callback)
        forward -= total(self._heavy_lines)
        backward = self.host_s("backward")
        if self._fit.world_size > 1:
            backward = min(backward, BACKWARD_TO_FORWARD * forward)
        return forward + backward

    @cached_property
    def framework_s(self) -> float:
        return total(site for site in self.step if site.activity == "framework" and not site.callback)

    @cached_property
    def _in_step(self) -> dict[str, Cost]:
        """Causes that look like waiting for the GPU get only the idle time that the certain ones leave."""
        certain = [self.checkpoint, self.cache, self._plain_python, *self.callbacks.values()]
        left = (self.idle_in_step_s or 0) - self.anomaly.seconds - self.host_s("compile")
        left -= sum(total(site for site in cost.sites if site.phase == "step") for cost in certain)
        costs = {}
        copies = [site for site in self.step if site.activity == "copy"]
        syncs = [site for site in self.step if site.activity == "sync" and site.file]
        claims = {
            "copies": (self._copying_s(total(copies)), 0.0, copies),
            "lines": (total(self._heavy_lines), self.launch_s + self.framework_s, self._heavy_lines),
            # The framework's own overhead stays exposed, since it synchronises too.
            "syncs": (total(syncs), self.framework_s, syncs),
            "launches": (self.launch_s + self.framework_s, 0.0, []),
        }
        for name, (host_s, explained_s, sites) in claims.items():
            costs[name] = Cost(max(0.0, min(host_s, left - explained_s)) if self._fit.on_cuda else 0.0, sites)
            left -= costs[name].seconds
        return costs

    def _copying_s(self, in_calls_s: float) -> float:
        train, loader = self._timeline.train, self._timeline.loader()
        mib = (loader.batch_mib or 0) * len(train)
        # A blocking copy first waits for the work that is queued before it.
        blocking = min(in_calls_s - train.lag_before.sum(), mib / SLOWEST_MIB_PER_S)
        on_the_wire = mib / PINNED_MIB_PER_S
        # One that does not block shows only as a GPU that is behind the host and yet runs no kernel.
        behind = train.lag_after.sum() + self.host_s("sync") >= on_the_wire / 2
        return float(
            max(blocking, on_the_wire + (0 if loader.batch_pinned else min(in_calls_s, on_the_wire)) if behind else 0)
        )

    @property
    def host_code(self) -> Cost:
        lines = self._in_step["lines"]
        return self._plain_python + lines if lines.seconds else self._plain_python

    @property
    def syncs(self) -> Cost:
        return self._in_step["syncs"]

    @property
    def launches(self) -> Cost:
        return self._in_step["launches"]

    def waiting(self, wanted: Callable[[Site], bool]) -> Cost:
        """The part of the wait for training batches that was spent in these sites."""
        sites = list(filter(wanted, self.fetch))
        return Cost(
            self._timeline.wait_s * total(sites) / total(self.fetch) if sites and total(self.fetch) else 0, sites
        )

    @cached_property
    def transfer(self) -> Cost:
        """fastai copies inside its loader, and the others inside the step."""
        return self._in_step["copies"] + self.waiting(lambda site: site.activity == "copy" and self._fit.on_cuda)

    @cached_property
    def time(self) -> dict[str, float | None]:
        timeline = self._timeline
        if not len(timeline.steps) and timeline.fit.source not in ("fastai", "lightning", "loop"):
            return dict.fromkeys(TIME_PARTS)
        callbacks = sum(self.callbacks.values(), Cost())
        in_step = [site for site in callbacks.sites + self.checkpoint.sites if site.phase == "step"]
        from_steps = min(total(in_step), self.idle_in_step_s or 0)
        parts = {
            "data": timeline.wait_s + self.shutdown_s,
            "callbacks": callbacks.seconds,
            "validation": float((timeline.valid.seconds - timeline.valid.paused).sum()),
            "checkpoint": self.checkpoint.seconds,
        }
        parts["other"] = max(
            0, timeline.pause_s - self.shutdown_s - callbacks.seconds - self.checkpoint.seconds + from_steps
        )
        scale = min(1.0, timeline.steady_s / spent) if (spent := sum(parts.values())) else 1.0
        parts = {name: seconds * scale for name, seconds in parts.items()}
        parts |= {"compute": max(0.0, timeline.steady_s - sum(parts.values())), "startup": timeline.startup_s}
        return {name: round(parts[name], 4) for name in TIME_PARTS}

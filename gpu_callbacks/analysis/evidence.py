"""All that a rule may ask of one fit on one rank."""

from __future__ import annotations

from functools import cached_property

from gpu_callbacks.analysis.charges import idle_s
from gpu_callbacks.analysis.idle import IdleTime
from gpu_callbacks.analysis.predict.calibration import workload_of
from gpu_callbacks.analysis.predict.workload import Workload
from gpu_callbacks.analysis.timeline import Timeline

MODEL_TOLERANCE = 0.1  # of the measured time


class Evidence(Timeline):
    @cached_property
    def idle(self) -> IdleTime:
        return IdleTime(self)

    @cached_property
    def workload(self) -> Workload:
        return workload_of(self, self.idle)

    @cached_property
    def one_off_s(self) -> float:
        """Idle time among the steps that will not come again."""
        return idle_s(one for one in self.idle.charges if one.once and one.site.phase != "end")

    @property
    def training_util_pct(self) -> float | None:
        """The utilisation that a longer fit would show."""
        if self.steady_util_pct is None or self.from_outside:
            return self.steady_util_pct
        training_s = float(self.rows.seconds.sum())
        return min(100.0, self.steady_util_pct * training_s / max(training_s - self.one_off_s, training_s / 2))

    @property
    def model_matches(self) -> bool:
        """Steps that were still queued when the fit ended may have run past its end."""
        steps_end_s = self.startup_s + float(self.rows.seconds.sum())
        measured_s = steps_end_s + self.tail_s if self.is_exact else max(self.wall_s or 0, steps_end_s)
        return abs(self.workload.wall_s() - measured_s) <= MODEL_TOLERANCE * measured_s

    @cached_property
    def siblings(self) -> list[Evidence]:
        """The other fits of the same callback."""
        own = self.facts
        fits = [fit for fit in self.run.fits if (fit.callback, fit.rank) == (own.callback, own.rank) and fit is not own]
        return [Evidence(self.run, fit) for fit in fits]

    @cached_property
    def other_ranks(self) -> list[Evidence]:
        return [Evidence(self.run, fit) for fit in self.run.ranks(self.facts.fit) if fit is not self.facts]

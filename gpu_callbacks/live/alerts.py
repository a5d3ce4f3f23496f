"""Print alerts while a fit runs: the first diagnosis, a change in it, growing memory, a stuck loader."""

from __future__ import annotations

from importlib import import_module
from math import inf, isclose
from time import perf_counter
from typing import TYPE_CHECKING, TextIO

from gpu_callbacks.live.console import say
from gpu_callbacks.record.instruments import Instruments
from gpu_callbacks.render.text import early_text, stuck_text

if TYPE_CHECKING:
    from gpu_callbacks.model.tables import RunData

CHECK_EVERY_S = 0.5  # a check is cheap, and a fast leak can fill a card in seconds
FIRST_ADVICE_S = 30.0  # a shorter fit can wait for its report. This is also the least time between two diagnoses
FIRST_ADVICE_STEPS = 5  # the analysis judges no fit with fewer
BETWEEN_ADVICE_SHARE = 0.1  # of the fit so far: diagnoses grow rarer, so that a long fit pays for few
LONGEST_BETWEEN_ADVICE_S = 300.0  # so that even a fit of days hears of a change within minutes
SAME_PACE = 0.1  # step times that differ by less than this share are ordinary noise
STUCK_S = 60.0  # longer than starting workers or filling a shuffle buffer usually takes
RECENT_STEPS = 10_000  # a diagnosis is of these only, so that its cost does not grow with the fit
MEMORY_ALARM_SHARE = 0.05  # of the card: a rise this large is diagnosed at once, while there is still time to warn


class Alerts:
    """`tick` runs on a thread of its own."""

    def __init__(self, instruments: Instruments, stream: TextIO | None) -> None:
        self._instruments, self._stream = instruments, stream
        self._due_s, self._least_memory_mib = FIRST_ADVICE_S, inf
        self._verdict, self._step_s_when_told = "inconclusive", inf
        self._told_of_growth = False
        self._told_of_fetch: float | None = None
        self._has_imports = False
        self.awaits_imports = False

    def import_analysis(self) -> None:
        """Call it on the training thread when `awaits_imports` is set.

        If our thread imported pandas, other libraries could find it half-imported in `sys.modules`. And a loader worker
        that was forked meanwhile would inherit the import lock, and hang.
        """
        try:
            import_module("gpu_callbacks.analysis.diagnose")
            import_module("gpu_callbacks.record.tables")
            self._has_imports = True
        finally:
            self.awaits_imports = False

    def tick(self) -> float:
        if self._instruments.recording.fit.rank:  # a loop that tracks nothing shows its rank only at its first step
            return LONGEST_BETWEEN_ADVICE_S
        self._tell_if_stuck()
        if self._instruments.timer.counts["train"] >= FIRST_ADVICE_STEPS:
            due = self._instruments.recording.now() >= self._due_s and self._may_have_news()
            if self._memory_has_risen() or due:
                if self._has_imports:
                    self._advise(due)
                else:
                    self.awaits_imports = True
        return CHECK_EVERY_S

    def _may_have_news(self) -> bool:
        """A diagnosis is costly, so it is put off while steps take as long as when the verdict was told."""
        same_pace = isclose(self._instruments.timer.step_s, self._step_s_when_told, rel_tol=SAME_PACE)
        return not same_pace or self._instruments.recording.now() >= self._due_s + LONGEST_BETWEEN_ADVICE_S

    def _tell_if_stuck(self) -> None:
        since = self._instruments.timer.fetching_since
        if since and since != self._told_of_fetch and perf_counter() - since > STUCK_S:
            self._told_of_fetch = since
            say(f"\n{stuck_text(perf_counter() - since, self._instruments.waiting_at())}", self._stream)

    def _memory_has_risen(self) -> bool:
        allocated_mib = self._instruments.timer.memory.allocated
        card_mib = self._instruments.recording.fit.card.memory_mib
        self._least_memory_mib = min(allocated_mib, self._least_memory_mib)
        risen_mib = allocated_mib - self._least_memory_mib
        return not self._told_of_growth and risen_mib > MEMORY_ALARM_SHARE * (card_mib or inf)

    def _advise(self, due: bool) -> None:
        from gpu_callbacks.analysis.diagnose import diagnose

        self._least_memory_mib = self._instruments.timer.memory.allocated
        report = diagnose(self._recent())
        if not self._told_of_growth and any(finding.id == "memory.growth" for finding in report.findings):
            self._told_of_growth = True
            say(f"\n{early_text(report, 'memory.growth')}", self._stream)
        if due:
            now = self._instruments.recording.now()
            self._due_s = now + max(FIRST_ADVICE_S, min(BETWEEN_ADVICE_SHARE * now, LONGEST_BETWEEN_ADVICE_S))
            # A cpu.* verdict was printed before the first batch, and growing memory a few lines above.
            told_already = report.verdict.startswith(("cpu.", "memory.growth"))
            if report.verdict not in (self._verdict, "inconclusive") and not told_already:
                self._verdict, self._step_s_when_told = report.verdict, self._instruments.timer.step_s
                say(f"\n{early_text(report, report.verdict)}", self._stream)

    def _recent(self) -> RunData:
        """The latest steps, as if they were a whole fit."""
        from gpu_callbacks.model.tables import RunData

        recording, fit = self._instruments.recording, self._instruments.facts()
        steps = recording.steps(first := max(0, recording.step_count - RECENT_STEPS))
        began_s = float(steps.time_s.iloc[0]) if first else 0.0
        samples = recording.samples(recording.sample_at(began_s))
        steps["time_s"] -= began_s
        samples["time_s"] -= began_s
        fit.wall_s = (fit.wall_s or 0) - began_s
        for loader in fit.loaders.values():
            loader.shutdown_s *= len(steps) / (first + len(steps))
        return RunData([fit], steps, samples)

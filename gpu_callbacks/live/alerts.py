"""Speak up while a fit runs: the first diagnosis, a change in it, growing memory, a stuck loader."""

from __future__ import annotations

from math import inf
from time import perf_counter

from gpu_callbacks.analysis.diagnose import diagnose
from gpu_callbacks.live.console import say
from gpu_callbacks.model.tables import RunData
from gpu_callbacks.record.instruments import Instruments
from gpu_callbacks.render.text import early_text, stuck_text

FIRST_ADVICE_S, FIRST_ADVICE_STEPS = 30.0, 5
STUCK_S = 60.0
RECENT_STEPS = 10_000  # advice is about these, so its cost does not grow with the fit
MEMORY_ALARM_SHARE = 0.05  # of the card: a rise this large is looked at without waiting for the next advice


class Alerts:
    def __init__(self, instruments: Instruments) -> None:
        self._instruments = instruments
        self._due_s, self._memory_seen = FIRST_ADVICE_S, inf
        self._verdict = "inconclusive"
        self._told_of_growth = False
        self._told_of_fetch: float | None = None

    def tick(self) -> float:
        timer, recording = self._instruments.timer, self._instruments.recording
        if (since := timer.fetching_since) and since != self._told_of_fetch and perf_counter() - since > STUCK_S:
            self._told_of_fetch = since
            say(f"\n{stuck_text(perf_counter() - since, self._instruments.waiting_at())}")
        if timer.counts["train"] >= FIRST_ADVICE_STEPS:
            due, allocated = recording.now() >= self._due_s, timer.memory[0]
            self._memory_seen = min(allocated, self._memory_seen)
            rising = allocated - self._memory_seen > MEMORY_ALARM_SHARE * (recording.fit.card.memory_mib or inf)
            if due or (rising and not self._told_of_growth):
                self._memory_seen = allocated
                self._advise(due)
        return 0.5

    def _advise(self, due: bool) -> None:
        report = diagnose(self._recent())
        growth = next((finding for finding in report.findings if finding.id == "memory.growth"), None)
        if growth and not self._told_of_growth:
            self._told_of_growth = True
            say(f"\n{early_text(report, growth.id)}")
        if due:
            now = self._instruments.recording.now()
            self._due_s = now + max(FIRST_ADVICE_S, min(now / 10, 300))
            # A cpu.* cause was given before the first batch, and growth just above.
            if report.verdict not in (self._verdict, "inconclusive") and not report.verdict.startswith(
                ("cpu.", "memory.growth")
            ):
                self._verdict = report.verdict
                say(f"\n{early_text(report, report.verdict)}")

    def _recent(self) -> RunData:
        """The latest steps, as if they were a whole fit."""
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

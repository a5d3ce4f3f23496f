"""The fits of one callback."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from gpu_callbacks.live.run import Run
    from gpu_callbacks.model.facts import Fit
    from gpu_callbacks.model.report import Stretch
    from gpu_callbacks.model.tables import RunData
    from gpu_callbacks.record.recording import Recording
    from gpu_callbacks.render.report import Report

NAME_BYTES = 6  # random ones: enough that no two callbacks which write to one folder share a name
_latest = threading.local()
_latest_with_results: History | None = None


def latest_history() -> History | None:
    """The history of the callback that began a fit most recently on this thread."""
    return getattr(_latest, "history", None)


def latest_results() -> History | None:
    """The same in the whole process, leaving out fits that were begun only in case the program should train."""
    return _latest_with_results


class RunningFit(Protocol):
    fit: Fit

    def facts(self) -> Fit: ...

    def finish(self) -> None: ...

    def give_way(self) -> None: ...

    def finish_if_idle(self) -> None: ...


class History:
    """Keeps no model alive once its fit is over."""

    def __init__(self) -> None:
        self.name = os.urandom(NAME_BYTES).hex()
        self.recordings: list[Recording] = []
        self.running: RunningFit | None = None
        self._run: Run | None = None
        self._report: Report | None = None
        self._stretches: dict[int, list[Stretch]] = {}  # of each finished fit that a report has listed

    def add(self, recording: Recording, running: RunningFit) -> None:
        self.recordings.append(recording)
        _latest.history, self.running = self, running
        self.forget_results()

    def make_latest_results(self) -> None:
        global _latest_with_results
        _latest_with_results = self

    def remove_latest(self) -> None:
        self.recordings.pop()
        self.forget_results()

    def forget_results(self) -> None:
        self._run = self._report = None

    def run(self) -> Run:
        from gpu_callbacks.live.run import Run

        if self.running:
            return Run(self._data(), lambda: self._data(settled=True))
        self._run = self._run or Run(self._data())
        return self._run

    def latest_report(self) -> Report | None:
        if not self.recordings:
            return None
        if self.running:
            return self._diagnose_latest()
        self._report = self._report or self._diagnose_latest()
        return self._report

    def _diagnose_latest(self) -> Report:
        """The report lists earlier fits too. Each is analysed only once, so that reports do not slow as fits add up."""
        from dataclasses import replace

        from gpu_callbacks.model.tables import RunData
        from gpu_callbacks.render.report import report_on

        latest, finished = len(self.recordings) - 1, self.running is None
        own = self._tables(latest)
        unlisted = {number for number in range(latest) if number not in self._stretches}
        needed = sorted({*unlisted, *self._latest_to_train_more(own.steps.trainable_pct.min())} - {latest})
        report = report_on(RunData.join([*map(self._tables, needed), own]))
        for number in needed:
            self._stretches[number] = [stretch for stretch in report.stretches if stretch.fit == number]
        own_stretches = [stretch for stretch in report.stretches if stretch.fit == latest]
        if finished and own_stretches:
            self._stretches[latest] = own_stretches
        earlier = [stretch for number in range(latest) for stretch in self._stretches[number]]
        return replace(report, stretches=earlier + own_stretches)

    def _latest_to_train_more(self, trainable_pct: float) -> list[int]:
        """The number of the latest fit that trained more of the model, if any. A frozen fit is compared with it."""
        more = [
            stretch.fit
            for stretches in self._stretches.values()
            for stretch in stretches
            if (stretch.trainable_pct or 0) > round(trainable_pct, 2)
        ]
        return sorted(more)[-1:]

    def _data(self, settled: bool = False) -> RunData:
        from gpu_callbacks.model.tables import RunData

        return RunData.join([self._tables(number, settled) for number in range(len(self.recordings))])

    def _tables(self, number: int, settled: bool = False) -> RunData:
        """One fit's data, with all its ranks. `settled` leaves out the steps that later samples may still add to."""
        from gpu_callbacks.model.tables import RunData

        recording, running = self.recordings[number], self.running
        if running and recording is self.recordings[-1]:
            steps = recording.steps(0, recording.settled_steps() if settled else None)
            return RunData([running.facts()], steps, recording.samples())
        return RunData.join([rank.data() for rank in (recording, *recording.other_ranks)])

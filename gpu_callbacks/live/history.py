"""The fits of one callback."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from gpu_callbacks.live.run import Run
    from gpu_callbacks.model.facts import Fit
    from gpu_callbacks.model.report import Stretch
    from gpu_callbacks.model.tables import RunData
    from gpu_callbacks.record.recording import Recording
    from gpu_callbacks.render.report import Report

COMPARED_FITS = 2  # a live report reads the steps of this many earlier fits, so that its cost does not grow
_latest: History | None = None


def latest_history() -> History | None:
    """That of the callback that began a fit most recently in this process."""
    return _latest


class RunningFit(Protocol):
    fit: Fit

    def facts(self) -> Fit: ...

    def finish(self) -> None: ...

    def finish_if_open_ended(self) -> None: ...


class History:
    """Keeps no model alive once its fit is over."""

    def __init__(self) -> None:
        self.name = os.urandom(6).hex()
        self.recordings: list[Recording] = []
        self.running: RunningFit | None = None
        self._run: Run | None = None
        self._report: Report | None = None
        self._stretches: list[list[Stretch]] = []  # of each earlier fit that a report has listed
        self._recent_tables: dict[int, RunData] = {}  # of finished fits that the next report will read again

    def add(self, recording: Recording, running: RunningFit) -> None:
        global _latest
        self.recordings.append(recording)
        _latest, self.running = self, running
        self.forget_results()

    def forget_results(self) -> None:
        self._run = self._report = None
        self._recent_tables.pop(len(self.recordings) - 1, None)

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
        from dataclasses import replace

        from gpu_callbacks.model.tables import RunData
        from gpu_callbacks.render.report import report_on

        latest, running = len(self.recordings) - 1, self.running
        first = max(0, min(len(self._stretches), latest - COMPARED_FITS))
        tables = {number: self._tables(number) for number in range(first, latest + 1)}
        report = report_on(RunData.join(list(tables.values())))
        finished = latest if running else latest + 1
        self._recent_tables = {number: tables[number] for number in range(first, finished)[-COMPARED_FITS:]}
        self._stretches[first:] = [
            [stretch for stretch in report.stretches if stretch.fit == number] for number in range(first, latest)
        ]
        older = [stretch for stretches in self._stretches[:first] for stretch in stretches]
        return replace(report, stretches=older + report.stretches)

    def _data(self, settled: bool = False) -> RunData:
        from gpu_callbacks.model.tables import RunData

        return RunData.join([self._tables(number, settled) for number in range(len(self.recordings))])

    def _tables(self, number: int, settled: bool = False) -> RunData:
        """Of one fit, with all its ranks. `settled` leaves out the steps that later samples may still add to."""
        from gpu_callbacks.model.tables import RunData

        recording, running = self.recordings[number], self.running
        if running and recording is self.recordings[-1]:
            steps = recording.steps(0, recording.settled_steps() if settled else None)
            return RunData([running.facts()], steps, recording.samples())
        if number in self._recent_tables:
            return self._recent_tables[number]
        return RunData.join([rank.data() for rank in (recording, *recording.other_ranks)])

"""The fits of one callback."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpu_callbacks.live.run import Run
    from gpu_callbacks.model.facts import Fit
    from gpu_callbacks.model.tables import RunData
    from gpu_callbacks.record.recording import Recording

latest: History | None = None


class History:
    """Keeps no model alive once its fit is over."""

    def __init__(self) -> None:
        self.name = os.urandom(6).hex()
        self.recordings: list[Recording] = []
        self.running: Callable[[], Fit] | None = None  # gives the facts of the fit in progress
        self._run: Run | None = None

    def add(self, recording: Recording) -> None:
        global latest
        latest, self._run = self, None
        self.recordings.append(recording)

    def data(self, settled: bool = False) -> RunData:
        """`settled` leaves out the steps of a running fit that later samples may still add to."""
        from gpu_callbacks.model.tables import RunData

        parts, running = [], self.running
        for recording in self.recordings:
            if running and recording is self.recordings[-1]:
                steps = recording.steps(0, recording.settled_steps() if settled else None)
                parts.append(RunData([running()], steps, recording.samples()))
            else:
                parts += [rank.data() for rank in (recording, *recording.other_ranks)]
        return RunData.join(parts)

    def run(self) -> Run:
        from gpu_callbacks.live.run import Run

        if self.running:
            return Run(self.data(), lambda: self.data(settled=True))
        self._run = self._run or Run(self.data())
        return self._run

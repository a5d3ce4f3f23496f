"""Write a run to `out=` as it goes, off the training thread."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from gpu_callbacks.model.containment import contained
from gpu_callbacks.model.facts import Fit
from gpu_callbacks.model.tables import RunData
from gpu_callbacks.record.background import Call, Ticker
from gpu_callbacks.record.recording import Recording
from gpu_callbacks.storage.write import open_writer

WRITE_EVERY_S = 3.5  # with the time that rows take to settle, a killed run lacks under 5 s
DISK_PATIENCE_S = 20.0
PART = "writing the run"


class Autosave:
    def __init__(self, out: str, recording: Recording, facts: Callable[[], Fit]) -> None:
        self._writer, self._recording, self._facts = open_writer(Path(out)), recording, facts
        self._steps = self._samples = 0
        import_module("gpu_callbacks.record.frames")  # now, since a worker forked during an import may hang
        self._faults = recording.fit.faults
        self._ticker = Ticker(PART, self._faults, self._tick)

    @property
    def failed(self) -> bool:
        return PART in self._faults

    def _tick(self) -> float:
        self._writer.append(self._new_rows(self._facts(), self._recording.settled_steps()))
        return WRITE_EVERY_S

    def finish(self) -> None:
        """Once the recording has its last rows, its final facts and the other ranks."""
        with contained(self._faults, PART):
            if not self._ticker.stop(DISK_PATIENCE_S) or not (rest := Call(self._write_rest)).done(DISK_PATIENCE_S):
                raise TimeoutError("the disk does not answer")
            rest.result()

    def _write_rest(self) -> None:
        if not self.failed:
            own = self._new_rows(self._recording.fit, self._recording.step_count)
            self._writer.append(RunData.join([own, *(rank.data() for rank in self._recording.other_ranks)]))

    def _new_rows(self, fit: Fit, steps: int) -> RunData:
        recording, samples = self._recording, self._recording.sample_count
        part = RunData([fit], recording.steps(self._steps, steps), recording.samples(self._samples, samples))
        self._steps, self._samples = max(steps, self._steps), samples
        return part

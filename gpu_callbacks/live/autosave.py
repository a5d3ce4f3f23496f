"""Write a run to `out=` as it goes, off the training thread."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from gpu_callbacks.model.containment import contained
from gpu_callbacks.model.epochs import Arrays
from gpu_callbacks.model.facts import Fit
from gpu_callbacks.record.background import Call, Ticker
from gpu_callbacks.record.recording import Recording
from gpu_callbacks.storage.facts import REWRITE_AFTER_GROWTH
from gpu_callbacks.storage.write import open_writer

WRITE_EVERY_S = 3.5  # with the time that rows take to settle, a killed run lacks under 5 s
EARLY_WRITES_S = 1.0  # the time between the first writes, so that a fit that is killed early leaves something
WRITE_INTERVAL_PER_S = 1 / 3  # that time grows with the fit, and is `WRITE_EVERY_S` from about 10 s on
DISK_PATIENCE_S = 20.0  # a network disk may stall for seconds, but a hung one must not keep the program from ending
PART = "writing the run"


@dataclass(frozen=True)
class _NewRows:
    """What a writer needs, without DataFrames, which would be half of the cost of a write."""

    fits: list[Fit]
    by_rank: dict[int, tuple[Arrays, Arrays]]

    def arrays(self, fit: Fit) -> tuple[Arrays, Arrays]:
        return self.by_rank[fit.rank]


class Autosave:
    """Only rank 0 has one. It writes the other ranks' rows too, once the fit has ended."""

    def __init__(self, out: str, recording: Recording, facts: Callable[[], Fit]) -> None:
        self._writer, self._recording, self._facts = open_writer(Path(out)), recording, facts
        self._steps = self._samples = 0
        self._fit: Fit | None = None
        import_module("gpu_callbacks.record.tables")  # now, since a worker forked during an import may hang
        self._faults = recording.fit.faults
        self._ticker = Ticker(PART, self._faults, self._tick)

    @property
    def failed(self) -> bool:
        return PART in self._faults

    def _tick(self) -> float:
        # Gathering the facts costs more than the new rows do, so it is done only as often as they are stored.
        if self._fit is None or self._recording.now() >= REWRITE_AFTER_GROWTH * (self._fit.wall_s or 0):
            self._fit = self._facts()
        self._writer.append(_NewRows([self._fit], {0: self._own_new_rows(self._recording.settled_steps())}))
        return min(WRITE_EVERY_S, max(EARLY_WRITES_S, WRITE_INTERVAL_PER_S * self._recording.now()))

    def finish(self) -> None:
        """Call it once the recording has its last rows, its final facts and the other ranks."""
        with contained(self._faults, PART):
            if not self._ticker.stop(DISK_PATIENCE_S) or not (rest := Call(self._write_rest)).done(DISK_PATIENCE_S):
                raise TimeoutError("the disk does not answer")
            rest.result()

    def _write_rest(self) -> None:
        if not self.failed:
            others = self._recording.other_ranks
            rows = {other.fit.rank: (other.step_arrays(), other.sample_arrays()) for other in others}
            rows[0] = self._own_new_rows(self._recording.step_count)
            self._writer.append(_NewRows([self._recording.fit, *(other.fit for other in others)], rows))

    def _own_new_rows(self, steps: int) -> tuple[Arrays, Arrays]:
        recording, samples = self._recording, self._recording.sample_count
        rows = recording.step_arrays(self._steps, steps), recording.sample_arrays(self._samples, samples)
        self._steps, self._samples = max(steps, self._steps), samples
        return rows

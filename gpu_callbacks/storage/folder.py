"""Adds fits to a run folder, under a lock, in an order that leaves it readable wherever the process dies."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gpu_callbacks.model.epochs import EpochTally
from gpu_callbacks.model.facts import Fit
from gpu_callbacks.model.tables import EPOCH_COLUMNS, SAMPLE_COLUMNS, STEP_COLUMNS, RunData
from gpu_callbacks.storage.facts import FactsSchedule
from gpu_callbacks.storage.files import LOCK_PATIENCE_S, locked, refusal
from gpu_callbacks.storage.growing import GrowingTable, Part
from gpu_callbacks.storage.identity import Identity, identity_in
from gpu_callbacks.storage.manifest import EPOCHS, MANIFEST, SAMPLES, STEPS, FitAndRank, Manifest
from gpu_callbacks.storage.upgrade import add_ram_columns


@dataclass(frozen=True)
class _Placed:
    """A fit on one rank, and the number that it has in the folder."""

    fit: Fit
    number: int
    digest: str | None = None

    @property
    def key(self) -> FitAndRank:
        return self.number, self.fit.rank

    def as_stored(self, *, finished: bool) -> tuple[Fit, str | None]:
        return replace(self.fit, fit=self.number, finished=finished), self.digest


class FolderWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._manifest_path = folder / MANIFEST
        self._steps = GrowingTable(folder / STEPS, STEP_COLUMNS)
        self._samples = GrowingTable(folder / SAMPLES, SAMPLE_COLUMNS)
        self._epochs = GrowingTable(folder / EPOCHS, EPOCH_COLUMNS)
        self._tables = (self._steps, self._samples, self._epochs)
        self._tallies: defaultdict[FitAndRank, EpochTally] = defaultdict(EpochTally)
        self._schedules: defaultdict[FitAndRank, FactsSchedule] = defaultdict(FactsSchedule)
        self._number: int | None = None

    def append(self, part: Part, patience_s: float) -> None:
        """Store the facts and the new rows of this writer's one fit."""
        with self._opened(patience_s) as manifest:
            if self._number is None:
                # A `save` may have come before the first append.
                saved = [key for fit in part.fits for key in manifest.find(Identity.of(fit))]
                running = [number for number, rank in saved if not manifest.entries[number, rank].finished]
                self._number = min(running, default=self._next_number(manifest))
            self._store([_Placed(fit, self._number) for fit in part.fits], part, manifest)

    def save(self, data: RunData) -> None:
        """Store what the folder lacks of these fits."""
        with self._opened(LOCK_PATIENCE_S) as manifest:
            free = self._next_number(manifest)
            placed: list[_Placed] = []
            for own_number in data.numbers:
                ranks = [(fit, identity_in(data, fit)) for fit in data.ranks(own_number)]
                known = {number for _, identity in ranks for number, _ in manifest.find(identity)}
                number = min(known - {one.number for one in placed}, default=max(free, own_number))
                free = max(free, number + 1)
                placed += [_Placed(fit, number, identity.digest) for fit, identity in ranks]
            self._store(placed, data, manifest)

    @contextmanager
    def _opened(self, patience_s: float) -> Iterator[Manifest]:
        """Open the tables and read what other writers have added. The lock on steps.csv covers the whole folder."""
        is_first_write = self._number is None
        if is_first_write:
            self._make_folder()
        with ExitStack() as stack:
            steps_file = stack.enter_context(self._steps.open(create=not self._manifest_path.exists()))
            stack.enter_context(locked(steps_file, patience_s))
            is_new = is_first_write and not self._manifest_path.exists()
            manifest = Manifest() if is_new else Manifest.read(self._manifest_path)
            interrupted = not all(entry.finished for entry in manifest.entries.values())
            if is_first_write:
                add_ram_columns(self._samples.path, patience_s, interrupted)
            stack.enter_context(self._samples.open(create=is_new))
            stack.enter_context(self._epochs.open(create=True))
            for table in self._tables:
                table.catch_up(interrupted=interrupted)
            yield manifest

    def _make_folder(self) -> None:
        """Another program's folder is refused before any file is made in it."""
        if self._folder.exists() and not self._folder.is_dir():
            raise refusal(self._folder, "this is a file, not a folder: for a flat file, end the name in .csv")
        self._folder.mkdir(parents=True, exist_ok=True)
        # A table with only its header may be from another writer, which is making this folder right now.
        filled = [table.path.name for table in self._tables if not table.holds_at_most_its_header()]
        if self._manifest_path.exists():
            Manifest.read(self._manifest_path)
        elif filled:
            raise refusal(self._folder, f"not a run folder, and its {filled[0]} is in the way: write to another path")

    def _next_number(self, manifest: Manifest) -> int:
        listed = 1 + max((number for number, _ in manifest.entries), default=-1)
        return max(listed, *(table.next_number() for table in self._tables))

    def _store(self, placed: list[_Placed], data: Part, manifest: Manifest) -> None:
        """First the fit's entry, then its rows, and only then the mark that it has finished."""
        new = [one.as_stored(finished=False) for one in placed if one.key not in manifest.entries]
        manifest = manifest.write_with(self._manifest_path, new)
        changed = []
        for one in placed:
            self._add_rows(one, data)
            folder_knows_more = manifest.entries[one.key].finished or self._steps.has_more_than_was_offered(one.key)
            if not folder_knows_more and self._schedules[one.key].due(one.fit):
                changed.append(one.as_stored(finished=one.fit.finished))
        manifest.write_with(self._manifest_path, changed)

    def _add_rows(self, one: _Placed, data: Part) -> None:
        steps, samples = data.arrays(one.fit)
        self._steps.add(one.key, steps)
        self._samples.add(one.key, samples)
        tally = self._tallies[one.key]
        tally.add(one.fit, steps, samples)
        epochs = tally.take_rows(one.fit, with_current=one.fit.ended)
        self._epochs.add(one.key, {name: np.array([row[name] for row in epochs], float) for name in EPOCH_COLUMNS})

"""Adds fits to a run folder, under a lock, in an order that leaves it readable wherever the process dies."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd

from gpu_callbacks.model.facts import Fit
from gpu_callbacks.model.tables import SAMPLE_COLUMNS, STEP_COLUMNS, RunData
from gpu_callbacks.storage import manifest
from gpu_callbacks.storage.epochs import EPOCH_COLUMNS, OpenEpoch
from gpu_callbacks.storage.files import locked, refusal
from gpu_callbacks.storage.growing import GrowingTable, header_line

_Entry = dict[str, Any]


class FolderWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._manifest = folder / manifest.MANIFEST
        self._steps = GrowingTable(folder / manifest.STEPS, STEP_COLUMNS)
        self._samples = GrowingTable(folder / manifest.SAMPLES, SAMPLE_COLUMNS)
        self._epochs = GrowingTable(folder / manifest.EPOCHS, EPOCH_COLUMNS)
        self._tables = (self._steps, self._samples, self._epochs)
        self._open_epochs: defaultdict[tuple[int, int], OpenEpoch] = defaultdict(OpenEpoch)
        self._number: int | None = None

    def append(self, part: RunData) -> None:
        """Store the facts and the new rows of this writer's one fit."""
        with self._visit() as (document, files):
            entries = document["fits"]
            if self._number is None:
                # A `save` may have come before the first append.
                known = (_numbers_of(fit, None, entries, unfinished=True) for fit in part.fits)
                self._number = min(set().union(*known), default=self._next_number(entries))
            self._store([(self._number, fit, None) for fit in part.fits], part, document, files)

    def save(self, data: RunData) -> None:
        """Store what the folder lacks of these fits."""
        with self._visit() as (document, files):
            entries, free = document["fits"], self._next_number(document["fits"])
            placed: list[tuple[int, Fit, str | None]] = []
            for own_number in data.numbers:
                ranks = [(fit, _digest(data, fit)) for fit in data.ranks(own_number)]
                known = set().union(*(_numbers_of(fit, digest, entries) for fit, digest in ranks))
                number = min(known - {taken for taken, _, _ in placed}, default=max(free, own_number))
                free = max(free, number + 1)
                placed += [(number, fit, digest) for fit, digest in ranks]
            self._store(placed, data, document, files)

    @contextmanager
    def _visit(self) -> Iterator[tuple[dict[str, Any], list[BinaryIO]]]:
        first = self._number is None
        if first:
            if self._folder.exists() and not self._folder.is_dir():
                raise refusal(self._folder, "this is a file, not a folder: for a flat file, end the name in .csv")
            self._folder.mkdir(parents=True, exist_ok=True)
            self._refuse_foreign()
        with ExitStack() as stack:
            steps = stack.enter_context(self._steps.open(create=not self._manifest.exists()))
            stack.enter_context(locked(steps))
            new = first and not self._manifest.exists()
            document = manifest.empty_manifest() if new else manifest.read_manifest(self._manifest)
            if first:
                manifest.decoded_fits(self._manifest, document)
            samples = stack.enter_context(self._samples.open(create=new))
            files = [steps, samples, stack.enter_context(self._epochs.open(create=True))]
            interrupted = not all(entry.get("finished") for entry in document["fits"])
            for table, file in zip(self._tables, files, strict=True):
                table.catch_up(file, interrupted=interrupted)
            yield document, files

    def _refuse_foreign(self) -> None:
        """Before any file is made. Bare headers are what another writer leaves while it starts the folder."""
        filled = [table.path.name for table in self._tables if not _holds_at_most_header(table)]
        if self._manifest.exists():
            manifest.read_manifest(self._manifest)
        elif filled:
            raise refusal(self._folder, f"not a run folder, and its {filled[0]} is in the way: write to another path")

    def _next_number(self, entries: list[_Entry]) -> int:
        keys = [key for table in self._tables for key in table.stored] + [_key(entry) for entry in entries]
        return 1 + max((number for number, _ in keys), default=-1)

    def _store(
        self, placed: list[tuple[int, Fit, str | None]], data: RunData, document: dict[str, Any], files: list[BinaryIO]
    ) -> None:
        entries = {_key(entry): entry for entry in document["fits"]}
        new = {(n, fit.rank): _entry(n, fit, digest) for n, fit, digest in placed if (n, fit.rank) not in entries}
        if new:  # Rows never precede their fit's entry, and a fit is never called finished before its rows.
            entries |= {key: entry | {"finished": False} for key, entry in new.items()}
            manifest.write_manifest(self._manifest, document | {"fits": list(entries.values())})
        for number, fit, digest in placed:
            key = number, fit.rank
            steps, samples = data.rows(fit)
            epochs = self._open_epochs[key].ended_by(steps, last=fit.finished or fit.failure is not None)
            for table, file, rows in zip(self._tables, files, (steps, samples, epochs), strict=True):
                table.add(file, *key, rows)
            stale = self._steps.is_ahead(*key) or (entries[key].get("finished") and not fit.finished)
            if not stale:
                entries[key] = {**_unknown_keys(entries[key]), **_entry(number, fit, digest)}
        manifest.write_manifest(self._manifest, document | {"fits": list(entries.values())})


def _holds_at_most_header(table: GrowingTable) -> bool:
    if not table.path.is_file():
        return not table.path.exists()
    header = header_line(table.columns)
    with table.path.open("rb") as file:
        return header.startswith(file.read(len(header) + 1))


def _key(entry: _Entry) -> tuple[int, int]:
    return int(entry.get("fit", 0)), int(entry.get("rank", 0))


def _entry(number: int, fit: Fit, digest: str | None) -> _Entry:
    entry: _Entry = manifest.encoded(replace(fit, fit=number))
    return entry | {"digest": digest} if digest else entry


def _unknown_keys(entry: _Entry) -> _Entry:
    return {key: value for key, value in entry.items() if key not in Fit.__dataclass_fields__}


def _numbers_of(fit: Fit, digest: str | None, entries: list[_Entry], *, unfinished: bool = False) -> set[int]:
    """The numbers under which the folder holds this fit."""
    if fit.started is None and digest is None:
        return set()
    return {
        _key(entry)[0]
        for entry in entries
        if (entry.get("callback"), entry.get("started"), _key(entry)[1]) == (fit.callback, fit.started, fit.rank)
        and entry.get("digest") == digest
        and not (unfinished and entry.get("finished"))
    }


def _digest(data: RunData, fit: Fit) -> str | None:
    """A fit from a flat CSV or a log has no callback, and maybe no start, so its rows identify it."""
    if fit.started is not None and fit.source != "nvidia-smi":
        return None
    hashes = (pd.util.hash_pandas_object(rows.drop(columns="fit"), index=False) for rows in data.rows(fit))
    return hashlib.sha256(b"".join(rows.to_numpy().tobytes() for rows in hashes)).hexdigest()[:16]

"""Writes runs: whole, or a piece at a time as training goes."""

from __future__ import annotations

import os
from collections import deque
from pathlib import Path

from gpu_callbacks.model.errors import InputError
from gpu_callbacks.model.tables import RunData
from gpu_callbacks.storage.details import written_by_out
from gpu_callbacks.storage.files import LOCK_PATIENCE_S, LockHeldError, is_flat, open_text, refusal
from gpu_callbacks.storage.flat import FlatWriter, replace_flat
from gpu_callbacks.storage.flat_reader import flat_layout, read_flat
from gpu_callbacks.storage.folder import FolderWriter
from gpu_callbacks.storage.growing import Part
from gpu_callbacks.storage.identity import identity_in
from gpu_callbacks.storage.manifest import refuse_part_of_a_folder
from gpu_callbacks.storage.sheet import open_sheet


class FitWriter:
    """Writes one fit as it runs, under the next free number. No file is touched before the first `append`."""

    def __init__(self, path: Path) -> None:
        target = _expanded(path).absolute()  # Training code may change the working directory.
        self._writer = FlatWriter(target) if is_flat(target) else FolderWriter(target)
        self._unwritten: deque[Part] = deque()

    def append(self, part: Part) -> None:
        """While another process holds the lock, rows are kept for the next call. Only an ended fit waits for the lock.

        Once this has raised OSError or InputError, do not call it again.
        """
        has_ended = any(fit.ended for fit in part.fits)
        self._unwritten.append(part)
        try:
            while self._unwritten:
                self._writer.append(self._unwritten[0], LOCK_PATIENCE_S if has_ended else 0)
                self._unwritten.popleft()
        except LockHeldError:
            if has_ended:
                raise


def open_writer(path: Path) -> FitWriter:
    return FitWriter(path)


def write_folder(data: RunData, folder: Path) -> Path:
    """Write a run folder. One that exists gains the fits and rows that it lacks."""
    FolderWriter(_expanded(folder)).save(data)
    return _expanded(folder)


def write_csv(data: RunData, path: Path) -> Path:
    """Write or replace one flat file. A file that `out=` wrote is not replaced: it gains the fits that it lacks."""
    target = Path(os.path.realpath(_expanded(path)))
    if target.exists() and not target.is_file():
        raise refusal(path, "this is a folder or a device: give the name of a file")
    refuse_part_of_a_folder(target)
    if _is_an_out_file(target):
        _add_missing_fits(data, target)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        replace_flat(data, target)
    return _expanded(path)


def _is_an_out_file(path: Path) -> bool:
    try:
        with open_text(path, limit_mib=None) as file:
            return any(map(written_by_out, file))
    except (FileNotFoundError, InputError):
        return False


def _add_missing_fits(data: RunData, path: Path) -> None:
    with open_sheet(path) as sheet:
        stored = read_flat(sheet, sheet.require_header(flat_layout))
    begun = {identity_in(stored, fit) for fit in stored.fits}
    ended = {identity_in(stored, fit) for fit in stored.fits if fit.ended}
    for number in data.numbers:
        ranks = data.ranks(number)
        # A running fit's own writer will add its other rows. An ended fit that the file has only in part is added anew.
        if identity_in(data, ranks[0]) not in (ended if ranks[0].ended else begun):
            FlatWriter(path).append(RunData(ranks, data.steps, data.samples), LOCK_PATIENCE_S, last=True)


def _expanded(path: Path) -> Path:
    """`Path.expanduser` would raise for a name such as ~old.csv."""
    return Path(os.path.expanduser(path))

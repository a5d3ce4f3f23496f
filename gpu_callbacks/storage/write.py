"""Writes runs: whole, or a piece at a time as training goes."""

from __future__ import annotations

import os
import uuid
from pathlib import Path
from typing import Protocol

from gpu_callbacks.model.tables import STEP_COLUMNS, RunData
from gpu_callbacks.storage.files import locked, refusal, replacing
from gpu_callbacks.storage.folder import FolderWriter
from gpu_callbacks.storage.growing import GrowingTable, header_line, write_rows
from gpu_callbacks.storage.manifest import FOLDER_FILES, MANIFEST


class Writer(Protocol):
    def append(self, part: RunData) -> None:
        """Store the fit's current facts and its new rows. Raises OSError or InputError; do not call again then."""


def open_writer(path: Path) -> Writer:
    """A writer for one fit, which it gives the next free number. No file is touched before the first `append`."""
    target = _expanded(path).absolute()  # Training code may change the working directory.
    return _FlatWriter(target) if target.name.lower().endswith(".csv") else FolderWriter(target)


def write_folder(data: RunData, folder: Path) -> Path:
    """Write a run folder. One that exists gains the fits and rows that it lacks."""
    FolderWriter(_expanded(folder)).save(data)
    return _expanded(folder)


def write_csv(data: RunData, path: Path) -> Path:
    """Write or replace one flat file, a row per step."""
    target = Path(os.path.realpath(_expanded(path)))
    if target.exists() and not target.is_file():
        raise refusal(path, "this is a folder or a device: give the name of a file")
    _refuse_part_of_a_folder(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target, f".{uuid.uuid4().hex}.tmp") as file:
        file.write(header_line(STEP_COLUMNS))
        write_rows(file, STEP_COLUMNS, data.steps)
    return _expanded(path)


class _FlatWriter:
    def __init__(self, path: Path) -> None:
        self._table = GrowingTable(path, STEP_COLUMNS)
        self._started = False
        self._number: int | None = None

    def append(self, part: RunData) -> None:
        if not self._started:
            _refuse_part_of_a_folder(self._table.path)
            self._table.path.parent.mkdir(parents=True, exist_ok=True)
            self._started = True
        with self._table.open(create=True) as file, locked(file):
            self._table.catch_up(file)
            if part.steps.empty:
                return  # Only a row can claim a number here.
            if self._number is None:
                self._number = 1 + max((number for number, _ in self._table.stored), default=-1)
            for rank in part.steps["rank"].unique():
                self._table.add(file, self._number, int(rank), part.steps[part.steps["rank"] == rank])


def _expanded(path: Path) -> Path:
    return Path(os.path.expanduser(path))


def _refuse_part_of_a_folder(path: Path) -> None:
    if path.name.lower() in FOLDER_FILES and path.with_name(MANIFEST).exists() and path.exists():
        raise refusal(path, "this file is part of a run folder: choose another name")

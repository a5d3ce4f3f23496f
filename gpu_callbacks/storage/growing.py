"""A CSV file that only grows, and that other writers may add to between our own writes."""

from __future__ import annotations

import codecs
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from math import isfinite
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpu_callbacks.model.epochs import Arrays
from gpu_callbacks.model.facts import Fit
from gpu_callbacks.model.tables import FLOAT, TEXT
from gpu_callbacks.storage.cells import escaped, looks_cut
from gpu_callbacks.storage.files import FileCache, refusal, sync
from gpu_callbacks.storage.manifest import FitAndRank
from gpu_callbacks.storage.sheet import RECENT_ROWS

_BLOCK_ROWS = 10_000  # formatted at once, which is a few MB of text
_FEW_ROWS = 200  # up to here, formatting each value is quicker than finding the distinct ones first
_REMEMBERED_BYTES = 512  # of the file's end: a few rows, which another file would not have in the same place
_TAIL_BYTES = 2**16  # read to compare a last line with those above it: room for two rows with full `details` cells
_ELSEWHERE = "so nothing was added: write to another path"


class Part(Protocol):
    """Fits, each with some of its rows. A `RunData` is one."""

    @property
    def fits(self) -> list[Fit]: ...

    def arrays(self, fit: Fit) -> tuple[Arrays, Arrays]:
        """The steps and the samples."""


def header_line(columns: Mapping[str, str]) -> bytes:
    return ",".join(columns).encode() + b"\n"


def write_rows(file: BinaryIO, columns: Mapping[str, str], rows: Arrays) -> None:
    """Text is escaped and never quoted, so each row is one line, and a row that was cut short can be recognised."""
    for start in range(0, len(rows["fit"]), _BLOCK_ROWS):
        texts = [_texts(rows[name][start : start + _BLOCK_ROWS], kind) for name, kind in columns.items()]
        file.write("".join([",".join(row) + "\n" for row in zip(*texts, strict=True)]).encode())


def _texts(column: NDArray[Any], kind: str) -> list[str]:
    """In a long column each distinct value is formatted once, which is several times faster than `to_csv`."""
    if len(column) <= _FEW_ROWS:
        return _formatted(column.tolist(), kind)
    codes, values = pd.factorize(column)
    texts = [*_formatted(values.tolist(), kind), ""]  # An unknown value has the code -1.
    return [texts[code] for code in codes.tolist()]


def _formatted(values: list[Any], kind: str) -> list[str]:
    if kind == TEXT:
        return [escaped(value) if isinstance(value, str) else "" for value in values]
    convert = float if kind == FLOAT else int
    return [repr(convert(value)) if isfinite(value) else "" for value in values]


@dataclass
class _Seen:
    """What the file held when it was last read or written."""

    rows: Counter[FitAndRank] = field(default_factory=Counter)
    size: int = 0
    last_bytes: bytes = b""

    def copy(self) -> _Seen:
        return replace(self, rows=self.rows.copy())


_seen_by_earlier_fits: FileCache[_Seen] = FileCache()


class GrowingTable:
    """Within `open`, and under a lock: first `catch_up`, then `add`."""

    _file: BinaryIO

    def __init__(self, path: Path, columns: Mapping[str, str]) -> None:
        self.path = path
        self._columns = columns
        self._header = header_line(columns)
        self._seen = _Seen()
        self._offered: Counter[FitAndRank] = Counter()  # the rows that `add` has been given

    @contextmanager
    def open(self, *, create: bool) -> Iterator[BinaryIO]:
        if not self.path.is_file():
            if self.path.exists():
                raise refusal(self.path, "not a regular file")
            if self._seen.size:
                raise refusal(self.path, "it was removed while the fit was being written")
        extra = os.O_CREAT if create and not self._seen.size else 0
        with open(self.path, "r+b", opener=lambda name, flags: os.open(name, flags | extra, 0o666)) as self._file:
            yield self._file

    def holds_at_most_its_header(self) -> bool:
        if not self.path.is_file():
            return not self.path.exists()
        if self.path.stat().st_size > len(self._header):
            return False
        return self._header.startswith(self.path.read_bytes())

    def starts_with_its_header(self) -> bool:
        """Also after an editor on Windows has saved it."""
        self._file.seek(0)
        line = self._file.readline(2 * len(self._header))
        return line.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n") == self._header

    def next_number(self) -> int:
        return 1 + max((number for number, _ in self._seen.rows), default=-1)

    def has_more_than_was_offered(self, key: FitAndRank) -> bool:
        return self._seen.rows[key] > self._offered[key]

    def catch_up(self, *, interrupted: bool = False) -> None:
        """Count the rows added since we last had the file open, and leave the file ending in a whole line."""
        file = self._file
        if not self._seen.size and (earlier := _seen_by_earlier_fits.get(self.path, os.fstat(file.fileno()))):
            self._seen = earlier.copy() if self.starts_with_its_header() else _Seen()
        file.seek(self._seen.size - len(self._seen.last_bytes))
        if file.read(len(self._seen.last_bytes)) != self._seen.last_bytes:
            raise refusal(self.path, "it was changed or replaced while the fit was being written")
        if not self._seen.size:
            self._pass_or_write_header()
        names = list(self._columns)
        fit, rank, commas = names.index("fit"), names.index("rank"), len(names) - 1
        for line in file:
            if not line.endswith(b"\n") and not self._keep_unended(line, interrupted):
                break
            row = line.split(b",", rank + 1)
            if line.count(b",") == commas and row[fit].isdigit() and row[rank].isdigit() and b'"' not in line:
                self._seen.rows[int(row[fit]), int(row[rank])] += 1
            elif line.strip(b", \r\n"):
                raise refusal(self.path, f"a spreadsheet or an editor has changed its rows, {_ELSEWHERE}")
        self._remember_end()

    def add(self, key: FitAndRank, rows: Arrays) -> None:
        """Append a fit's next rows. Those that a `save` during the fit has already stored are skipped."""
        count, already_stored = len(rows["fit"]), max(self._seen.rows[key] - self._offered[key], 0)
        self._offered[key] += count
        if count <= already_stored:
            return
        numbered = rows | {"fit": np.full(count, key[0])}
        self._file.seek(0, os.SEEK_END)
        write_rows(self._file, self._columns, {name: column[already_stored:] for name, column in numbered.items()})
        sync(self._file)
        self._seen.rows[key] += count - already_stored
        self._remember_end()

    def _pass_or_write_header(self) -> None:
        if self.starts_with_its_header():
            return
        self._file.seek(0)
        if not self._header.startswith(self._file.read(len(self._header) + 1)):
            raise refusal(self.path, f"another program, release or a spreadsheet wrote its header, {_ELSEWHERE}")
        self._file.seek(0)
        self._file.write(self._header)
        sync(self._file)

    def _keep_unended(self, line: bytes, interrupted: bool) -> bool:
        """End the last line if it is whole, else remove it. Returns whether it stays."""
        file = self._file
        start = file.seek(0, os.SEEK_END) - len(line)
        window = file.seek(max(start - _TAIL_BYTES, 0))
        above = file.read(start - window).splitlines()[1:][-RECENT_ROWS:]
        last, *earlier = (row.rpartition(b",")[2].decode(errors="replace") for row in (line, *above))
        if b"\r" in line.rstrip():
            raise refusal(self.path, f"a spreadsheet or an editor has changed its line ends, {_ELSEWHERE}")
        if interrupted or line.count(b",") < len(self._columns) - 1 or looks_cut(last, earlier):
            file.truncate(start)
            file.flush()
            return False
        file.seek(0, os.SEEK_END)
        file.write(b"\n")
        file.flush()
        return True

    def _remember_end(self) -> None:
        size = self._file.seek(0, os.SEEK_END)
        if size != self._seen.size:
            self._file.seek(max(size - _REMEMBERED_BYTES, 0))
            self._seen.size, self._seen.last_bytes = size, self._file.read()
            _seen_by_earlier_fits.put(self.path, os.fstat(self._file.fileno()), self._seen.copy())

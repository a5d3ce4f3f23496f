"""A CSV file that only grows, and that other writers may add to between our visits."""

from __future__ import annotations

import codecs
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd

from gpu_callbacks.model.tables import FLOAT, TEXT
from gpu_callbacks.storage.cells import escaped, looks_cut
from gpu_callbacks.storage.files import refusal, sync
from gpu_callbacks.storage.sheet import RECENT_ROWS

_BLOCK_ROWS = 10_000
_ELSEWHERE = "so nothing was added: write to another path"


def header_line(columns: Mapping[str, str]) -> bytes:
    return ",".join(columns).encode() + b"\n"


def write_rows(file: BinaryIO, columns: Mapping[str, str], rows: pd.DataFrame) -> None:
    """No cell needs quotes, so a row is always one line and a cut one can be told from the rest."""
    for start in range(0, len(rows), _BLOCK_ROWS):
        block = rows.iloc[start : start + _BLOCK_ROWS]
        texts = [_texts(block[name], kind) for name, kind in columns.items()]
        file.write("".join([",".join(row) + "\n" for row in zip(*texts, strict=True)]).encode())


def _texts(column: pd.Series[float], kind: str) -> list[str]:
    """Each distinct value is formatted once, which is several times faster than `to_csv`."""
    codes, values = pd.factorize(column.to_numpy(object if kind == TEXT else float, na_value=np.nan))
    if kind == TEXT:
        texts = [escaped(str(value)) for value in values]
    else:
        texts = ["" if abs(v) == np.inf else repr(v if kind == FLOAT else int(v)) for v in values.tolist()]
    return list(np.array([*texts, ""], object)[codes])


class GrowingTable:
    def __init__(self, path: Path, columns: Mapping[str, str]) -> None:
        self.path = path
        self.columns = columns
        self.stored: Counter[tuple[int, int]] = Counter()  # rows, by fit and rank
        self._offered: Counter[tuple[int, int]] = Counter()
        self._end = 0
        self._last_bytes = b""

    @contextmanager
    def open(self, *, create: bool) -> Iterator[BinaryIO]:
        if self._end and not self.path.exists():
            raise refusal(self.path, "it was removed while the fit was being written")
        if self.path.exists() and not self.path.is_file():
            raise refusal(self.path, "not a regular file")
        extra = os.O_CREAT if create and not self._end else 0
        with open(self.path, "r+b", opener=lambda name, flags: os.open(name, flags | extra, 0o666)) as file:
            yield file

    def catch_up(self, file: BinaryIO, *, interrupted: bool = False) -> None:
        """Count the rows added since the last visit, and leave the file ending in a whole line."""
        file.seek(self._end - len(self._last_bytes))
        if file.read(len(self._last_bytes)) != self._last_bytes:
            raise refusal(self.path, "it was changed or replaced while the fit was being written")
        if not self._end:
            self._start(file)
        names = list(self.columns)
        fit, rank, commas = names.index("fit"), names.index("rank"), len(names) - 1
        for line in file:
            if not line.endswith(b"\n") and not self._mend(file, line, interrupted):
                break
            row = line.split(b",", rank + 1)
            if line.count(b",") == commas and row[fit].isdigit() and row[rank].isdigit() and b'"' not in line:
                self.stored[int(row[fit]), int(row[rank])] += 1
            elif line.strip(b", \r\n"):
                raise refusal(self.path, f"a spreadsheet or an editor has changed its rows, {_ELSEWHERE}")
        self._mark_end(file)

    def add(self, file: BinaryIO, number: int, rank: int, rows: pd.DataFrame) -> None:
        """Append the rows that follow those offered before, less any that a `save` has already stored."""
        key = number, rank
        fresh = rows.iloc[max(self.stored[key] - self._offered[key], 0) :]
        self._offered[key] += len(rows)
        if len(fresh):
            file.seek(0, os.SEEK_END)
            write_rows(file, self.columns, fresh.assign(fit=number))
            sync(file)
            self.stored[key] += len(fresh)
            self._mark_end(file)

    def is_ahead(self, number: int, rank: int) -> bool:
        return self.stored[number, rank] > self._offered[number, rank]

    def _start(self, file: BinaryIO) -> None:
        header = header_line(self.columns)
        line = file.readline(2 * len(header))
        if line != header and header.startswith(line):
            file.seek(0)
            file.write(header)
            sync(file)
        elif line.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n") != header:
            raise refusal(self.path, f"another program, release or a spreadsheet wrote its header, {_ELSEWHERE}")

    def _mend(self, file: BinaryIO, line: bytes, interrupted: bool) -> bool:
        """End the last line if it is whole, else remove it. Returns whether it stays."""
        start = file.seek(0, os.SEEK_END) - len(line)
        window = file.seek(max(start - 2**16, 0))
        above = file.read(start - window).splitlines()[1:][-RECENT_ROWS:]
        last, *earlier = (row.rpartition(b",")[2].decode(errors="replace") for row in (line, *above))
        if b"\r" in line.rstrip():
            raise refusal(self.path, f"a spreadsheet or an editor has changed its line ends, {_ELSEWHERE}")
        if interrupted or line.count(b",") < len(self.columns) - 1 or looks_cut(last, earlier):
            file.truncate(start)
            file.flush()
            return False
        file.seek(0, os.SEEK_END)
        file.write(b"\n")
        file.flush()
        return True

    def _mark_end(self, file: BinaryIO) -> None:
        self._end = file.seek(0, os.SEEK_END)
        file.seek(max(self._end - 512, 0))
        self._last_bytes = file.read()

"""One table in a text file, as a program wrote it or as a spreadsheet or an editor left it."""

from __future__ import annotations

import csv
import io
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd

from gpu_callbacks.model.errors import InputError
from gpu_callbacks.storage import cells
from gpu_callbacks.storage.files import excerpt, open_text, refusal

MAX_TABLE_MIB = 2048  # about ten million steps, which take several times this much RAM to load
MAX_LINE_CHARS = 100_000  # three times our longest row, which has a full `details` cell
MAX_COLUMNS = 1000  # a chart of many runs has hundreds. A line with more is not a header
HEADER_WITHIN_LINES = 50  # room for title rows, or a job's banner
RECENT_ROWS = 32  # that a last line is compared with, to tell if it was cut: a log's rows repeat with its 8 or 16 GPUs
_BLOCK_ROWS = 20_000  # parsed at once, which is a few MB of text
_ROWS_FOR_DECIMAL_MARK = 500  # enough to meet a number that can be read in only one way
_SEPARATORS = (",", ";", "\t", " ")
_UNITLESS = ("-", "idx", "hh:mm:ss", "yyyymmdd")
# pandas reports a lack of memory as a parser error. It is given text in memory, so a failed read has no other cause.
_OUT_OF_MEMORY = re.compile("out of memory|on source failed|Unknown error in IO callback")
_REMARK = re.compile(r"#(?!N/A|[A-Z/0]+[!?]|##+$)|```|\x1a|\^C$")  # A spreadsheet's #REF! or #### is no remark.


@dataclass(frozen=True)
class Column:
    position: int
    units: cells.Units | None = None  # None: text
    factor: float = 1


Layout = Mapping[str, Column]
Recogniser = Callable[[list[str]], Layout | None]


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    names: list[str]
    layout: Layout
    recognise: Recogniser

    @property
    def cell_separator(self) -> str:
        """Where spaces separate the cells, they are replaced by commas before parsing."""
        return "," if self.separator == " " else self.separator


@contextmanager
def open_sheet(path: Path, *, interrupted: bool = False) -> Iterator[Sheet]:
    """If the writer is known to have been `interrupted`, a last line without a line end is always dropped."""
    with open_text(path, MAX_TABLE_MIB) as file:
        try:
            yield Sheet(path, file, interrupted)
        except (csv.Error, pd.errors.ParserError) as error:
            if _OUT_OF_MEMORY.search(str(error)):
                raise MemoryError from None
            raise refusal(path, f"a quote is left open, or the file is damaged ({excerpt(error)})") from None


class Sheet:
    def __init__(self, path: Path, file: TextIO, interrupted: bool) -> None:
        self.path = path
        self.interrupted = interrupted
        self._rest = iter(partial(file.readline, MAX_LINE_CHARS), "")
        self.head = list(islice(self._rest, HEADER_WITHIN_LINES))
        self.header_lines: list[int] = []
        if not any(line.strip() for line in self.head):
            raise refusal(path, "the file is empty")

    def error(self, line: object, cause: str) -> InputError:
        return refusal(self.path, f"line {line}: {cause}")

    def lines(self) -> Iterator[str]:
        """The whole file, which can be read once."""
        return chain(self.head, self._rest)

    def find_header(self, recognise: Recogniser) -> Header | None:
        """The last header before the data: users often write their own above that of nvidia-smi."""
        found = None
        for number, line in enumerate(self.head, 1):
            if found and any(_is_data(_split(line, separator)) for separator in _SEPARATORS):
                break
            for separator in _SEPARATORS:
                names = _trimmed(_split(line, separator))
                if len(names) > MAX_COLUMNS or (separator == " " and not line.lstrip().startswith("#")):
                    continue
                if layout := recognise(names):
                    if not found or len(names) >= len(found.names):
                        found = Header(number, separator, names, layout, recognise)
                    break
        return found

    def require_header(self, recognise: Recogniser) -> Header:
        if not (header := self.find_header(recognise)):
            raise refusal(self.path, "the header is missing, or this is another program's file")
        return header

    def read(self, header: Header) -> pd.DataFrame:
        """The layout's columns, as floats or text, indexed by line number."""
        rows = iter(_DataRows(self, header))
        separator = header.cell_separator
        block = list(islice(rows, _BLOCK_ROWS))
        numeric = [column.position for column in header.layout.values() if column.units is not None]
        first = (_split(line, separator) for _, line in block[:_ROWS_FOR_DECIMAL_MARK])
        mark = cells.decimal_mark({row[at] for row in first for at in numeric if at < len(row)}, separator)
        parts: dict[str, list[Any]] = {name: [] for name in header.layout}
        numbers = []
        while block:
            frame = self._parse(block, header, separator, mark)
            numbers.append(frame.index.to_numpy())
            for name, column in header.layout.items():
                parts[name].append(self._values(frame[column.position], header, column, mark))
            block = list(islice(rows, _BLOCK_ROWS))
        if not numbers:
            return pd.DataFrame({name: np.empty(0) for name in header.layout})
        index = pd.Index(np.concatenate(numbers))
        joined = ((name, np.concatenate(parts.pop(name))) for name in header.layout)
        return pd.DataFrame({name: pd.Series(data, index, data.dtype, copy=False) for name, data in joined}, copy=False)

    def _parse(self, block: list[tuple[int, str]], header: Header, separator: str, mark: str | None) -> pd.DataFrame:
        text = "".join([line for _, line in block])
        if "\0" in text:
            raise self.error(next(number for number, line in block if "\0" in line), "binary data among the text")
        columns = header.layout.values()
        frame = pd.read_csv(
            io.BytesIO(text.encode()),
            sep=separator,
            header=None,
            usecols=sorted({column.position for column in columns}),
            dtype={c.position: object for c in columns if c.units is None or mark is None or mark == separator},
            decimal="," if mark == "," and separator != "," else ".",
            na_values=[""],
            keep_default_na=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
        )
        return frame.set_axis(np.array([number for number, _ in block]))

    def _values(self, raw: pd.Series[Any], header: Header, column: Column, mark: str | None) -> np.ndarray[Any, Any]:
        if column.units is not None and raw.dtype.kind in "iuf" and not np.isinf(raw.to_numpy()).any():
            return np.asarray(raw * column.factor, float)
        codes, distinct = pd.factorize(raw.to_numpy(object))
        if column.units is None:
            return np.array([*map(cells.unescaped, distinct), np.nan], object)[codes]
        numbers = []
        for code, cell in enumerate(distinct):
            try:
                numbers.append(cells.number(str(cell), column.units, mark, column.factor))
            except ValueError as error:
                line, name = raw.index[codes == code][0], header.names[column.position]
                raise self.error(line, f"{excerpt(cell)} under {excerpt(name)} {error}") from None
        return np.array([*numbers, np.nan])[codes]


class _DataRows:
    """Picks out the lines that are rows of the table, each with the header's number of cells.

    A log also holds repeated headers, remarks and a line that was cut. pandas would pad a short row without a word.
    """

    def __init__(self, sheet: Sheet, header: Header) -> None:
        self._sheet, self._header = sheet, header
        self._separator, self._width = header.cell_separator, len(header.names)
        self._lines = islice(enumerate(sheet.lines(), 1), header.line, None)
        self._recent: deque[str] = deque(maxlen=RECENT_ROWS)
        self._short_row: InputError | None = None  # It is raised if a row follows, since only the last may be cut.
        sheet.header_lines = [header.line]

    def __iter__(self) -> Iterator[tuple[int, str]]:
        """Each with its line number."""
        for number, line in self._lines:
            if self._header.separator == " ":
                line = _with_commas(line)
            is_plain = line[:1].isdigit() and line[-1] == "\n" and '"' not in line
            if self._short_row or not is_plain or line.count(self._separator) != self._width - 1:
                if not (row := self._checked_row(number, line)):
                    continue
                csv.writer(text := io.StringIO(), delimiter=self._separator, lineterminator="\n").writerow(row)
                line = text.getvalue()
            self._recent.append(line)
            yield number, line
        if self._short_row and not self._recent and not self._sheet.interrupted:
            raise self._short_row

    def _checked_row(self, number: int, line: str) -> list[str] | None:
        """None if the line is to be left out."""
        row = self._cells(number, line)
        if self._is_filler(number, row):
            return None
        if self._short_row:
            raise self._short_row
        miscounted = f"{len(row)} cells where the header has {self._width}: {excerpt(line)}"
        if len(_trimmed(row)) > self._width:
            raise self._sheet.error(number, miscounted)
        if len(row) < self._width:
            self._short_row = self._sheet.error(number, miscounted)
            return None
        return None if self._is_cut(line, row) else row[: self._width]

    def _cells(self, number: int, line: str) -> list[str]:
        """A quoted cell may continue in the following lines."""
        if len(line) >= MAX_LINE_CHARS and not line.endswith("\0"):
            raise self._sheet.error(number, f"longer than the limit of {MAX_LINE_CHARS} characters")
        lines = chain([line.replace("\0", "\N{REPLACEMENT CHARACTER}")], (more for _, more in self._lines))
        row = next(csv.reader(lines, delimiter=self._separator, skipinitialspace=True), [])
        if any(self._separator in cell and "\n" in cell for cell in row):
            raise self._sheet.error(number, "a quote is left open")
        return row

    def _is_filler(self, number: int, row: list[str]) -> bool:
        """The header again, an empty row, a remark, or the units under a header."""
        header, header_lines = self._header, self._sheet.header_lines
        filled = [cell for cell in map(str.strip, row) if cell]
        if _is_data(filled):
            return False
        names = _trimmed([cell.lstrip("\ufeff") for cell in row])
        if layout := header.layout if names == header.names else header.recognise(names):
            if layout != header.layout:
                raise self._sheet.error(number, "a second header with other columns: split the file there")
            header_lines.append(number)
            return True
        if not filled or _REMARK.match(filled[0]):
            return True
        under_header = number == header_lines[-1] + 1
        return under_header and all(cells.is_unit(cell) or cell.lower() in _UNITLESS for cell in filled)

    def _is_cut(self, line: str, row: list[str]) -> bool:
        if line.endswith("\n"):
            return False
        if self._sheet.interrupted or "\0" in line or line.count('"') % 2:
            return True
        above = [_split(earlier, self._separator) for earlier in self._recent]
        as_wide = all(len(other) == len(row) for other in above)
        return as_wide and cells.looks_cut(row[-1], [other[-1] for other in above])


def _with_commas(line: str) -> str:
    """A line of `nvidia-smi dmon`, whose cells are separated by spaces."""
    if not line.endswith("\n"):
        return ",".join(line.split())
    return ",".join(_split(line, " ")) + "\n"


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        names = line.split()
        return [f"#{names[1]}", *names[2:]] if names[:1] == ["#"] and names[1:] else names
    return next(csv.reader([line.replace("\0", "")], delimiter=separator, skipinitialspace=True), [])


def _trimmed(row: list[str]) -> list[str]:
    stripped = [cell.strip() for cell in row]
    while stripped and not stripped[-1]:
        stripped.pop()
    return stripped


def _is_data(row: list[str]) -> bool:
    return any(cell.strip()[:1].isdigit() for cell in row) and not row[0].startswith("#")

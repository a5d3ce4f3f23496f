"""The `details` column of a flat CSV, which holds what a row per step cannot: a fit's facts and its samples.

Each write of a fit's rows adds a parcel of compressed JSON. A parcel is cut into cells that a spreadsheet can hold,
and each cell reads `WRITER.PARCEL.PIECE.BASE64`, so the order of the rows does not matter.
"""

from __future__ import annotations

import base64
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from gpu_callbacks.model.epochs import Arrays
from gpu_callbacks.model.facts import Fit
from gpu_callbacks.model.tables import MAYBE_INT, SAMPLE_COLUMNS
from gpu_callbacks.storage.cells import LARGEST_EXACT_INT
from gpu_callbacks.storage.facts import as_fit, from_json, to_json
from gpu_callbacks.storage.files import MIB

BY_OUT, BY_TO_CSV = "out", "csv"
CELL_CHARS = 30_000  # A spreadsheet's cell holds 32,767.
MAX_UNPACKED_MIB = 256  # for one fit on one rank, so that a small damaged cell cannot unpack to fill the RAM
_CELL = re.compile(rf"(?:{BY_OUT}|{BY_TO_CSV})\.(\d{{1,9}})\.(\d{{1,9}})\.([A-Za-z0-9+/=]+)")
_SAMPLED = [name for name in SAMPLE_COLUMNS if name not in ("fit", "rank")]


@dataclass
class _Parcel:
    steps: int  # the rows of the fit so far
    facts: Any = None  # None if those of an earlier parcel still stand
    samples: dict[str, list[float | None]] | None = None  # those since the parcel before, by column


@dataclass(frozen=True)
class Details:
    steps: int
    fit: Fit
    samples: Arrays  # without `fit` and `rank`


def pack(writer: str, number: int, steps: int, fit: Fit | None, samples: Arrays) -> list[str]:
    """The cells of one parcel."""
    measured = {name: samples[name] for name in _SAMPLED if np.isfinite(samples[name]).any()}
    lists = {name: np.where(np.isfinite(column), column, np.array(None)).tolist() for name, column in measured.items()}
    text = base64.b64encode(zlib.compress(to_json(_Parcel(steps, fit, lists)))).decode()
    starts = range(0, len(text), CELL_CHARS)
    return [f"{writer}.{number}.{piece}.{text[start : start + CELL_CHARS]}" for piece, start in enumerate(starts)]


def unpack(cells: Iterable[str]) -> Details:
    """From all the cells of one fit on one rank. Raises ValueError if one is missing or changed."""
    parcels, room = [], MAX_UNPACKED_MIB * MIB
    for text in _joined(cells):
        document = _decompressed(text, room)
        room -= len(document)
        try:
            parcels.append(msgspec.convert(from_json(document), _Parcel))
        except msgspec.ValidationError as error:
            raise ValueError(str(error)) from None
    facts = [parcel.facts for parcel in parcels if parcel.facts is not None]
    if not facts:
        raise ValueError("there are no facts")
    parts = [_samples_of(parcel) for parcel in parcels]
    samples = {name: np.concatenate([part[name] for part in parts]) for name in _SAMPLED}
    return Details(parcels[-1].steps, as_fit(facts[-1]), samples)


def written_by_out(line: str) -> bool:
    """Whether a line of the file has the first cell of a fit that `out=` wrote."""
    return f"{BY_OUT}.0.0." in line


def _joined(cells: Iterable[str]) -> list[str]:
    """The text of each parcel, in order."""
    pieces: defaultdict[int, dict[int, str]] = defaultdict(dict)
    for cell in cells:
        if not (match := _CELL.fullmatch(cell)):
            raise ValueError("a cell is not a piece of a parcel")
        pieces[int(match[1])][int(match[2])] = match[3]
    if sorted(pieces) != list(range(len(pieces))):
        raise ValueError("a parcel is missing")
    return ["".join(text for _, text in sorted(pieces[number].items())) for number in sorted(pieces)]


def _decompressed(text: str, most_bytes: int) -> bytes:
    """The checksum at the end of zlib's stream shows any change to a cell."""
    stream = zlib.decompressobj()
    try:
        document = stream.decompress(base64.b64decode(text), max(most_bytes, 1))
    except zlib.error as error:
        raise ValueError(str(error)) from None
    if not stream.eof:
        raise ValueError("a parcel is cut short or too large")
    return document


def _samples_of(parcel: _Parcel) -> Arrays:
    stored = parcel.samples or {}
    count = max(map(len, stored.values()), default=0)
    samples = {name: np.array(stored.get(name, [None] * count), float) for name in _SAMPLED}
    for name, column in samples.items():
        not_whole = (
            SAMPLE_COLUMNS[name] == MAYBE_INT and ((column % 1 > 0) | (np.abs(column) > LARGEST_EXACT_INT)).any()
        )
        if len(column) != count or not_whole:
            raise ValueError(f"the samples of {name} do not fit their column")
    return samples

"""Which GPU each row of an nvidia-smi log is about. Every query prints a round: one row per GPU, in order."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from gpu_callbacks.model.errors import InputError
from gpu_callbacks.storage.files import excerpt, refusal
from gpu_callbacks.storage.sheet import Sheet

MAX_GPUS = 64
MAX_UNLABELLED_GPUS = 16
_Array = np.ndarray[Any, Any]


def gpu_numbers(sheet: Sheet, log: pd.DataFrame) -> _Array:
    for label in ("index", "uuid", "bus_id", "serial"):
        if label in log and log[label].notna().any():
            return _from_labels(sheet, log[label])
    sizes = _rounds_by_time(log["time_s"].to_numpy())
    if sizes is None:
        sizes = _rounds_by_header(sheet, log)
    count = _count_by_values(sheet, log) if sizes is None else _count_of_rounds(sheet, sizes)
    numbers = np.arange(len(log)) % count
    if (log[log.columns.intersection(["name", "mem_total_mib"])].groupby(numbers).nunique() > 1).any(axis=None):
        return np.arange(len(log)) % _count_by_values(sheet, log)
    return numbers


def _from_labels(sheet: Sheet, labels: pd.Series[Any]) -> _Array:
    if labels.isna().any():
        raise sheet.error(labels.isna().idxmax(), "the row does not say which GPU it is about")
    codes, distinct = pd.factorize(labels.to_numpy(object))
    if len(distinct) > MAX_GPUS:
        raise refusal(sheet.path, f"too many GPUs: {len(distinct)}, and the limit is {MAX_GPUS}")
    indexes = pd.Series(distinct).str.extract(r"(?i)^(?:gpu|cuda)?[ :_]?([0-9]{1,3})(?:[.,]0+)?$")[0]
    if labels.name != "index" or indexes.isna().all():
        return codes
    if indexes.isna().any():
        row = int(np.argmax(codes == indexes.isna().idxmax()))
        raise sheet.error(labels.index[row], f"{excerpt(labels.iloc[row])} is not a GPU's index")
    return np.array([int(index) for index in indexes])[codes]


def _rounds_by_time(seconds: _Array) -> _Array | None:
    """The rows of a round are milliseconds apart, and rounds much further."""
    gaps = np.diff(seconds)
    if not len(gaps) or np.isnan(gaps).any() or not (gaps % 60).any():  # Whole minutes: a spreadsheet cut the seconds.
        return None
    if len(seconds) <= MAX_UNLABELLED_GPUS and gaps.max() < 0.01:
        return np.array([len(seconds)])
    pause = min(float(np.quantile(gaps, 0.95, method="higher")) / 3, 0.4)
    sizes = np.diff([0, *(np.flatnonzero(np.abs(gaps) > pause) + 1), len(seconds)])
    return sizes if 1 < np.median(sizes) <= MAX_UNLABELLED_GPUS else np.array([1])


def _rounds_by_header(sheet: Sheet, log: pd.DataFrame) -> _Array | None:
    """A shell loop prints the header again before every round."""
    sizes = np.bincount(np.searchsorted(sheet.header_lines, log.index))
    sizes = sizes[sizes > 0]
    return sizes if len(sizes) > 1 and sizes.max() <= MAX_UNLABELLED_GPUS else None


def _count_of_rounds(sheet: Sheet, sizes: _Array) -> int:
    if (sizes[:-1] != sizes[0]).any() or sizes[-1] > sizes[0]:
        raise _ambiguous(sheet)
    return int(sizes[0])


def _count_by_values(sheet: Sheet, log: pd.DataFrame) -> int:
    """A card keeps its name and size, and its memory in use does not jump to and fro with each row."""
    cards = log[log.columns.intersection(["name", "mem_total_mib"])]
    if (cards.nunique() > 1).any():
        codes = cards.groupby(list(cards), dropna=False).ngroup().to_numpy()
        for count in range(2, min(MAX_UNLABELLED_GPUS, len(log)) + 1):
            if (codes[count:] == codes[:-count]).all() and (2 * count <= len(log) or len(log) == count):
                return count
        raise _ambiguous(sheet)
    if period := _period(log, "mem_used_mib"):
        return period
    if _period(log, "gpu_util_pct"):  # One card under a regular load would look the same.
        raise _ambiguous(sheet)
    return 1


def _period(log: pd.DataFrame, column: str) -> int | None:
    if column in log:
        for count in range(2, min(MAX_UNLABELLED_GPUS, len(log) // 4) + 1):
            if log[column].diff(count).abs().mean() < log[column].diff().abs().mean() / 5:
                return count
    return None


def _ambiguous(sheet: Sheet) -> InputError:
    return refusal(sheet.path, "the rows may be of several GPUs, and nothing says which: add index to --query-gpu")

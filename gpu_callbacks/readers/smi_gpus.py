"""Which GPU each row of an nvidia-smi log is about. Every query prints a round: one row per GPU, in order."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from gpu_callbacks.model.errors import InputError
from gpu_callbacks.storage.files import excerpt, refusal
from gpu_callbacks.storage.sheet import Sheet

MAX_GPUS = 64  # no machine has more, so a column with more labels is not one of GPUs
MAX_UNLABELLED_GPUS = 16  # the most in one common server: a longer run of rows is not taken for one round
WITHIN_A_ROUND_S = 0.01  # nvidia-smi prints the rows of one round this close together
LONGEST_WITHIN_A_ROUND_S = 0.4  # even on a busy machine
USUAL_GAP_QUANTILE = 0.95  # with up to 16 GPUs, this gap is one between rounds, and not a lone pause
_Array = np.ndarray[Any, Any]


def gpu_numbers(sheet: Sheet, log: pd.DataFrame) -> tuple[_Array, str | None]:
    """The GPU of each row, and a word to the user where that is a guess."""
    for label in ("index", "uuid", "bus_id", "serial"):
        if label in log and log[label].notna().any():
            return _from_labels(sheet, log[label]), None
    rows = np.arange(len(log))
    cards = log[log.columns.intersection(["name", "mem_total_mib"])]
    sizes = _rounds_by_time(log["time_s"].to_numpy())
    if sizes is None:
        sizes = _rounds_by_header(sheet, log)
    if sizes is not None:
        numbers = rows % _count_of_rounds(sheet, sizes)
        if not (cards.groupby(numbers).nunique() > 1).any(axis=None):
            return numbers, None
    if (cards.nunique() > 1).any():
        return rows % _count_of_unlike_cards(sheet, cards), None
    if count := _period(log, "mem_used_mib"):
        return rows % count, (
            f"the log is ambiguous. Its memory repeats every {count} rows, so it is read as {count} GPUs, "
            "but one GPU can do that too: add index to --query-gpu"
        )
    if _period(log, "gpu_util_pct"):  # One card under a regular load would look the same.
        raise _ambiguous(sheet)
    return np.zeros(len(log), int), None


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
    if not len(gaps) or np.isnan(gaps).any():
        return None
    if not (gaps % 60).any() and not gaps.all():  # A spreadsheet cut the seconds, so equal times show nothing.
        return None
    if len(seconds) <= MAX_UNLABELLED_GPUS and gaps.max() < WITHIN_A_ROUND_S:
        return np.array([len(seconds)])
    pause = min(float(np.quantile(gaps, USUAL_GAP_QUANTILE, method="higher")) / 3, LONGEST_WITHIN_A_ROUND_S)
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


def _count_of_unlike_cards(sheet: Sheet, cards: pd.DataFrame) -> int:
    """A card keeps its name and size, so these repeat with each round."""
    codes = cards.groupby(list(cards), dropna=False).ngroup().to_numpy()
    for count in range(2, min(MAX_UNLABELLED_GPUS, len(cards)) + 1):
        if (codes[count:] == codes[:-count]).all() and (2 * count <= len(cards) or len(cards) == count):
            return count
    raise _ambiguous(sheet)


def _period(log: pd.DataFrame, column: str) -> int | None:
    """The fewest rows after which a value is far nearer to itself than it is to the next row's."""
    if column in log:
        for count in range(2, min(MAX_UNLABELLED_GPUS, len(log) // 4) + 1):
            if log[column].diff(count).abs().mean() < log[column].diff().abs().mean() / 5:
                return count
    return None


def _ambiguous(sheet: Sheet) -> InputError:
    return refusal(sheet.path, "the rows may be of several GPUs, and nothing says which: add index to --query-gpu")

"""Timestamps, as nvidia-smi, a shell script or a spreadsheet wrote them."""

from __future__ import annotations

import re
from contextlib import suppress

import numpy as np
import pandas as pd

from gpu_callbacks.storage.files import excerpt
from gpu_callbacks.storage.sheet import Sheet

_DAY_S = 86_400  # 24 hours
_EPOCH = pd.Timestamp(0, tz="UTC")
_SPREADSHEET_DAYS_TO_1970 = 25_569  # spreadsheets count days from the end of 1899
_SPREADSHEET_DAYS = (30_000, 80_000)  # the years 1982 to 2119
_LONGEST_GAP_DAYS = 0.01  # a quarter of an hour: numbers further apart count seconds, not days
_UNIX_S = (1e9, 4e9)  # the years 2001 to 2096
_CLOCKS = ("%H:%M:%S.%f", "%H:%M:%S", "%H:%M", "%I:%M:%S %p", "%I:%M %p")


def read_times(sheet: Sheet, stamps: pd.Series[str]) -> tuple[pd.Series[float], float | None]:
    """Seconds since the earliest row, and that row's Unix time where the log tells it. No zone means UTC."""
    text = stamps.dropna().astype(object)
    if text.empty:
        return pd.Series(np.nan, stamps.index), None
    first = text.iloc[0]
    if re.fullmatch(r"\d+([.,]\d+)?([eE][+-]?\d+)?", first):
        seconds, dated = _from_numbers(text)
    elif re.fullmatch(r"\d\d?:\d\d(:\d\d)?([.,]\d+)?", first):
        seconds, dated = _from_clock(text), False
    elif re.match(r"\d\d?[/.-]\d\d?[/.-]\d\d", first):
        seconds, dated = _from_either_order(sheet, text)
    else:
        seconds, dated = _from_dates(text), True
    unread = ~(seconds.abs() < np.inf)
    if unread.any():
        line = text.index[unread][0]
        raise sheet.error(line, f"{excerpt(text[line])} is not a time like 2025/06/13 14:27:52.195")
    return (seconds - seconds.min()).round(3).reindex(stamps.index), round(seconds.min(), 3) if dated else None


def _from_numbers(text: pd.Series[str]) -> tuple[pd.Series[float], bool]:
    numbers = pd.to_numeric(text.str.replace(",", "."), errors="coerce").astype(float)
    if _SPREADSHEET_DAYS[0] < numbers.min() < _SPREADSHEET_DAYS[1] and numbers.diff().max() < _LONGEST_GAP_DAYS:
        return (numbers - _SPREADSHEET_DAYS_TO_1970) * _DAY_S, True
    for per_second in (1, 1e3, 1e6, 1e9):
        if _UNIX_S[0] <= numbers.min() / per_second < _UNIX_S[1]:
            return numbers / per_second, True
    return numbers.where(numbers < _UNIX_S[0]), False


def _from_clock(text: pd.Series[str]) -> pd.Series[float]:
    """A time of day. Excel saves the timestamps of nvidia-smi as minutes and seconds alone: 27:52.2."""
    text = text.str.replace(",", ".")
    period = 3600 if re.fullmatch(r"\d+:\d+\.\d+", text.iloc[0]) else _DAY_S
    seconds = _parsed(text, ["%M:%S.%f"] if period == 3600 else list(_CLOCKS))
    return seconds + period * (seconds.diff() < -period / 2).cumsum()


def _from_either_order(sheet: Sheet, text: pd.Series[str]) -> tuple[pd.Series[float], bool]:
    text = text.str.replace(r"^(\d+)[.-](\d+)[.-]", r"\1/\2/", regex=True).str.replace(",", ".")
    year = "%Y" if re.match(r"\d+/\d+/\d{4}", text.iloc[0]) else "%y"
    day_first, month_first = (
        _parsed(text, [f"{order}/{year} {clock}" for clock in _CLOCKS]) for order in ("%d/%m", "%m/%d")
    )
    if day_first.isna().any() or month_first.isna().any() or day_first.equals(month_first):
        return max(day_first, month_first, key=lambda seconds: seconds.count()), True
    if np.ptp((day_first - month_first).to_numpy()) > 1:
        raise sheet.error(text.index[0], f"{excerpt(text.iloc[0])} could be day or month first: put the year first")
    return day_first, False


def _from_dates(text: pd.Series[str]) -> pd.Series[float]:
    if text.iloc[0][0].isalpha():  # The output of `date`, whose zone names are not unique.
        text = text.str.replace(r" (?![AP]M\b)[A-Z]{2,5}\b", "", regex=True)
        return _parsed(text, ["%a %b %d %H:%M:%S %Y", "%a %b %d %I:%M:%S %p %Y", "%a %d %b %Y %I:%M:%S %p"])
    text = text.where(text.str.contains(r"^\d{4}.*\d:\d", regex=True))
    return _parsed(text.str.replace("/", "-").str.replace(",", ".").str.replace("_", " "), ["ISO8601"])


def _parsed(text: pd.Series[str], formats: list[str]) -> pd.Series[float]:
    seconds = pd.Series(np.nan, text.index)
    for pattern in formats:
        with suppress(ValueError, OverflowError):
            times = pd.to_datetime(text[seconds.isna()], format=pattern, errors="coerce", utc=True)
            seconds = seconds.fillna((times - _EPOCH).dt.total_seconds())
    return seconds

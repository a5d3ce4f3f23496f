"""Reads this package's own tables: the steps of a flat CSV or a run folder, and the samples of a folder."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from gpu_callbacks.model.tables import FLOAT, INT, SAMPLE_COLUMNS, STEP_COLUMNS, TEXT
from gpu_callbacks.storage import cells
from gpu_callbacks.storage.files import excerpt
from gpu_callbacks.storage.sheet import Column, Header, Layout, Sheet

FEWEST_KNOWN_COLUMNS = 3  # another program's header may share a name or two with ours, such as epoch and step
CHECKED_TIMESTAMPS = 100  # a program that rewrites timestamps rewrites them all, so the first few show it
_STEP_ESSENTIALS = ("fit", "epoch", "step", "stage", "time_s", "data_ms", "compute_ms")
_SAMPLE_ESSENTIALS = ("fit", "time_s", "gpu", "gpu_util_pct")
_STAGES = {"train": "train", "training": "train", "valid": "valid", "validation": "valid", "val": "valid"}


def step_layout(names: list[str]) -> Layout | None:
    layout = layout_of(STEP_COLUMNS, names)
    return layout if len(layout) >= FEWEST_KNOWN_COLUMNS and {"data_ms", "compute_ms"} & layout.keys() else None


def sample_layout(names: list[str]) -> Layout | None:
    layout = layout_of(SAMPLE_COLUMNS, names)
    return layout if len(layout) >= FEWEST_KNOWN_COLUMNS else None


def read_steps(sheet: Sheet, header: Header) -> pd.DataFrame:
    return as_steps(sheet, read_step_cells(sheet, header))


def read_step_cells(sheet: Sheet, header: Header) -> pd.DataFrame:
    """Floats and text, indexed by line number."""
    frame = _read(sheet, header, STEP_COLUMNS, _STEP_ESSENTIALS)
    # A spreadsheet pads a cut last line with empty cells.
    if len(frame) > 1 and "rank" in frame and frame["rank"].iloc[-2:].isna().tolist() == [False, True]:
        return frame.iloc[:-1]
    return frame


def as_steps(sheet: Sheet, frame: pd.DataFrame) -> pd.DataFrame:
    frame = frame.copy(deep=False)
    codes, spellings = pd.factorize(frame["stage"].to_numpy(object))
    stages = np.array([*(_STAGES.get(cells.letters(stage)) for stage in spellings), None], object)[codes]
    _require(sheet, frame, "stage", pd.notna(stages), "train or valid")
    frame["stage"] = pd.Series(stages, frame.index, object)
    steps = typed(sheet, frame, STEP_COLUMNS)
    if (steps.groupby(["fit", "rank"])["time_s"].diff() < 0).any() and steps["time_s"].notna().all():
        return steps.sort_values(["fit", "rank", "time_s", "step"], ignore_index=True)  # The user sorted the file.
    return steps


def read_samples(sheet: Sheet, header: Header) -> pd.DataFrame:
    return typed(sheet, _read(sheet, header, SAMPLE_COLUMNS, _SAMPLE_ESSENTIALS), SAMPLE_COLUMNS)


def timestamps_in_utc(stamps: pd.Series[str]) -> pd.Series[str]:
    """ISO 8601 times in the form that is recorded. Other text stays as it is: no figure depends on it."""
    if all(re.fullmatch(r"[\d-]+T[\d:.]+Z", stamp) for stamp in stamps.iloc[:CHECKED_TIMESTAMPS].dropna()):
        return stamps
    times = pd.to_datetime(stamps, format="ISO8601", errors="coerce", utc=True)
    text = np.datetime_as_string(times.dt.tz_localize(None).to_numpy(), unit="ms", timezone="UTC")
    return pd.Series(text, stamps.index, object).where(times.notna(), stamps)


def layout_of(columns: Mapping[str, str], names: list[str]) -> Layout:
    known = {cells.letters(name): name for name in columns}
    layout: dict[str, Column] = {}
    for position, written in enumerate(names):
        if name := known.get(cells.letters(written.replace("%", "pct"))):
            key = f"{name} again" if name in layout else name
            layout[key] = Column(position, None if columns[name] == TEXT else cells.units_of(name))
    return layout


def _read(sheet: Sheet, header: Header, columns: Mapping[str, str], essentials: tuple[str, ...]) -> pd.DataFrame:
    if missing := [name for name in essentials if name not in header.layout]:
        raise sheet.error(header.line, f"the header lacks {', '.join(missing)}")
    frame = sheet.read(header)
    for name in columns:
        if f"{name} again" in frame and not frame[name].equals(frame[f"{name} again"]):
            raise sheet.error(header.line, f"there are two columns {name}, and they differ: remove one")
    return frame


def typed(sheet: Sheet, frame: pd.DataFrame, columns: Mapping[str, str]) -> pd.DataFrame:
    """Like `model.tables.table`, but without copies of the columns, since a file may have millions of rows."""
    series = {}
    for name, kind in columns.items():
        if name not in frame:
            values = np.full(len(frame), 0 if kind == INT else np.nan)
        else:
            values = frame[name].to_numpy()
            if kind not in (FLOAT, TEXT):
                whole = (values == np.floor(values)) & (np.abs(values) <= cells.LARGEST_EXACT_INT)
                _require(sheet, frame, name, whole if kind == INT else whole | np.isnan(values), "a whole number")
        series[name] = pd.Series(values, dtype=values.dtype, copy=False)
        if values.dtype != kind:
            series[name] = series[name].astype(pd.api.types.pandas_dtype(kind))
    result = pd.DataFrame(series, copy=False)
    if result["fit"].is_monotonic_increasing:
        return result
    return result.sort_values("fit", kind="stable", ignore_index=True)  # Fits that run at once mix their rows.


def _require(sheet: Sheet, frame: pd.DataFrame, name: str, good: np.ndarray[Any, Any], expected: str) -> None:
    if not good.all():
        row = int(np.argmin(good))
        value = frame[name].iloc[row]
        found = "empty" if pd.isna(value) else excerpt(value)
        raise sheet.error(frame.index[row], f"{name} is {found}, not {expected}")

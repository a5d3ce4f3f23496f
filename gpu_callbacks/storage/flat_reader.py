"""Reads a flat CSV. A fit gets back its facts and samples if its `details` are whole and match its rows."""

from __future__ import annotations

import zlib
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from gpu_callbacks.model.epochs import Arrays
from gpu_callbacks.model.facts import Fit, Machine
from gpu_callbacks.model.tables import SAMPLE_COLUMNS, RunData, durations, table
from gpu_callbacks.storage import details
from gpu_callbacks.storage.files import refusal
from gpu_callbacks.storage.flat import FLAT_COLUMNS
from gpu_callbacks.storage.sheet import Header, Layout, Sheet
from gpu_callbacks.storage.tables import as_steps, layout_of, read_step_cells, step_layout, timestamps_in_utc, typed

MAX_FITS = 10_000  # counting each rank. Each is read by itself, so a wrong `fit` column would take minutes
FRAMEWORKS = ("fastai", "lightning", "loop", "transformers")
ENOUGH_OF_THE_TIME = 0.9  # With more rows missing, a cost's share of the fit would come out too small.
_READING_DETAILS = "reading the column details"
_ABOUT_THE_FIT = ("fit", "rank", "device", "cores", "framework", "callback", "details", "local_ranks")


def flat_layout(names: list[str]) -> Layout | None:
    return layout_of(FLAT_COLUMNS, names) if step_layout(names) else None


def read_flat(sheet: Sheet, header: Header) -> RunData:
    cells = read_step_cells(sheet, header)
    if cells.empty:
        raise refusal(sheet.path, "there is a header but no rows")
    no_step = cells["stage"].isna() & cells["step"].isna() & cells["time_s"].isna() & cells["fit"].notna()
    steps = as_steps(sheet, cells[~no_step] if no_step.any() else cells)
    steps["timestamp"] = timestamps_in_utc(steps["timestamp"])
    groups = typed(sheet, cells, {name: FLAT_COLUMNS[name] for name in _ABOUT_THE_FIT}).groupby(["fit", "rank"])
    if groups.ngroups > MAX_FITS:
        raise refusal(sheet.path, f"too many fits and ranks: {groups.ngroups}, and the limit is {MAX_FITS}")
    world_sizes = {int(number): int(rank) + 1 for number, rank in groups.size().index}
    only_steps = RunData([], steps, table(SAMPLE_COLUMNS))
    fits, samples = [], []
    for _, rows in groups:
        fit = _from_the_columns(rows, world_sizes)
        if rows["callback"].nunique() > 1:
            raise refusal(sheet.path, f"fit {fit.fit} has the rows of several runs: give each fit its own number")
        fit, own_samples = _with_details(fit, only_steps.rows(fit)[0], rows["details"].dropna().tolist())
        fits.append(fit)
        samples += [own_samples] if own_samples else []
    joined = {name: np.concatenate([part[name] for part in samples]) for name in SAMPLE_COLUMNS} if samples else None
    return RunData(fits, steps, table(SAMPLE_COLUMNS, joined))


def _from_the_columns(rows: pd.DataFrame, world_sizes: dict[int, int]) -> Fit:
    def first(name: str) -> Any:
        return next(iter(rows[name].dropna().iloc[:1].tolist()), None)

    framework = (first("framework") or "").lower()
    return Fit(
        fit=first("fit"),
        rank=first("rank"),
        world_size=world_sizes[first("fit")],
        local_ranks=max(first("local_ranks") or 1, 1),
        source="csv",
        framework=framework if framework in FRAMEWORKS else None,
        callback=first("callback"),
        device=first("device"),
        finished=True,
        machine=Machine(cores=first("cores")),
    )


def _with_details(fit: Fit, steps: pd.DataFrame, cells: list[str]) -> tuple[Fit, Arrays]:
    """The stored facts and samples, or else `fit` with a fault that says why they are not used."""
    if not (cells or fit.framework or fit.callback):  # A table of steps alone never had details to lose.
        return replace(fit, callback=_callback_of_its_own(fit, steps)), {}
    try:
        stored = details.unpack(cells)
    except ValueError:
        return _reduced(fit, steps, "it was changed or removed, or rows that held it were"), {}
    if stored.steps != len(steps):
        return _reduced(fit, steps, f"it describes {stored.steps:,} rows, and the file has {len(steps):,}"), {}
    restored = replace(stored.fit, fit=fit.fit, rank=fit.rank)
    if restored.source in FRAMEWORKS:
        restored.source, restored.framework = "csv", restored.source
    count = len(stored.samples["time_s"])
    return restored, stored.samples | {"fit": np.full(count, fit.fit), "rank": np.full(count, fit.rank)}


def _reduced(fit: Fit, steps: pd.DataFrame, reason: str) -> Fit:
    faults = {_READING_DETAILS: f"{reason}, so this report comes from the steps alone"}
    if len(steps) > 1:
        spanned_s = steps["time_s"].iloc[-1] - steps["time_s"].iloc[0]
        if durations(steps).iloc[1:].sum() < ENOUGH_OF_THE_TIME * spanned_s:
            faults["recording steps"] = "rows are missing from the file: load it unfiltered"
    return replace(fit, callback=fit.callback or _callback_of_its_own(fit, steps), faults=faults)


def _callback_of_its_own(fit: Fit, steps: pd.DataFrame) -> str:
    """Fits of one callback are compared with each other. This fit's is not known, so it gets a unique name."""
    timings = steps[["time_s", "data_ms"]].to_numpy().tobytes()
    return f"unknown-{fit.fit}-{zlib.crc32(timings):08x}"

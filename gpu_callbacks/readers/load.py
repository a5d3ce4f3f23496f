"""Reads a run from whatever a path holds. The content decides, not the name."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

import pandas as pd

from gpu_callbacks.model.errors import InputError
from gpu_callbacks.model.facts import Fit
from gpu_callbacks.model.tables import RunData
from gpu_callbacks.readers.masking import masked_facts
from gpu_callbacks.readers.smi import lacks_header, read_smi, smi_layout
from gpu_callbacks.readers.smi_tables import read_tables
from gpu_callbacks.readers.traces.file import holds_json
from gpu_callbacks.readers.traces.run import read_trace, read_traces
from gpu_callbacks.readers.wandb import read_wandb, wandb_layout
from gpu_callbacks.storage.files import excerpt, refusal
from gpu_callbacks.storage.flat_reader import flat_layout, read_flat
from gpu_callbacks.storage.manifest import MANIFEST, SAMPLES, STEPS, read_fits
from gpu_callbacks.storage.sheet import Sheet, open_sheet
from gpu_callbacks.storage.tables import read_samples, read_steps, sample_layout, step_layout
from gpu_callbacks.storage.upgrade import upgraded

_ADD_A_HEADER = (
    "the log has no header: add a first line with the fields given to --query-gpu, in their order, such as "
    "'timestamp, index, utilization.gpu, memory.used' (for dmon, its '# gpu pwr ...' line), or log without noheader"
)


def read(path: str | os.PathLike[str]) -> RunData:
    """A run folder or its run.json, a flat CSV, traces, or a GPU log. Raises InputError for anything else."""
    if not os.fspath(path) or "\0" in os.fspath(path):
        raise InputError(f"{os.fspath(path)!r} is not a path")
    run = _read_any(Path(os.path.expanduser(path)))
    return replace(run, fits=[masked_facts(upgraded(fit)) for fit in run.fits])


def _read_any(source: Path) -> RunData:
    try:
        if source.is_dir():
            return _read_folder(source)
        if source.name.lower() == MANIFEST and source.exists():
            return _read_folder(source.parent)
        return read_trace(source) if holds_json(source) else _read_file(source)
    except MemoryError:
        raise refusal(source, "there is not enough memory to load it, which takes several times its size") from None
    except OSError as error:
        raise refusal(Path(error.filename or source), (error.strerror or str(error)).lower()) from None


def _read_folder(folder: Path) -> RunData:
    if not (folder / MANIFEST).exists():
        if traces := read_traces(folder):
            return traces
        raise refusal(folder, f"not a run folder: it has no {MANIFEST}, and no profiler trace")
    fits = read_fits(folder / MANIFEST)
    interrupted = not fits or not all(fit.finished for fit in fits)
    with open_sheet(folder / STEPS, interrupted=interrupted) as sheet:
        steps = read_steps(sheet, sheet.require_header(step_layout))
    with open_sheet(folder / SAMPLES, interrupted=interrupted) as sheet:
        samples = read_samples(sheet, sheet.require_header(sample_layout))
    unlisted = (_fits_in(steps) | _fits_in(samples)) - {(fit.fit, fit.rank) for fit in fits}
    fits += [Fit(fit=number, rank=rank) for number, rank in sorted(unlisted)]
    return RunData(sorted(fits, key=lambda fit: fit.fit), steps, samples)


def _read_file(path: Path) -> RunData:
    with open_sheet(path) as sheet:
        if header := sheet.find_header(flat_layout):
            return read_flat(sheet, header)
        if header := sheet.find_header(wandb_layout):
            return read_wandb(sheet, header)
        if header := sheet.find_header(smi_layout):
            return read_smi(sheet, header)
        if tables := read_tables(sheet):
            return tables
        raise refusal(path, _why_foreign(sheet))


def _why_foreign(sheet: Sheet) -> str:
    first = next(line for line in sheet.head if line.strip())
    if lacks_header(sheet):
        return _ADD_A_HEADER
    if any("\0" in line for line in sheet.head) or first.count("\N{REPLACEMENT CHARACTER}") > len(first) / 5:
        return "the file is binary, not text"
    if any("NVIDIA-SMI" in line or "NVSMI LOG" in line for line in sheet.head):
        return "this is not nvidia-smi's CSV: log with --query-gpu=timestamp,index,utilization.gpu --format=csv -l 1"
    if "system/" in first:
        return "this chart has no figures of a GPU that can be used: export the one called GPU Utilization"
    if first.startswith("fit,rank,"):
        return "this is one table of a run folder: give the folder"
    return f"not a run or a GPU log: no header has data_ms or utilization.gpu, and it begins {excerpt(first)}"


def _fits_in(rows: pd.DataFrame) -> set[tuple[int, int]]:
    return {(int(fit), int(rank)) for fit, rank in rows[["fit", "rank"]].drop_duplicates().to_numpy()}

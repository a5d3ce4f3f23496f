"""Reads a chart of GPU figures that was exported from Weights & Biases. Each run in the chart becomes a fit."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace

import pandas as pd

from gpu_callbacks.model.tables import RunData
from gpu_callbacks.readers.smi import refuse_impossible_values, run_of_log
from gpu_callbacks.storage import cells
from gpu_callbacks.storage.files import refusal
from gpu_callbacks.storage.sheet import Column, Header, Layout, Sheet

# The copies that end in __MIN and __MAX do not match.
_SERIES = re.compile(
    r"(?:(?P<run>.*) - )?system[/.]gpu\.(?P<process>process\.)?(?P<gpu>\d{1,3})\.(?P<metric>[a-z]+)", re.IGNORECASE
)
_TIMES = ("relativetimeprocess", "relativetimewall", "walltime", "runtime", "timestamp")
# Its `memory` is how busy the memory's bus is, and `memoryAllocated` a percentage, so neither is the memory in use.
_METRICS = {
    "gpu": ("gpu_util_pct", 1.0),
    "memoryallocatedbytes": ("mem_used_mib", 2.0**-20),
    "powerwatts": ("power_w", 1.0),
    "temp": ("temperature_c", 1.0),
    "smclock": ("clock_mhz", 1.0),
}


def wandb_layout(names: list[str]) -> Layout | None:
    """A series goes by its name in the file."""
    layout = {}
    for position, name in enumerate(names):
        series = _SERIES.fullmatch(name)
        if series and series["metric"].lower() in _METRICS:
            field, factor = _METRICS[series["metric"].lower()]
            layout[name] = Column(position, cells.units_of(field), factor)
    times = [position for position, name in enumerate(names) if cells.letters(name) in _TIMES]
    if layout and times:
        layout["timestamp"] = Column(times[0])
    return layout or None


def read_wandb(sheet: Sheet, header: Header) -> RunData:
    chart = sheet.read(header)
    cards: defaultdict[str, defaultdict[str, dict[str, pd.Series[float]]]] = defaultdict(lambda: defaultdict(dict))
    for name in header.layout:
        if (series := _SERIES.fullmatch(name)) and chart[name].notna().any():
            field, _ = _METRICS[series["metric"].lower()]
            refuse_impossible_values(sheet, chart[name], field, name)
            card = cards[series["run"] or ""][series["gpu"]]
            # A chart of the process's GPU has the card's figures too, but only for the times when the process used it.
            if field not in card or not series["process"]:
                card[field] = chart[name]
    if not cards:
        raise refusal(sheet.path, "there is a header but no readings")
    runs = []
    for number, (name, gpus) in enumerate(cards.items()):
        # A row is empty for every run but those that were sampled at its time.
        parts = [pd.DataFrame(fields).dropna(how="all").assign(index=gpu) for gpu, fields in gpus.items()]
        log = pd.concat(parts).sort_index(kind="stable")
        if "timestamp" in chart:
            log["timestamp"] = chart["timestamp"].loc[log.index].to_numpy()
        run = run_of_log(sheet, log)
        runs.append(
            RunData([replace(run.fits[0], fit=number, callback=name)], run.steps, run.samples.assign(fit=number))
        )
    return RunData.join(runs)

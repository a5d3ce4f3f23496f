"""Reads the logs of `nvidia-smi --query-gpu` and `nvidia-smi dmon`."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pandas as pd

from gpu_callbacks.model.facts import Fit, Gpu, Machine
from gpu_callbacks.model.tables import SAMPLE_COLUMNS, STEP_COLUMNS, RunData, table
from gpu_callbacks.readers.smi_gpus import gpu_numbers
from gpu_callbacks.readers.times import read_times
from gpu_callbacks.storage.cells import CELSIUS, MHZ, MIB, PERCENT, PLAIN, WATTS, Units, folded, letters
from gpu_callbacks.storage.files import excerpt, refusal
from gpu_callbacks.storage.sheet import Column, Header, Layout, Sheet

# The names that a column goes by, best first, without punctuation or unit: nvidia-smi's, dmon's, then users' own.
_USE = "(util|utili[sz]ation|usage|load)"
_MEMORY = "(gpu|fb)?(mem|memory|vram)"
_FIELDS: dict[str, tuple[Units | None, list[str]]] = {
    "timestamp": (None, ["timestamp", "datetime|time|ts|unixtime"]),
    "date": (None, ["date"]),
    "index": (None, ["index", "gpu(index|idx|id)|idx", "gpu"]),
    "uuid": (None, ["(gpu)?uuid"]),
    "bus_id": (None, ["(pci|gpu)?busid"]),
    "serial": (None, ["(gpu)?serial"]),
    "name": (None, ["(gpu)?name"]),
    "driver": (None, ["driver(version)?"]),
    "capability": (None, ["computecap"]),
    "gpu_util_pct": (PERCENT, ["utilizationgpu", f"gpu{_USE}|{_USE}gpu", "sm", "util|utili[sz]ation", "gpu"]),
    "mem_used_mib": (MIB, ["memoryused", "fb", f"{_MEMORY}(used|usage)|used{_MEMORY}", _MEMORY]),
    "mem_total_mib": (MIB, ["memorytotal", f"{_MEMORY}total|total{_MEMORY}"]),
    "power_w": (WATTS, ["powerdraw", "powerdrawaverage", "powerdrawinstant", "pwr|(gpu)?power(draw|usage)?"]),
    "temperature_c": (CELSIUS, ["temperaturegpu", "gtemp|(gpu)?temp(erature)?"]),
    "clock_mhz": (MHZ, ["clocks(current)?sm", "clocks(current)?(graphics|gr)", "pclk|smclock"]),
    "max_clock_mhz": (MHZ, ["clocksmaxsm", "clocksmax(graphics|gr)"]),
    "throttle_bits": (PLAIN, ["clocks(event|throttle)reasonsactive"]),
}
_NEEDS_A_UNIT = {("gpu_util_pct", "gpu"), ("mem_used_mib", _MEMORY)}
_NAME_AND_UNIT = re.compile(r"(.*?)(?:\s*[\[(]([^\])]*)[\])]|[\s_.]*(%)|[\s_.](pct|percent|[mg]i?b|m?w|c|mhz))?")
_OWN_NAME = re.compile(r"(utilization\.gpu|memory\.used|power\.draw|temperature\.gpu)\b")
_LIMITS = {"gpu_util_pct": 100, "mem_used_mib": 2**24, "mem_total_mib": 2**24, "throttle_bits": 2**53}


def smi_layout(names: list[str]) -> Layout | None:
    plain = {letters(name) for name in names}
    # Our own tables, and the per-process logs of pmon, share some of these names.
    if plain & {"fit", "pid"} or any(len(name) > 200 or re.search("[,;\t=]", name) for name in names):
        return None
    parts = [_name_and_unit(name) for name in names]
    found = {field: _column(field, parts) for field in _FIELDS}
    layout = {field: column for field, column in found.items() if column}
    if any(_OWN_NAME.match(folded(name)) for name in names) and layout:
        return layout
    if "gpu_util_pct" in layout and ("mem_used_mib" in layout or any("gpu" in name for name in plain)):
        return layout
    return None


def lacks_header(sheet: Sheet) -> bool:
    """Whether the first line looks like a row of nvidia-smi."""
    line = next(line for line in sheet.head if line.strip())
    query = r"^\d{4}/\d\d/\d\d \d\d:\d\d:\d\d|\d (%|MiB|W)\s*(,|$)|^\d+(, [\d.]+)*$"
    return bool(re.search(query, line.strip()) or re.fullmatch(r"(\s+([\d:]+|-)){4,}\s*", line))


def read_smi(sheet: Sheet, header: Header) -> RunData:
    for column in header.layout.values():
        if np.isnan(column.factor):
            raise sheet.error(header.line, f"the unit of {excerpt(header.names[column.position])} is unknown")
    log = sheet.read(header)
    if log.empty:
        raise refusal(sheet.path, "there is a header but no rows")
    for field, column in header.layout.items():
        refuse_impossible_values(sheet, log[field], field, header.names[column.position])
    return run_of_log(sheet, log)


def refuse_impossible_values(sheet: Sheet, values: pd.Series[float], field: str, name: str) -> None:
    if field not in _LIMITS:
        return
    wrong = values[(values < 0) | (values > _LIMITS[field]) | ((values % 1 > 0) & (field == "throttle_bits"))]
    if len(wrong):
        cause = f"{wrong.iloc[0]:g} cannot be a value of {name}: does the header fit the rows?"
        raise sheet.error(wrong.index[0], cause)


def run_of_log(sheet: Sheet, log: pd.DataFrame) -> RunData:
    """`log` is indexed by line number, and has any of the columns that `_FIELDS` names."""
    stamps = _stamps(log)
    stamps = stamps[~stamps.index.duplicated()]  # One line may be about several GPUs.
    seconds, started = read_times(sheet, stamps)
    log["time_s"] = seconds.loc[log.index].to_numpy()
    log["gpu"], doubt = gpu_numbers(sheet, log)
    if log["time_s"].notna().all():
        log = log.sort_values("time_s", kind="stable")
    gpus = [
        Gpu(
            index=int(rows["gpu"].iloc[0]),
            name=_first(rows, "name"),
            memory_mib=_first(rows, "mem_total_mib"),
            capability=_first(rows, "capability"),
            max_clock_mhz=_first(rows, "max_clock_mhz"),
        )
        for _, rows in log.groupby("gpu")
    ]
    driver = _first(log, "driver")
    fit = Fit(
        source="nvidia-smi",
        finished=True,
        started=started,
        wall_s=float(log["time_s"].max()) if log["time_s"].notna().any() else None,
        machine=Machine(gpus=gpus, versions={"driver": driver} if driver else {}),
        faults={"telling the GPUs apart": doubt} if doubt else {},
    )
    return RunData([fit], table(STEP_COLUMNS), table(SAMPLE_COLUMNS, log[log.columns.intersection([*SAMPLE_COLUMNS])]))


def _name_and_unit(name: str) -> tuple[str, str]:
    match = _NAME_AND_UNIT.fullmatch(" ".join(folded(name).split()))
    assert match
    return letters(match[1]), (match[2] or match[3] or match[4] or "").replace(" ", "")


def _column(field: str, parts: list[tuple[str, str]]) -> Column | None:
    units, patterns = _FIELDS[field]
    for pattern in patterns:
        for position, (name, unit) in enumerate(parts):
            if not re.fullmatch(pattern, name):
                continue
            if units is None and unit not in PERCENT:
                return Column(position)
            if units is not None and (unit in units if unit else (field, pattern) not in _NEEDS_A_UNIT):
                return Column(position, units, units.get(unit, 1))
            if units and pattern == patterns[0]:
                return Column(position, units, np.nan)  # Surely this column, but in a unit that `read_smi` refuses.
    return None


def _stamps(log: pd.DataFrame) -> pd.Series[Any]:
    if "date" in log and "timestamp" in log and len(_first(log, "timestamp") or "") < len("20250613 14:27"):
        return (log["date"].astype("string") + " " + log["timestamp"].astype("string")).astype(object)
    return next((log[name] for name in ("timestamp", "date") if name in log), pd.Series(np.nan, log.index))


def _first(rows: pd.DataFrame, field: str) -> Any:
    known = rows[field].dropna().iloc[:1].tolist() if field in rows else []
    return known[0] if known else None

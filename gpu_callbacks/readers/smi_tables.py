"""Reads the boxed tables that plain `nvidia-smi` prints, appended to one file with any other output between them."""

from __future__ import annotations

import re
from typing import Any

import pandas as pd

from gpu_callbacks.model.tables import RunData
from gpu_callbacks.readers.smi import run_of_log
from gpu_callbacks.storage import cells
from gpu_callbacks.storage.files import excerpt, refusal
from gpu_callbacks.storage.sheet import Sheet

_DATE = re.compile(r"[A-Z][a-z]{2} [A-Z][a-z]{2} +\d\d? \d\d:\d\d:\d\d \d{4}")
_TITLE = re.compile(r"\| NVIDIA-SMI \S+(?: +(?:Driver|KMD) Version: (\S+))?")
# A card has two lines: its number, name and bus; then its fan, temperature, state, power, memory and utilisation.
_CARD = re.compile(r"\| +(\d+) +([^|]+?) +(?:On|Off|TCC|WDDM|MCDM|N/A) +\| +[0-9A-Fa-f]+:[^|]*\|")
_READINGS = re.compile(
    r"\| *\S+ +(?P<temperature_c>\S+) +\S+ +(?P<power_w>[^ /]+|N/A) +/[^|]*\|"
    r" *(?:(?P<mem_used_mib>\S+) +/ +(?P<mem_total_mib>\S+)|[A-Za-z/ ]+?) *\|"
    r" *(?P<gpu_util_pct>\S+) [^|]*\|"
)


def read_tables(sheet: Sheet) -> RunData | None:
    """None if the file has no table."""
    rows: dict[int, dict[str, Any]] = {}
    latest_date = None
    table: dict[str, Any] = {}
    card = None
    for number, line in enumerate(sheet.lines(), 1):
        if card and (readings := _READINGS.search(line)):
            rows[number] = {**table, "index": card[1], "name": card[2], **_numbers(sheet, number, readings)}
        elif title := _TITLE.search(line):
            table, latest_date = {"timestamp": latest_date, "driver": title[1]}, None
        elif date := _DATE.search(line):
            latest_date = date[0]
        card = _CARD.search(line)
    if not table:
        return None
    if not rows:
        raise refusal(sheet.path, "no table of nvidia-smi in it lists a GPU")
    return run_of_log(sheet, pd.DataFrame.from_dict(rows, orient="index"))


def _numbers(sheet: Sheet, line: int, readings: re.Match[str]) -> dict[str, float]:
    numbers = {}
    for column, cell in readings.groupdict("").items():
        try:
            numbers[column] = cells.number(cell, cells.units_of(column), mark=".")
        except ValueError as error:
            raise sheet.error(line, f"{excerpt(cell)} {error}") from None
    return numbers

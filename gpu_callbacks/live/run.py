"""A run as users hold it: its tables, its reports and its exports."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from gpu_callbacks.model.tables import RunData
from gpu_callbacks.render.report import Report, report_on

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Run:
    """One or more fits, live or loaded. Get one from `load()` or `last()`."""

    def __init__(self, data: RunData, storable: Callable[[], RunData] | None = None) -> None:
        self._data, self._storable = data, storable or (lambda: data)

    def __repr__(self) -> str:
        return f"<Run of {len(self._data.numbers)} fit(s), {len(self.steps)} step rows>"

    @property
    def steps(self) -> pd.DataFrame:
        """A row per batch."""
        return self._data.steps.copy()

    @property
    def samples(self) -> pd.DataFrame:
        """A row per GPU per sample."""
        return self._data.samples.copy()

    @property
    def epochs(self) -> pd.DataFrame:
        """A row per epoch."""
        return self._data.epochs.copy()

    @cached_property
    def report(self) -> Report | None:
        """The latest fit's report."""
        return report_on(self._data) if self._data.fits else None

    @cached_property
    def reports(self) -> list[Report]:
        """A report per fit."""
        return [report_on(self._data, number) for number in self._data.numbers]

    def to_csv(self, path: str | os.PathLike[str]) -> Path:
        """Write one flat file, a row per step."""
        from gpu_callbacks.storage.write import write_csv

        return write_csv(self._data, Path(path))

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the run folder that `out=` writes. One that exists gains the fits that it lacks."""
        from gpu_callbacks.storage.write import write_folder

        return write_folder(self._storable(), Path(folder))

    def plot(self, fit: int | None = None) -> Figure:
        """Utilisation, memory and the split of step time, for one fit or by default for all."""
        from gpu_callbacks.render.plots import plot

        return plot(self._data, fit)

    def to_html(self, path: str | os.PathLike[str], fit: int | None = None) -> Path:
        """Write one self-contained page about a fit, by default the latest."""
        from gpu_callbacks.render.html import write_page

        return write_page(self._data, Path(path), fit)

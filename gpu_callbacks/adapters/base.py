"""What the callback is in every framework: its arguments, its results, and a guard around its hooks."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from functools import wraps
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar

from gpu_callbacks.live.history import History
from gpu_callbacks.live.settings import checked
from gpu_callbacks.model.containment import tell
from gpu_callbacks.model.errors import CPUFallbackError

if TYPE_CHECKING:
    from pathlib import Path

    import pandas as pd
    from matplotlib.figure import Figure

    from gpu_callbacks.live.monitor import Monitor
    from gpu_callbacks.live.run import Run
    from gpu_callbacks.render.report import Report

P = ParamSpec("P")
T = TypeVar("T")
STEPS = "recording steps"


def guarded(part: str) -> Callable[[Callable[P, T]], Callable[P, T | None]]:
    """For methods that a framework calls: a failure is told once and goes no further."""

    def decorate(method: Callable[P, T]) -> Callable[P, T | None]:
        @wraps(method)
        def guard(*args: P.args, **kwargs: P.kwargs) -> T | None:
            try:
                return method(*args, **kwargs)
            except CPUFallbackError:
                raise
            except Exception as error:
                tell(args[0]._faults, part, error)  # type: ignore[attr-defined]
                return None

        return guard

    return decorate


class Diag:
    def __init__(
        self,
        *,
        out: str | os.PathLike[str] | None = None,
        on_cpu: Literal["warn", "raise", "ignore"] = "warn",
        verbose: bool = True,
        log: bool = True,
        ignore: Iterable[str] = (),
        interval: float | None = None,
    ) -> None:
        """Find out whether the GPU is being used, and why not.

        Args:
            out: A run folder, or a flat CSV if the name ends in `.csv`, written as training goes.
            on_cpu: What to do before the first batch if training would not use the GPU.
            verbose: Print the opening line, the early diagnosis and the closing report.
            log: Add figures to fastai's epoch table and to Lightning's logger.
            ignore: Finding ids or families to leave out.
            interval: Seconds between samples of the GPU and the host. By default 0.2, rising to 0.5 in a long fit.
        """
        self._settings = checked(out, on_cpu, verbose, log, ignore, interval)
        self._forget()

    def _forget(self) -> None:
        self._history = History()
        self._faults: dict[str, str] = {}
        self._monitor: Monitor | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the arguments, and no fits."""
        return {name: value for name, value in vars(self).items() if name not in ("_history", "_faults", "_monitor")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()

    def _begin(self, source: str, **context: Any) -> Monitor:
        self._finish()
        self._faults = {}
        from gpu_callbacks.live.monitor import Monitor

        self._monitor = monitor = Monitor(self._settings, self._history, self._faults, source, **context)
        monitor.cleanups.append(lambda: vars(self).update(_monitor=None))
        return monitor

    @guarded("the report")
    def _finish(self, error: BaseException | None = None) -> None:
        if self._monitor:
            self._monitor.finish(error)

    @guarded(STEPS)
    def _end_pass(self, stage: str) -> None:
        if self._monitor and (current := self._monitor.passes.pop(stage, None)):
            self._monitor.timer.pass_ended(current)

    def _as_run(self) -> Run:
        return self._history.run()

    @property
    def report(self) -> Report | None:
        """The latest fit's report, or None before any fit."""
        return self._as_run().report if self._history.recordings else None

    @property
    def reports(self) -> list[Report]:
        """A report per fit."""
        return self._as_run().reports

    @property
    def steps(self) -> pd.DataFrame:
        """A row per batch, over all fits."""
        return self._as_run().steps

    @property
    def samples(self) -> pd.DataFrame:
        """A row per GPU per sample, over all fits."""
        return self._as_run().samples

    @property
    def epochs(self) -> pd.DataFrame:
        """A row per epoch, over all fits."""
        return self._as_run().epochs

    def to_csv(self, path: str | os.PathLike[str]) -> Path:
        """Write one flat file, a row per step."""
        return self._as_run().to_csv(path)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the run folder that `out=` writes."""
        return self._as_run().save(folder)

    def plot(self, fit: int | None = None) -> Figure:
        """Utilisation, memory and the split of step time."""
        return self._as_run().plot(fit)

    def to_html(self, path: str | os.PathLike[str], fit: int | None = None) -> Path:
        """Write one self-contained page."""
        return self._as_run().to_html(path, fit)

"""The report that users hold: a diagnosis that can show itself."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gpu_callbacks.analysis.diagnose import diagnose
from gpu_callbacks.model.report import Diagnosis
from gpu_callbacks.model.tables import RunData
from gpu_callbacks.render.text import report_text


@dataclass(frozen=True, repr=False)
class Report(Diagnosis):
    """`str()` gives the text, a notebook shows HTML, and `to_dict()` gives plain JSON values."""

    def __str__(self) -> str:
        return report_text(self)

    __repr__ = __str__

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A report that an earlier release pickled lacks the newer fields."""
        vars(self).update(vars(Report(state["verdict"])), **state)

    def _repr_html_(self) -> str:
        from gpu_callbacks.render.html import report_html  # Jinja2 is slow to import

        return report_html(self)


def report_on(run: RunData, fit: int | None = None) -> Report:
    """Of one fit, by default the latest."""
    return Report(**vars(diagnose(run, fit)))

"""A comparison as text."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpu_callbacks.analysis.compare import Comparison
from gpu_callbacks.model.units import duration, memory
from gpu_callbacks.render.text import printable

SMALLEST_PART = 0.005  # of the total
_FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "verdict": ("verdict", str),
    "ended_by": ("ended by", str),
    "steps": ("steps", "{:,}".format),
    "wall_s": ("wall time", duration),
    "startup_s": ("start-up (left out)", duration),
    "one_off_s": ("one-off (left out)", duration),
    "gpu_util_pct": ("GPU busy", "{:.0f}%".format),
    "mem_used_mib": ("peak memory", memory),
}


def comparison_text(comparison: Comparison) -> str:
    differences = [[one.name, _setting(one.before), _setting(one.after)] for one in comparison.differences]
    tables = [_parts(comparison), _figures(comparison), [["What differs"], *differences] if differences else []]
    tables = [[[printable(cell) for cell in row] for row in table] for table in tables if table]
    widths = [max(len(row[column]) for table in tables for row in table if len(row) > 1) for column in range(3)]

    def line(row: list[str]) -> str:
        return "  " + "   ".join(cell.ljust(width) for cell, width in zip(row, [*widths, 0], strict=False)).rstrip()

    notes = [f"{note[0].upper()}{note[1:]}." for note in comparison.notes]
    headline = _headline(comparison) or f"? {notes.pop(0)}"
    if not differences:
        notes.append("No version, device or setting that both runs recorded differs.")
    return "\n\n".join(filter(None, [headline, *("\n".join(map(line, table)) for table in tables), "\n".join(notes)]))


def _headline(comparison: Comparison) -> str | None:
    if not (total := comparison.total):
        return None
    what = "wall time" if comparison.unit == "command" else f"time per {comparison.unit}"
    noise = f"noise ±{comparison.noise_pct:.1f}%"
    if comparison.outcome == "same":
        return f"= No change beyond the noise: {what} {total.change_pct:+.1f}% ({noise})"
    cause = f", most of all in {comparison.moved}" if comparison.moved else ""
    if comparison.outcome == "slower":
        return f"✗ Slower: {what} {total.change_pct:+.1f}%{cause} ({noise})"
    return f"✓ {total.before_ms / total.after_ms:.2f}× faster: {what} {total.change_pct:+.1f}%{cause} ({noise})"


def _parts(comparison: Comparison) -> list[list[str]]:
    if not (total := comparison.total) or not comparison.parts:
        return []
    rows = [
        [name, _figure(part.before_ms), _figure(part.after_ms), f"{part.change_pct:+.1f}%"]
        for name, part in {**comparison.parts, "total": total}.items()
        if part.before_ms >= SMALLEST_PART * total.before_ms or part.after_ms >= SMALLEST_PART * total.after_ms
    ]
    return [[f"ms per {comparison.unit}", "before", "after", "change in the total"], *rows]


def _figures(comparison: Comparison) -> list[list[str]]:
    rows = [["", "before", "after"]]
    for name, (label, show) in _FIGURES.items():
        values = [getattr(side, name) for side in (comparison.before, comparison.after)]
        if values != [None, None]:
            rows.append([label, *("-" if value is None else show(value) for value in values)])
    return rows


def _figure(ms: float) -> str:
    return f"{ms:,.0f}" if ms >= 100 else f"{ms:.3g}"


def _setting(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)

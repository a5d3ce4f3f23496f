"""What `tune` measured, as text."""

from __future__ import annotations

import textwrap

from gpu_callbacks.model.tuning import OK, Change, Kind, Measured, Trial
from gpu_callbacks.model.units import count, duration
from gpu_callbacks.render.text import WIDTH, printable, rate, where

INDENT, NAME_WIDTH = 2, 7  # of a line such as "  Where  data.py:3": the longest name and two spaces


def label(kind: Kind, change: Change) -> str:
    settings = ", ".join(f"{name}={value}" for name, value in change.items())
    if kind == "ceiling":
        return f"ceiling with {settings}" if change else "ceiling (no loading)"
    if kind == "again":
        return "the best, again" if change else "present settings, again"
    return settings or "present settings"


def heading(tuning: Measured) -> str:
    return f"{tuning.device_name} · {count(len(tuning.rows), 'trial')} in {duration(tuning.seconds)}"


def cells(trial: Trial) -> tuple[str, str]:
    """Samples a second, and the speedup."""
    return rate(trial.samples_per_s) if trial.samples_per_s else "", f"{trial.speedup:.2f}×" if trial.speedup else ""


def outcome(trial: Trial) -> str:
    """For a trial without figures."""
    return "fits" if trial.outcome == OK else trial.outcome


def still_loading(tuning: Measured) -> str:
    return "Loading is still the limit" if tuning.change else "Loading is the limit"


def tuning_text(tuning: Measured) -> str:
    width = max(len(label(trial.kind, trial.change)) for trial in tuning.rows)
    lines = [f"GPUDiag tune  {heading(tuning)}", f"  {'':{width}}  samples/s  speedup"]
    for trial in tuning.rows:
        figures = "{:>9}  {:>7}".format(*cells(trial)).rstrip() if any(cells(trial)) else outcome(trial)
        lines.append(f"  {label(trial.kind, trial.change):{width}}  {figures}")
    lines += ["", f"{'✓' if tuning.change else '=' if tuning.speedup else '✗'} {tuning.summary}"]
    lines += _field("Fix", tuning.fix.splitlines())
    for note in tuning.notes:
        lines += _field("Note", textwrap.wrap(note, WIDTH - INDENT - NAME_WIDTH))
    if finding := tuning.slow_loading:
        lines += ["", f"✗ {still_loading(tuning)}. {finding.title}"]
        lines += _field("Where", [where(finding.location)] if finding.location else [])
        lines += _field("Cure", finding.fix.splitlines())
    return "\n".join(map(printable, lines))


def _field(name: str, lines: list[str]) -> list[str]:
    return [" " * INDENT + ("" if index else name).ljust(NAME_WIDTH) + line for index, line in enumerate(lines)]

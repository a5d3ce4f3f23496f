"""A bar for each trial of `tune`, and a line at the ceiling."""

from __future__ import annotations

import textwrap

import matplotlib

from gpu_callbacks.model.tuning import Measured, Trial
from gpu_callbacks.render.plots import BLUE, GREEN, GREY, ICE, ORANGE, RunFigure
from gpu_callbacks.render.text import printable
from gpu_callbacks.render.tuning import cells, heading, label, outcome

WIDTH_INCHES = 8  # fits a notebook's cell
FRAME_INCHES, ROW_INCHES = 1.2, 0.38  # the title, the axis and the legend; a bar with a label of two lines
LABEL_CHARS, FAILURE_CHARS = 48, 60  # so that a label and the reason for a failure fit side by side
AXIS_MARGIN = 1.15  # times the longest bar, since its speedup is written beyond its end


def plot(tuning: Measured) -> RunFigure:
    rows = [trial for trial in tuning.rows if trial.kind != "ceiling" or trial.change]
    has_a_baseline = tuning.speedup is not None
    lengths = [(trial.speedup if has_a_baseline else trial.samples_per_s) or 0 for trial in rows]
    with matplotlib.rc_context({"text.usetex": False, "text.parse_math": False, "font.size": 9}):
        figure = RunFigure(figsize=(WIDTH_INCHES, FRAME_INCHES + ROW_INCHES * len(rows)), layout="constrained")
        axes = figure.add_subplot()
        bars = axes.barh(
            range(len(rows)),
            lengths,
            color=[_colour(trial, tuning) for trial in rows],
            tick_label=[textwrap.fill(label(trial.kind, trial.change), LABEL_CHARS) for trial in rows],
        )
        failures = [textwrap.shorten(printable(outcome(trial)), FAILURE_CHARS) for trial in rows]
        texts = [cells(trial)[has_a_baseline] or failure for trial, failure in zip(rows, failures, strict=True)]
        axes.bar_label(bars, texts, padding=3, zorder=3, bbox={"color": "white", "pad": 0})
        if tuning.ceiling:
            axes.axvline(tuning.ceiling, color=ORANGE, linestyle="--", label=f"ceiling: {tuning.ceiling:.2f}×")
            figure.legend(loc="outside lower right", frameon=False)
        axes.set_xlim(0, AXIS_MARGIN * max(tuning.ceiling or 1, *(length or 1 for length in lengths)))
        axes.invert_yaxis()
        axes.set_xlabel("speed, with the present settings as 1" if has_a_baseline else "samples/s")
        axes.set_title(printable(heading(tuning)), loc="left", fontweight="bold", fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _colour(trial: Trial, tuning: Measured) -> str:
    if trial.kind == "ceiling":
        return ICE
    if not trial.change:
        return GREY
    return GREEN if trial.change == tuning.change else BLUE

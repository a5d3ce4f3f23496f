"""`gpudiag report`: the report of a recorded run."""

from __future__ import annotations

import sys
import time
from pathlib import Path

from gpu_callbacks.cli.output import json_text
from gpu_callbacks.live.console import say
from gpu_callbacks.model.errors import InputError
from gpu_callbacks.model.tables import RunData
from gpu_callbacks.model.units import duration
from gpu_callbacks.readers.load import read
from gpu_callbacks.render.diff import PlanPatch, patch_of
from gpu_callbacks.render.report import report_on
from gpu_callbacks.render.text import printable

QUIET_S = 60.0  # rows are saved within 5 s, and few steps or pauses between them take a minute


def report(path: str, fit: int | None, html: Path | None, as_json: bool, patch: bool) -> int:
    if patch and as_json:
        raise InputError("give --patch or --json, not both")
    run = read(path)
    found = report_on(run, fit)
    if html:
        from gpu_callbacks.render.html import write_page

        write_page(run, html, fit)
    if patch:
        return _print_patch(patch_of(run, fit))
    say(json_text(found.to_dict()) if as_json else "\n\n".join([str(found), *_if_not_ended(run, fit)]))
    return 0


def _if_not_ended(run: RunData, number: int | None) -> list[str]:
    """It is not in the report, which must read the same on any day."""
    fit = run.ranks(number)[0]
    if fit.ended or fit.started is None or fit.command:
        return []
    steps = run.rows(fit)[0]
    ends_s = steps.time_s.dropna()
    at = fit.started + (float(ends_s.max()) if len(ends_s) else 0)
    ago_s = max(0.0, time.time() - at)
    when = f"{duration(ago_s)} ago, at {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(at))}"
    text = f"Its last step was {when}" if len(ends_s) else f"It began {when}, and has no step yet"
    done = (
        f", and has done {(steps.stage == 'train').sum():,} of {fit.planned_steps:,} steps" if fit.planned_steps else ""
    )
    return [f"This fit has not ended{done}. {text}." + " It may be stuck, or have been killed." * (ago_s > QUIET_S)]


def _print_patch(patch: PlanPatch) -> int:
    """Only the diff goes to standard output. It exits 1 if that is empty."""
    for note in patch.notes:
        say(f"gpudiag: {printable(note)}", sys.stderr)
    if sys.stdout.isatty():
        say("\n".join(printable(line.removesuffix("\r").expandtabs()) for line in patch.diff.split("\n")[:-1]))
    else:  # byte for byte, whatever the system's encoding and line ending
        sys.stdout.buffer.write(patch.diff.encode(errors="surrogateescape"))
        sys.stdout.flush()
    return 0 if patch.diff else 1

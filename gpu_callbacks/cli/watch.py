"""`gpudiag watch`: run a command as if we were not there, and report on it afterwards."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from gpu_callbacks.cli.program import follow_to_its_end, start
from gpu_callbacks.live.autosave import Autosave
from gpu_callbacks.live.console import say
from gpu_callbacks.model.containment import contained
from gpu_callbacks.model.errors import InputError
from gpu_callbacks.record.outside import Outside
from gpu_callbacks.render.report import report_on
from gpu_callbacks.storage.write import is_flat


def watch(command: list[str], out: Path | None) -> int:
    """The command's exit status. The report goes to standard error, so that the command's output stays its own."""
    if out and is_flat(out):
        raise InputError(f"{out}: --out must be a folder, since a flat CSV holds steps and a watched command has none")
    outside = Outside(os.path.basename(command[0]))
    recording, faults = outside.recording, outside.recording.fit.faults
    process = start(command)
    autosave = Autosave(str(out), recording, outside.facts) if out else None
    status = follow_to_its_end(process, outside, outside.tick)
    if autosave:
        autosave.finish()
    with contained(faults, "the report"):
        say(f"\n{report_on(recording.data())}", sys.stderr)
    return status

"""`gpudiag watch`: sample any program from outside, and report on it afterwards."""

from __future__ import annotations

import os
from pathlib import Path

from gpu_callbacks.cli.program.start import Job, Reporter, supervise
from gpu_callbacks.model.errors import InputError
from gpu_callbacks.storage.files import is_flat


def watch(command: list[str], out: Path | None) -> int:
    if out and is_flat(out):
        raise InputError(f"{out}: --out must be a folder, since a flat CSV holds steps and a watched command has none")
    return supervise(command, None, Reporter(Job(os.path.basename(command[0]), str(out) if out else None)))

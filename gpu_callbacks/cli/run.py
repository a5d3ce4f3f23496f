"""`gpudiag run`: diagnose the training in a program. Its own processes record and report; this one stands by."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from gpu_callbacks.cli.program import follow_to_its_end, start
from gpu_callbacks.live import launch as notes
from gpu_callbacks.live.console import say
from gpu_callbacks.live.launch import Launch
from gpu_callbacks.model.containment import contained
from gpu_callbacks.model.errors import InputError
from gpu_callbacks.model.tables import RunData
from gpu_callbacks.readers.load import read
from gpu_callbacks.record.outside import Outside
from gpu_callbacks.render.report import report_on
from gpu_callbacks.storage.write import is_flat, write_folder

STARTUP_FOLDER = Path(__file__).with_name("startup")
ASLEEP_S = 3600.0


def run(words: list[str], module: list[str] | None, out: Path | None, html: Path | None, on_cpu: str) -> int:
    """The program's exit status. All that we print goes to standard error."""
    command = _command(words, module)
    _refuse_unusable(out, html)
    outside = Outside(os.path.basename(command[0]))
    with tempfile.TemporaryDirectory(prefix="gpudiag-", ignore_cleanup_errors=True) as folder:
        saved = out.expanduser().absolute() if out else Path(folder, "run")
        launch = Launch(os.path.join(folder, "notes"), str(saved), on_cpu)
        Path(launch.notes_file).touch()
        paths = os.pathsep.join(filter(None, [str(STARTUP_FOLDER), os.environ.get("PYTHONPATH")]))
        process = start(command, {**os.environ, **launch.environment(), "PYTHONPATH": paths})
        status = follow_to_its_end(process, outside, partial(_sample_until_training, outside, launch))
        with contained({}, "the report"):
            if launch.notes(notes.FIT):
                _report_on_training(launch, html)
            else:
                _report_from_outside(launch, outside.recording.data(), saved if out else None, html)
    return status


def _command(words: list[str], module: list[str] | None) -> list[str]:
    if module:
        return [sys.executable, "-m", *module, *words]
    first, *rest = (words[1:] if words[:1] == ["--"] else words) or [""]
    if not first:
        raise InputError("give a script or a command to run, as in: gpudiag run train.py")
    if first.lower().endswith(".ipynb"):
        raise InputError(f"{first} is a notebook: in it, put `with GPUDiag():` around the training")
    is_a_script = first.lower().endswith(".py")
    if not is_a_script and shutil.which(first):
        return [first, *rest]
    if not os.path.exists(first):
        raise InputError(f"cannot run {first}: no such {'file' if is_a_script else 'file or command'}")
    if os.path.isfile(first) and os.access(first, os.X_OK) and not is_a_script:
        return [os.path.join(os.curdir, first), *rest]
    return ["bash" if first.endswith(".sh") else sys.executable, first, *rest]


def _refuse_unusable(out: Path | None, html: Path | None) -> None:
    """Now, and not after hours of training."""
    if out and out.expanduser().is_file() and not is_flat(out):
        raise InputError(f"{out}: this is a file, not a folder: for a flat file, end the name in .csv")
    if html and html.expanduser().is_dir():
        raise InputError(f"{html}: this is a folder: give the name of the page")


def _sample_until_training(outside: Outside, launch: Launch) -> float:
    return ASLEEP_S if launch.notes(notes.FIT) else outside.tick()


def _report_on_training(launch: Launch, html: Path | None) -> None:
    """A process that was killed, or whose own callback is silent, has shown no report."""
    latest = launch.notes(notes.FIT)[-1]
    is_shown = latest in launch.notes(notes.REPORT)
    if is_shown and not html:
        return
    data = read(launch.out) if os.path.exists(launch.out) else None
    fit = next((one for one in data.fits if (one.callback, one.started) == latest), None) if data else None
    if not (data and fit):
        say("\nGPUDiag: training began, but the program ended before any of it was saved", sys.stderr)
        return
    if not fit.ended:
        say("\nGPUDiag: the program was stopped in mid-fit, so its last seconds are missing", sys.stderr)
    if not is_shown:
        say(f"\n{report_on(data, fit.fit)}", sys.stderr)
    _write_page(data, html, fit.fit)


def _report_from_outside(launch: Launch, data: RunData, out: Path | None, html: Path | None) -> None:
    if launch.notes(notes.OTHER_RANK):
        say("\nGPUDiag: the report of these ranks is on the machine of rank 0", sys.stderr)
        return
    report = report_on(data)
    # The advice for an unexplained idle GPU is to use this very command.
    findings = [replace(one, fix="") if one.id == "gpu.underused" else one for one in report.findings]
    say(f"\nGPUDiag saw no training, as {_why_unseen(launch)}. From outside:", sys.stderr)
    say(f"\n{replace(report, findings=findings)}", sys.stderr)
    if out and is_flat(out):
        say(f"GPUDiag: {out.name} was not written, since a flat CSV holds steps", sys.stderr)
    elif out:
        write_folder(data, out)
    _write_page(data, html, None)


def _why_unseen(launch: Launch) -> str:
    if failures := launch.notes(notes.FAILURE):
        python, error = failures[-1]
        return f"{python} could not load gpu_callbacks ({error}): install it there"
    if launch.notes(notes.TORCH):
        return "no backward pass of PyTorch ran on the program's main thread"
    if launch.notes(notes.PYTHON):
        return "the program never imported PyTorch"
    return "the command started no Python that reads our PYTHONPATH (python -I and containers do not)"


def _write_page(data: RunData, html: Path | None, number: int | None) -> None:
    if html:
        from gpu_callbacks.render.html import write_page

        write_page(data, html, number)

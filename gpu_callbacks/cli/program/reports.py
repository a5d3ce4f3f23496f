"""What the reporter says and writes once the program has ended. It all goes to standard error."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import replace
from pathlib import Path

from gpu_callbacks.cli.program.start import Job
from gpu_callbacks.live.console import say
from gpu_callbacks.live.launch import Launch, Note, status_after
from gpu_callbacks.model.tables import RunData
from gpu_callbacks.readers.load import read
from gpu_callbacks.record.host.kills import Kills
from gpu_callbacks.record.recording import Recording
from gpu_callbacks.render.report import report_on
from gpu_callbacks.storage.files import is_flat
from gpu_callbacks.storage.write import write_folder

KILLED = status_after(9)  # SIGKILL, which Windows has no name for
STOPPED = (status_after(2), status_after(15))  # by Ctrl-C or a plain kill
_WORKER_KILLED = re.compile(r"DataLoader worker \(pid.*(killed by signal: Killed|exited unexpectedly)")
USE_LESS_RAM = (
    "  Fix    Use fewer loader workers, keep less data in RAM, or ask for more (Slurm: --mem, Docker: --memory)"
)


def report_on_watch(recording: Recording) -> None:
    _tell(report_on(recording.data()))


def report_on_run(job: Job, launch: Launch, from_outside: Recording) -> None:
    if launch.notes(Note.FIT):
        _report_on_training(launch, job.html)
    elif launch.notes(Note.OTHER_RANK):
        _tell("GPUDiag: the report of these ranks is on the machine of rank 0")
    else:
        _report_from_outside(job, launch, from_outside.data())


def tell_if_killed_for_ram(kills: Kills, launch: Launch | None, finished: bool, status: int | None) -> None:
    """A program that has taken over `gpudiag` leaves no status when it is killed."""
    if not kills.is_recent or status in (0, *STOPPED):
        return
    if not kills.spared_the_program and (status == KILLED or not finished):
        _tell(f"GPUDiag: the kernel killed the program because RAM ran out (not the GPU's memory).\n{USE_LESS_RAM}")
    elif finished and launch and (victim := _lost_process(launch)):
        _tell(
            f"GPUDiag: {victim} was probably killed because RAM ran out (not the GPU's memory):\n"
            f"the kernel killed a process for that just before the program ended.\n{USE_LESS_RAM}"
        )


def _lost_process(launch: Launch) -> str | None:
    """The process whose sudden end stopped the latest fit, in a program that lived on."""
    begun = launch.notes(Note.FIT)[-1:]
    saved = read(launch.out).fits if begun and os.path.exists(launch.out) else []
    if not (fit := next((one for one in saved if (one.callback, one.started) in begun), None)):
        return None
    if fit.failure and _WORKER_KILLED.search(fit.failure.message):
        return "a loader worker"
    return None if fit.ended else "a training process"


def _tell(text: object) -> None:
    say(f"\n{text}", sys.stderr)


def _report_on_training(launch: Launch, html: str | None) -> None:
    """Each process shows its own reports, unless it was killed or its own callback is silent."""
    begun, shown = launch.notes(Note.FIT), set(launch.notes(Note.REPORT))
    if shown.issuperset(begun) and not html:
        return
    data = read(launch.out) if os.path.exists(launch.out) else RunData.join([])
    saved = {(fit.callback, fit.started): fit for fit in data.fits if fit.rank == 0}
    for key in begun:
        fit, is_latest = saved.get(key), key == begun[-1]
        if fit is None or (not fit.ended and data.rows(fit)[0].empty):
            _tell("GPUDiag: a fit began, but its process was stopped before any step was saved")
        elif not fit.ended:
            _tell("GPUDiag: the program was stopped in mid-fit, so the fit's last seconds are missing")
            _tell(report_on(data, fit.fit))
        elif is_latest and key not in shown:
            _tell(report_on(data, fit.fit))
        if fit and is_latest:
            _write_page(data, html, fit.fit)


def _report_from_outside(job: Job, launch: Launch, data: RunData) -> None:
    report = report_on(data)
    # The advice for an unexplained idle GPU is to use this very command.
    findings = [replace(one, fix="") if one.id == "gpu.underused" else one for one in report.findings]
    _tell(f"GPUDiag saw no training, as {_why_no_training_was_seen(launch)}. From outside:")
    _tell(replace(report, findings=findings))
    if job.out and is_flat(Path(job.out)):
        _tell(f"GPUDiag: {os.path.basename(job.out)} was not written, since a flat CSV holds steps")
    elif job.out:
        write_folder(data, Path(job.out))
    _write_page(data, job.html, None)


def _why_no_training_was_seen(launch: Launch) -> str:
    if failures := launch.notes(Note.FAILURE):
        python, error = failures[-1]
        return f"{python} could not load gpu_callbacks ({error}): install it there"
    if launch.notes(Note.TORCH):
        return "no backward pass of PyTorch ran on the program's main thread"
    if launch.notes(Note.PYTHON):
        return "the program never imported PyTorch"
    return "the command started no Python that reads our PYTHONPATH (python -I, -E or -S and containers do not)"


def _write_page(data: RunData, html: str | None, number: int | None) -> None:
    if html:
        from gpu_callbacks.render.html import write_page

        write_page(data, Path(html), number)

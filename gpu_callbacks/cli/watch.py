"""`gpudiag watch`: run a command as if we were not there, and report on it afterwards."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpu_callbacks.live.autosave import Autosave
from gpu_callbacks.live.console import say
from gpu_callbacks.model.containment import contained
from gpu_callbacks.model.errors import InputError
from gpu_callbacks.record.background import Ticker
from gpu_callbacks.record.outside import Outside
from gpu_callbacks.render.report import report_on

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


def watch(command: list[str], out: Path | None) -> int:
    """The command's exit status. The report goes to standard error, so that the command's output stays its own."""
    if out and out.name.lower().endswith(".csv"):
        raise InputError(f"{out}: --out must be a folder, since a flat CSV holds steps and a watched command has none")
    outside = Outside(os.path.basename(command[0]))
    recording, faults = outside.recording, outside.recording.fit.faults
    try:
        process = subprocess.Popen(command, close_fds=False)
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from error
    with _signals_passed_to(process):
        outside.follow(process.pid)
        autosave = Autosave(str(out), recording, outside.facts) if out else None
        sampler = Ticker("sampling", faults, outside.tick)
        code = process.wait()
    status = code if code >= 0 else 128 - code
    fit = outside.facts(status)
    sampler.stop(1)
    recording.fit = fit
    if autosave:
        autosave.finish()
    with contained(faults, "the report"):
        say(f"\n{report_on(recording.data())}", sys.stderr)
    return status


@contextmanager
def _signals_passed_to(process: subprocess.Popen[bytes]) -> Iterator[None]:
    def pass_on(number: int, frame: object) -> None:
        if not (signal.Signals(number).name in ("SIGINT", "SIGQUIT") and _keyboard_reaches_command()):
            process.send_signal(number)

    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    before = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _keyboard_reaches_command() -> bool:
    """A terminal sends Ctrl-C to the command itself, and a second one would cut its clean-up short."""
    if sys.platform == "win32":
        return True
    with suppress(OSError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False

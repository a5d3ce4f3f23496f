"""Run another program as if we were not there, and sample it from outside."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from gpu_callbacks.model.errors import InputError
from gpu_callbacks.record.background import Ticker
from gpu_callbacks.record.outside import Outside

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


def start(command: list[str], environment: dict[str, str] | None = None) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, close_fds=False, env=environment)
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from error


def follow_to_its_end(process: subprocess.Popen[bytes], outside: Outside, tick: Callable[[], float]) -> int:
    """Gives the exit status as a shell would, and leaves the final facts in `outside.recording`."""
    with _signals_passed_to(process):
        outside.follow(process.pid)
        sampler = Ticker("sampling", outside.recording.fit.faults, tick)
        code = process.wait()
    status = code if code >= 0 else 128 - code
    fit = outside.facts(status)
    sampler.stop(1)
    outside.recording.fit = fit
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

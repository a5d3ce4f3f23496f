"""Start the reporter and the program, and end as the program did."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn

from gpu_callbacks.cli.program import relay
from gpu_callbacks.live.launch import Launch, status_after, wait_for_reporter
from gpu_callbacks.model.errors import InputError

IS_POSIX = os.name == "posix"  # Windows has no exec and no fork, and its only signals are the console's keys
# With `-m`, a file in the user's folder could be imported in place of a module of the same name.
_START_REPORTER = "import sys; sys.path[:] = sys.argv[1:]; from gpu_callbacks.cli.program.reporter import main; main()"


class Job(NamedTuple):
    """What the reporter is to do."""

    name: str
    out: str | None
    html: str | None = None
    launch: Launch | None = None  # only under `gpudiag run`


class Reporter:
    """Our end of the pipes to the reporter. Creating it waits until the reporter has seen what is on the GPUs."""

    def __init__(self, job: Job) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START_REPORTER, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=IS_POSIX,
        )
        self.tell([job, IS_POSIX])
        assert self._process.stdout
        if not (answer := self._process.stdout.readline()):
            raise InputError("the process that makes the report could not start")
        self.pid = int(answer)
        if IS_POSIX:
            self._process.wait()  # it has forked, so that a program that takes over this process inherits no child

    def tell(self, value: object) -> None:
        assert self._process.stdin
        with suppress(OSError):  # the program goes on without a reporter that has been killed
            self._process.stdin.write(f"{json.dumps(value)}\n".encode())

    def wait(self) -> None:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.close()
        self._process.stdout.close()
        wait_for_reporter(self.pid)


def become(command: list[str], environment: dict[str, str], reporter: Reporter) -> NoReturn:
    reporter.tell(os.getpid())
    os.execvpe(command[0], command, environment)


def supervise(command: list[str], environment: dict[str, str] | None, reporter: Reporter) -> int:
    """Gives the program's exit status, or dies of the signal that it died of."""

    def start_program(**options: Any) -> subprocess.Popen[bytes]:
        try:
            program = subprocess.Popen(command, close_fds=False, env=environment, **options)
        except OSError as error:
            reporter.wait()
            raise InputError(f"cannot run {command[0]}: {error.strerror}") from error
        reporter.tell(program.pid)
        return program

    code = _run_with_relay(start_program, command) if IS_POSIX else _run_in_console(start_program)
    status = code if code >= 0 else status_after(-code)
    reporter.tell(status)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C need not wait for the report
    reporter.wait()
    if code < 0:
        _die_of(-code)
    return status


def _run_with_relay(start_program: Callable[..., subprocess.Popen[bytes]], command: list[str]) -> int:
    def hand_to_relay(number: int, frame: object) -> None:
        assert relay_process.stdin
        try:
            relay_process.stdin.write(f"{number} {time.monotonic()}\n".encode())
        except (OSError, ValueError):  # the relay has been killed, or the program has ended
            program.send_signal(number)

    with ExitStack() as blocked:
        # Signals wait until the handlers are in place, also in the relay, which inherits the mask.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, relay.SIGNALS)
        unblock = blocked.callback(partial(signal.pthread_sigmask, signal.SIG_SETMASK, mask))
        program = start_program(preexec_fn=unblock)
        # With the command among its arguments, `pkill -f train.py` finds the relay whenever it finds the program.
        arguments = [sys.executable, "-I", "-S", relay.__file__, str(program.pid), *command]
        relay_process = subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0)
        for number in relay.SIGNALS:
            signal.signal(number, hand_to_relay)
    with relay_process:
        code = program.wait()
        relay_process.kill()
    return code


def _run_in_console(start_program: Callable[[], subprocess.Popen[bytes]]) -> int:
    """A console gives Ctrl-C and Ctrl-Break to the program itself."""
    program = start_program()
    for number in relay.SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    return program.wait()


def _die_of(number: int) -> None:
    """A shell ends a loop at Ctrl-C, and says "Segmentation fault", only if its own child died of that signal."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core dump would replace the program's
    with suppress(OSError):  # SIGKILL has no handler to reset
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)

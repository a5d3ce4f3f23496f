"""What `gpudiag run` does in each Python process of its program. It imports no framework."""

from __future__ import annotations

import atexit
import os
import signal
import sys
from contextlib import suppress

from gpu_callbacks.adapters.callback import GPUDiag
from gpu_callbacks.adapters.exits import keep_dying_of_ctrl_c, uncaught_error
from gpu_callbacks.adapters.imports import ImportWatch
from gpu_callbacks.adapters.loops.adapter import LoopAdapter
from gpu_callbacks.live.launch import Launch, Note, status_after, wait_for_reporter

_kept_alive: list[GPUDiag] = []


def watch_this_process() -> None:
    if not (launch := Launch.current()):
        return

    def on_torch_import() -> None:
        torch_import.stop()
        launch.note(Note.TORCH)
        _follow_this_thread(launch)  # some programs run their whole script on a thread of its own

    launch.note(Note.PYTHON)
    atexit.register(keep_dying_of_ctrl_c)  # the first to be registered is the last to run
    atexit.register(_finish_the_command, launch)
    _follow_this_thread(launch)  # now, since a pool's worker may start before anything imports torch
    torch_import = ImportWatch(["torch"], on_torch_import)
    torch_import.start()


def _follow_this_thread(launch: Launch) -> None:
    diag = GPUDiag(log=False)
    diag._settings = diag._settings._replace(on_cpu=launch.on_cpu, light=launch.light, on_stderr=True)
    diag._start_afresh()
    diag._adapter(LoopAdapter).listen(ends_with_block=False)
    _kept_alive.append(diag)


def _finish_the_command(launch: Launch) -> None:
    """The command returns when this process exits, and the report must be complete by then."""
    if os.getpid() != launch.pid:
        return
    with suppress(Exception):  # the program's output comes before the report, unless it has closed the stream
        sys.stdout.flush()
    launch.note(Note.EXIT, _exit_status())
    with suppress(KeyboardInterrupt):
        wait_for_reporter(launch.reporter_pid)


def _exit_status() -> int | None:
    """Python tells an exit handler of an uncaught exception, but not of the argument of `sys.exit`."""
    if (error := uncaught_error()) is None:
        return None
    return status_after(signal.SIGINT) if isinstance(error, KeyboardInterrupt) else 1

"""Pass on a signal that was sent to `gpudiag` alone, and no other. Run as: relay.py PID COMMAND...

`kill` and `docker stop` signal only `gpudiag`, the program's parent. A terminal or a scheduler signals every process
of the job, and a second signal would then interrupt the program's handler, perhaps as it saves a checkpoint. The
parent cannot tell the two apart. This process can: it stands beside the program, so it gets what the program gets.

It runs without site-packages, to start quickly and stay small, so it imports only the standard library.
"""

from __future__ import annotations

import math
import os
import select
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

# The longest time between a scheduler's signal to `gpudiag` and its signal to this process, in either order. A signal
# to `gpudiag` alone is this late, out of the 10 s that Docker allows before it kills, and Slurm's 30 s.
SAME_ROUND_S = 1.0
FOLLOW_GROUP_EVERY_S = 0.2  # a program changes its group as it starts, well before anyone signals it
_CANNOT_BE_CAUGHT = ("SIGKILL", "SIGSTOP")
_JOB_CONTROL = ("SIGTSTP", "SIGTTIN", "SIGTTOU", "SIGCONT")  # the shell must see us stop and go on
_ABOUT_THE_RECEIVER = ("SIGCHLD", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGTRAP", "SIGSYS", "SIGPIPE", "SIGXFSZ")
SIGNALS = signal.valid_signals() - {
    getattr(signal, name, None) for name in (*_CANNOT_BE_CAUGHT, *_JOB_CONTROL, *_ABOUT_THE_RECEIVER)
}


def main(program: int) -> None:
    """`gpudiag` writes a line for each signal that it gets: the number and the time.

    There is only one thread, so a signal that has reached this process is always noted before a line is judged.
    """
    received_at: dict[int, float] = {}
    for caught in SIGNALS:
        signal.signal(caught, lambda number, frame: received_at.update({number: time.monotonic()}))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    for line in _lines_from_gpudiag(program):
        number, sent_at = int(line.split()[0]), float(line.split()[1])
        time.sleep(max(0.0, sent_at + SAME_ROUND_S - time.monotonic()))
        if received_at.get(number, -math.inf) < sent_at - SAME_ROUND_S:
            with suppress(OSError):
                os.kill(program, number)


def _lines_from_gpudiag(program: int) -> Iterator[bytes]:
    """While it waits, it keeps this process in the program's process group."""
    with open(sys.stdin.fileno(), "rb", buffering=0) as pipe:
        while True:
            _join_group_of(program)
            if select.select([pipe], [], [], FOLLOW_GROUP_EVERY_S)[0]:
                if not (line := pipe.readline()):
                    return
                yield line


def _join_group_of(program: int) -> None:
    """A program that leaves our process group, as `timeout` does, no longer gets the signals that are sent to it."""
    with suppress(OSError):
        if os.getsid(program) == os.getsid(0):
            os.setpgid(0, os.getpgid(program))
        else:
            os.setsid()


if __name__ == "__main__":
    main(int(sys.argv[1]))

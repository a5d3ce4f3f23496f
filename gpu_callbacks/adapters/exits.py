"""How the program is ending, for code that runs as Python exits."""

from __future__ import annotations

import sys
from contextlib import suppress


def uncaught_error() -> BaseException | None:
    return getattr(sys, "last_value", None)


def keep_dying_of_ctrl_c() -> None:
    """Run it after all our other work at exit.

    After an uncaught KeyboardInterrupt, Python dies of SIGINT, which is what ends a shell's loop. But it remembers
    only how the latest `exec` or `eval` of a string ended, and importing a module with a named tuple runs one.
    """
    if isinstance(uncaught_error(), KeyboardInterrupt):
        with suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")

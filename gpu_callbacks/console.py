"""Print where the user is: a terminal, a notebook, or a log file in any encoding."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, TextIO

from gpu_callbacks.render.text import encodable

if TYPE_CHECKING:
    from gpu_callbacks.report import Report


def say(text: str, stream: TextIO | None = None) -> None:
    if stream := stream or sys.stdout:
        print(encodable(text, getattr(stream, "encoding", None) or "utf-8"), file=stream, flush=True)


def show(report: Report) -> None:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if hasattr(shell, "kernel"):
        sys.modules["IPython.display"].display(report)
    else:
        say(f"\n{report}")

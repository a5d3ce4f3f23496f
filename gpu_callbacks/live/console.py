"""Print where the user is: a terminal, a notebook, or a log file in any encoding."""

from __future__ import annotations

import sys
from typing import TextIO

from gpu_callbacks.render.text import encodable


def say(text: str, stream: TextIO | None = None) -> None:
    if stream := stream or sys.stdout:
        # One write, unlike print(): in a notebook, Rich's progress bar recurses if it is given half a line.
        stream.write(encodable(f"{text}\n", getattr(stream, "encoding", None) or "utf-8"))
        stream.flush()


def show(report: object, stream: TextIO | None = None) -> None:
    """Show a report as HTML in a notebook, and as text elsewhere."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if hasattr(shell, "kernel"):
        sys.modules["IPython.display"].display(report)
    else:
        say(f"\n{report}", stream)

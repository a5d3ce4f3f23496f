"""Print where the user is: a terminal, a notebook, or a log file in any encoding."""

from __future__ import annotations

import sys
from typing import TextIO

from gpu_callbacks.render.text import encodable


def say(text: str, stream: TextIO | None = None) -> None:
    if stream := stream or sys.stdout:
        # In one piece: half a line makes the redirect of Rich's progress bar recurse in a notebook.
        stream.write(encodable(f"{text}\n", getattr(stream, "encoding", None) or "utf-8"))
        stream.flush()


def show(report: object, stream: TextIO | None = None) -> None:
    """As HTML in a notebook, and else as text."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if hasattr(shell, "kernel"):
        sys.modules["IPython.display"].display(report)
    else:
        say(f"\n{report}", stream)

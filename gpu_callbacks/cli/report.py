"""`gpudiag report`: the report of a recorded run."""

from __future__ import annotations

from pathlib import Path

from gpu_callbacks.cli.output import json_text
from gpu_callbacks.live.console import say
from gpu_callbacks.readers.load import read
from gpu_callbacks.render.report import report_on


def report(path: str, fit: int | None, html: Path | None, as_json: bool) -> int:
    run = read(path)
    found = report_on(run, fit)
    if html:
        from gpu_callbacks.render.html import write_page

        write_page(run, html, fit)
    say(json_text(found.to_dict()) if as_json else str(found))
    return 0

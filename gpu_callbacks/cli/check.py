"""`gpudiag check`: will PyTorch use a GPU here?"""

from __future__ import annotations

import gpu_callbacks
from gpu_callbacks.cli.output import json_text
from gpu_callbacks.live.console import say


def check(as_json: bool) -> int:
    report = gpu_callbacks.check()
    say(json_text(report.to_dict()) if as_json else str(report))
    return 0 if report.verdict == "healthy" else 1

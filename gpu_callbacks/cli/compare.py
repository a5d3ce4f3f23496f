"""`gpudiag compare`: what changed between two fits."""

from __future__ import annotations

from gpu_callbacks.analysis.compare import compare as compare_fits
from gpu_callbacks.cli.output import json_text
from gpu_callbacks.live.console import say
from gpu_callbacks.readers.load import read
from gpu_callbacks.render.comparison import comparison_text


def compare(
    before: str,
    after: str,
    fit: int | None,
    before_fit: int | None,
    after_fit: int | None,
    fail_if_slower: float | None,
    as_json: bool,
) -> int:
    comparison = compare_fits(
        read(before), read(after), fit if before_fit is None else before_fit, fit if after_fit is None else after_fit
    )
    regressed = fail_if_slower is not None and comparison.regressed(fail_if_slower)
    say(json_text(comparison.to_dict()) if as_json else comparison_text(comparison))
    return 1 if regressed else 0

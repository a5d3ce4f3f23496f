"""A fit's facts as JSON, which is how both `run.json` and a flat CSV hold them."""

from __future__ import annotations

import json
import math
from typing import Any

import msgspec
import numpy as np

from gpu_callbacks.model.facts import Fit, Line, Site

# A fit has hundreds of sites and lines, so their fields that are at their defaults are not stored.
_LEFT_OUT: dict[type, dict[str, Any]] = {Site: vars(Site()), Line: vars(Line())}
_LARGEST_INT = np.iinfo(np.int64).max
_SHOWN_DIGITS = 20  # one more than a 64-bit integer has
_FLOATS = (float, np.floating)
REWRITE_AFTER_GROWTH = 1.1  # so the facts of a killed fit cover at least nine tenths of it


def to_json(value: object) -> bytes:
    """The standard library's encoder, since msgspec's refuses a file name that is not valid Unicode."""
    return json.dumps(value, default=_plain, allow_nan=False).encode()


def from_json(text: str | bytes) -> Any:
    """Raises ValueError."""
    try:
        return json.loads(text, parse_constant=lambda _: None, parse_float=_finite, parse_int=_whole)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def as_fit(stored: object) -> Fit:
    """Unknown keys are ignored. Raises ValueError for a value of the wrong type."""
    try:
        return msgspec.convert(stored, Fit, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


class FactsSchedule:
    """Facts are far larger than a few seconds of rows, so those of a long fit are stored less and less often."""

    def __init__(self) -> None:
        self._next_s = 0.0

    def due(self, fit: Fit) -> bool:
        """Whether to store the facts now. After a yes, the caller must store them."""
        wall_s = fit.wall_s or 0
        if wall_s < self._next_s and not fit.ended:
            return False
        self._next_s = REWRITE_AFTER_GROWTH * wall_s
        return True


def stored_fields(facts: object) -> dict[str, Any]:
    """A field that is NaN or infinite is left out, so it loads as its default."""
    defaults = _LEFT_OUT.get(type(facts), {})
    changed = {name: value for name, value in vars(facts).items() if name not in defaults or value != defaults[name]}
    return {name: value for name, value in changed.items() if not isinstance(value, _FLOATS) or math.isfinite(value)}


def _plain(value: object) -> Any:
    return value.item() if isinstance(value, np.generic) else stored_fields(value)


def _finite(text: str) -> float:
    if math.isinf(value := float(text)):
        raise ValueError(f"{text[:_SHOWN_DIGITS]} is too large a number")
    return value


def _whole(text: str) -> int:
    if abs(value := int(text)) > _LARGEST_INT:
        raise ValueError(f"{text[:_SHOWN_DIGITS]} is too large a number")
    return value

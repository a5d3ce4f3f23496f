"""The callback's arguments, checked."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from numbers import Real
from typing import NamedTuple, TextIO

from gpu_callbacks.model.ids import FAMILIES, FINDING_IDS

LONGEST_INTERVAL_S = 3600  # a larger number is probably milliseconds, given by mistake


class Settings(NamedTuple):
    out: str | None
    on_cpu: str
    verbose: bool
    log: bool
    ignore: tuple[str, ...]
    interval: float | None
    on_stderr: bool = False  # under `gpudiag run`, standard output is the program's own
    light: bool = False

    @property
    def stream(self) -> TextIO | None:
        return sys.stderr if self.on_stderr else None


def checked(
    out: object, on_cpu: object, verbose: object, log: object, ignore: object, interval: object, light: object
) -> Settings:
    if out is not None and not isinstance(out, str | os.PathLike):
        raise TypeError(f"out must be a path or None, not {out!r}")
    if out == "":
        raise ValueError("out must not be empty: leave it out to write no file")
    if on_cpu not in ("warn", "raise", "ignore"):
        raise ValueError(f"on_cpu must be 'warn', 'raise' or 'ignore', not {on_cpu!r}")
    for name, value in (("verbose", verbose), ("log", log), ("light", light)):
        if value not in (True, False):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    if interval is not None and (isinstance(interval, bool) or not isinstance(interval, Real)):
        raise TypeError(f"interval must be a number of seconds, not {interval!r}")
    seconds = None if interval is None else float(interval)
    if seconds is not None and not 0 < seconds <= LONGEST_INTERVAL_S:
        raise ValueError(f"interval must be above 0 and at most {LONGEST_INTERVAL_S} seconds, not {interval!r}")
    path = None if out is None else os.path.abspath(os.path.expanduser(os.fsdecode(out)))
    return Settings(path, str(on_cpu), bool(verbose), bool(log), _finding_names(ignore), seconds, light=bool(light))


def _finding_names(ignore: object) -> tuple[str, ...]:
    if not isinstance(ignore, Iterable):
        raise TypeError(f"ignore must be finding ids or families, not {ignore!r}")
    names = (ignore,) if isinstance(ignore, str) else tuple(ignore)
    for name in names:
        if name not in FINDING_IDS + FAMILIES:
            from difflib import get_close_matches

            close = get_close_matches(str(name), FINDING_IDS + FAMILIES, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the families are {', '.join(FAMILIES)}"
            raise ValueError(f"ignore has {name!r}, which is no finding id or family: {hint}")
    return names

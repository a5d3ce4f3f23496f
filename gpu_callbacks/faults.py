"""Keep our own failures away from training."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("gpu_callbacks")


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def tell(faults: dict[str, str], part: str, error: BaseException) -> None:
    """Note that a part failed, and say so the first time. Logged, since a warning can be made to raise."""
    if part not in faults:
        faults[part] = one_line(error)
        log.warning("GPUDiag: %s failed; training is not affected (%s)", part, faults[part])
        log.debug("GPUDiag: traceback", exc_info=error)


@contextmanager
def contained(faults: dict[str, str], part: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        tell(faults, part, error)

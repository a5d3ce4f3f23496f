"""Training of our own, such as a trial of `tune`, which no `with GPUDiag()` block or `gpudiag run` may record."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

_depth = 0


@contextmanager
def unwatched() -> Iterator[None]:
    global _depth
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1


def is_unwatched() -> bool:
    return _depth > 0

"""Copy another thread's stack in one indivisible step.

Walking its frames in Python can crash the interpreter: if the GIL is given up midway, or a garbage collection
runs, the thread moves on and the frames in hand are freed. So the walk is built from iterators written in C, which
never give up the GIL, with collection off, and no frame outlives it. That also keeps no local of the user's alive.
"""

from __future__ import annotations

import gc
import sys
from itertools import accumulate, chain, compress, repeat, starmap, takewhile
from operator import attrgetter, methodcaller
from types import CodeType, FrameType
from typing import Any, NamedTuple

Frame = tuple[CodeType, int, dict[str, Any]]  # the code, the offset that it is at, and its globals
_ONCE = [()]  # `starmap(function, _ONCE)` calls the function once, from C
_COPY = attrgetter("f_code", "f_lasti", "f_globals")

# Python 3.11.0 leaves a frame on the stack while it frees it. Without a GIL, nothing stops the other thread as we read.
SAFE = sys.version_info[:3] != (3, 11, 0) and getattr(sys, "_is_gil_enabled", lambda: True)()


class Anchor(NamedTuple):
    """A frame, known by its place from the bottom of the stack."""

    code: CodeType
    depth: int

    @classmethod
    def at(cls, frame: FrameType) -> Anchor:
        code, depth = frame.f_code, 1
        while frame.f_back:
            frame, depth = frame.f_back, depth + 1
        return cls(code, depth)

    def is_in(self, stack: list[Frame]) -> bool:
        return len(stack) >= self.depth and stack[-self.depth][0] is self.code


def stack_of(thread: int) -> list[Frame]:
    """The thread's frames, innermost first. Empty if the thread has ended, or where reading them is not safe."""
    if not SAFE:
        return []
    was_collecting: list[bool] = []
    innermost: Any = map(methodcaller("get", thread), starmap(sys._current_frames, _ONCE))
    steps: Any = chain(
        map(was_collecting.append, starmap(gc.isenabled, _ONCE)),
        starmap(gc.disable, _ONCE),
        map(_COPY, takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr))),
        starmap(gc.enable, compress(_ONCE, was_collecting)),
    )
    return list(filter(None, steps))


def thread_ids() -> list[int]:
    """The id of every thread that is in Python code now. As in `stack_of`, no collection runs and no frame is kept."""
    if not SAFE:
        return []
    was_collecting: list[bool] = []
    steps: Any = chain(
        map(was_collecting.append, starmap(gc.isenabled, _ONCE)),
        starmap(gc.disable, _ONCE),
        chain.from_iterable(starmap(sys._current_frames, _ONCE)),
        starmap(gc.enable, compress(_ONCE, was_collecting)),
    )
    return list(filter(None, steps))

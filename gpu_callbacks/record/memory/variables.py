"""The program's variables, from which a search for tensors starts."""

from __future__ import annotations

import dis
import re
import sys
from collections.abc import Iterable, Iterator
from inspect import CO_OPTIMIZED
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any, NamedTuple

from gpu_callbacks.model.packages import is_users_code, package_of

_READ_THE_LOCALS = frozenset(("locals", "vars"))
_CELL_RESULT = re.compile(r"_\d+")


class Variable(NamedTuple):
    name: str
    place: str | None  # its function or module; None in the main program
    value: Any
    kind: str = "tensors"  # as in `Keeper`


def is_users(frame: FrameType) -> bool:
    return is_users_code(frame.f_code.co_filename, str(frame.f_globals.get("__name__")))


def own_stack() -> Iterator[FrameType]:
    """This thread's frames without ours, innermost first. Another thread's are not safe to read."""
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if package_of(str(frame.f_globals.get("__name__"))) != "gpu_callbacks":
            yield frame


def variables_in(frames: Iterable[FrameType]) -> list[Variable]:
    return [
        Variable(name, frame.f_code.co_name, value, "tensors" if is_users(frame) else "library")
        for frame in frames
        for name, value in locals_of(frame).items()
    ]


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, `f_locals` fills a dictionary that stays with the frame, and is also what `locals()` gives.

    So it is emptied again, or it would keep each tensor alive. A function that uses it is left alone, as is one
    that is being debugged: Python would copy the emptied dictionary back into its variables.
    """
    code = frame.f_code
    names = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    is_a_copy = sys.version_info < (3, 13)
    is_a_function = code.co_flags & CO_OPTIMIZED  # in any other frame, that dictionary is the variables themselves
    if not is_a_function or (is_a_copy and (frame.f_trace is not None or _calls_locals(code))):
        return {}
    space = frame.f_locals
    found = {name: space[name] for name in sorted(names) if name in space}
    if is_a_copy:
        for name in found:
            del space[name]
    return found


def _calls_locals(code: CodeType) -> bool:
    """Or `vars` with no argument."""
    return not _READ_THE_LOCALS.isdisjoint(code.co_names) and any(
        load.opname == "LOAD_GLOBAL" and load.argval in _READ_THE_LOCALS and "CALL" in after.opname
        for load, after in pairwise(dis.get_instructions(code))
    )


def globals_in(space: dict[str, Any]) -> list[Variable]:
    space = dict.copy(space)
    module = space.get("__name__")
    place = module if type(module) is str and module != "__main__" else None
    named = {name: value for name, value in space.items() if type(name) is str and not name.startswith("__")}
    if "_oh" not in named:
        return [Variable(name, place, value) for name, value in named.items()]
    # IPython keeps the result of cell 3 as _3, and again in Out and _oh, and the latest as _.
    results = {name: named.pop(name) for name in list(named) if _CELL_RESULT.fullmatch(name)}
    again = {id(named["_oh"]), *map(id, results.values())}
    variables = [
        Variable(name, place, value)
        for name, value in named.items()
        if name not in ("Out", "_oh", "_") or id(value) not in again
    ]
    return variables + [Variable(f"Out[{name[1:]}]", None, value, "output") for name, value in results.items()]


def last_error() -> list[Variable]:
    """An interactive Python keeps it for the debugger, with the variables of every function that it ended."""
    return [Variable("sys.last_traceback", None, vars(sys).get("last_traceback"), "traceback")]

"""Condense a thread's stack to the user's lines and the library functions around them. Nothing is judged here."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from itertools import dropwhile, groupby
from types import CodeType
from typing import Any, NamedTuple

from gpu_callbacks.model.packages import (
    COLLECTORS,
    GENERATED_MODULE,
    is_generated,
    is_users_code,
    only_passes_a_call_on,
    transform_in,
)
from gpu_callbacks.model.places import MOST_LINES, Place, UserLine
from gpu_callbacks.record.stacks.bytecode import bytecode_of, line_at
from gpu_callbacks.record.stacks.frames import Frame

# The innermost library functions show what the work is. Of the others, we keep where the stack enters and leaves each
# package, so that a deep stack stays small.
INNERMOST_KEPT = 6
MOST_STACKS_KEPT = 500  # a cache: it is emptied when full, so that our memory does not grow with the fit
_COMPREHENSIONS = ("<genexpr>", "<listcomp>", "<dictcomp>", "<setcomp>")
_PASS_THROUGH = ("gpu_callbacks.", "torch._dynamo.eval_frame.", "torch._compile.")
# These never run a part of the user's training, so whatever they call is our own work. An adapter's other functions
# may be wrappers, which pass the user's call on.
_OWN_WORK = ("gpu_callbacks.live.", "gpu_callbacks.record.", "gpu_callbacks.adapters.base.")
_WRAPPERS = ("gpu_callbacks.adapters.", "gpu_callbacks.model.patch.")
_CALLS_THAT_PASS_ON = ("call", "iter", "next")


class _Function(NamedTuple):
    code: CodeType  # kept alive, so that no other object can get its id
    is_users: bool
    name: str
    callback: str | None


class StackReader:
    def __init__(self, callbacks: Mapping[int, str] | None = None, user_file: str | None = None) -> None:
        """`callbacks` names code objects by id. `user_file` is the user's even if it is installed."""
        self._callbacks, self._user_file = callbacks or {}, user_file
        self._functions: dict[int, _Function] = {}
        self._user_lines: dict[tuple[int, int], UserLine] = {}
        # Each stack's place. Its code objects are kept alive, so that no other object can get the ids in the key.
        self._places: dict[tuple[tuple[int, int], ...], tuple[Place, list[CodeType]]] = {}
        self._calls: dict[tuple[int, int], str] = {}
        self._loop_stack: list[CodeType] = []
        self._loop_lines: dict[int, set[int]] = {}

    def note_training_loop(self, stack: list[Frame]) -> None:
        """Call it with the stack at which a batch arrives. The loops on that stack run over steps, not within one."""
        if self._user_file:  # the loop is the user's own, and what it calls to get a batch is within it
            stack = list(dropwhile(lambda frame: not self._function(frame[0], frame[2]).is_users, stack))
        self._loop_stack = [code for code, _, _ in reversed(stack)]
        for code, offset, scope in stack:
            if self._function(code, scope).is_users:
                self._loop_lines[id(code)] = {*self._loop_lines.get(id(code), ()), line_at(code, offset)}
        self._user_lines, self._places = {}, {}

    def read(self, stack: list[Frame]) -> Place:
        """`stack` has the innermost frame first."""
        known, key = self._places, tuple([(id(code), offset) for code, offset, _ in stack])
        if not (found := known.get(key)):
            if len(known) >= MOST_STACKS_KEPT:
                known.clear()
            found = known[key] = self._condense(stack), [code for code, _, _ in stack]
        return found[0]

    def _condense(self, stack: list[Frame]) -> Place:
        frames = [
            (code, offset, scope)
            for code, offset, scope in self._within_the_loop(stack)
            if not only_passes_a_call_on(code.co_filename, code.co_name)
        ]
        if own := self._own_work(frames):
            return Place(below=(own,))
        lines: list[UserLine] = []
        above: list[str] = []
        below: list[str] = []
        callback = inner = None
        for code, offset, scope in frames:
            function = self._function(code, scope)
            callback = function.callback or callback
            if function.name.startswith(_PASS_THROUGH) and not function.is_users and (lines or below):
                continue
            if not function.is_users:
                (above if lines else below).append(function.name)
            elif inner and inner.co_name in _COMPREHENSIONS and inner in code.co_consts:
                lines[-1] = self._in_comprehension(lines[-1], code, offset)
            else:
                lines.append(self._user_line(code, offset))
            inner = code if function.is_users else None
        call = self._running(*frames[0]) if frames else None
        return Place(tuple(lines[:MOST_LINES]), _condensed(above, 1), _condensed(below, INNERMOST_KEPT), call, callback)

    def _own_work(self, frames: list[Frame]) -> str | None:
        """The function of ours that this stack works for, if any. No line of the user's is to blame for that time."""
        names = [self._function(code, scope).name for code, _, scope in frames]
        ends_in_a_wrapper = names and names[0].startswith(_WRAPPERS)
        if ends_in_a_wrapper and self._running(*frames[0]) not in _CALLS_THAT_PASS_ON:
            return names[0]
        return next((name for name in names if name.startswith(_OWN_WORK)), None)

    def copies(self) -> list[Place]:
        """The calls of `.to` and `.cuda` that run in every step, in the user's functions that were seen."""
        found = []
        for function in [function for function in self._functions.copy().values() if function.is_users]:
            bytecode, holds_the_loop = bytecode_of(function.code), id(function.code) in self._loop_lines
            for offset, call in bytecode.moves().items():
                if not holds_the_loop or bytecode.loop_over(offset, set()) is not None:
                    found.append(Place((self._user_line(function.code, offset),), call=call))
        return list(dict.fromkeys(found))

    def _within_the_loop(self, stack: list[Frame]) -> list[Frame]:
        """The stack without the frames that merely lead to the training loop, or to a worker's loop."""
        for depth, (code, _, _) in enumerate(stack):
            if code.co_name == "_worker_loop":
                return stack[:depth]
        shared = 0
        for (code, _, _), loop_code in zip(reversed(stack), self._loop_stack, strict=False):
            if code is not loop_code:
                break
            shared += 1
        return stack[: len(stack) - max(0, shared - 1)]

    def _user_line(self, code: CodeType, offset: int) -> UserLine:
        known, key = self._user_lines, (id(code), offset)
        if key not in known:
            loop_over = bytecode_of(code).loop_over(offset, self._loop_lines.get(id(code), set()))
            known[key] = UserLine(code.co_filename, line_at(code, offset), code.co_name, loop_over)
        return known[key]

    def _in_comprehension(self, inner: UserLine, code: CodeType, offset: int) -> UserLine:
        """A comprehension is a loop of the function that holds it."""
        outer = self._user_line(code, offset)
        variables = {*bytecode_of(code).locals_on(outer.line), *(outer.loop_over or "").split()}
        return UserLine(inner.file, inner.line, outer.function, " ".join(sorted(variables)))

    def _running(self, code: CodeType, offset: int, scope: dict[str, Any]) -> str:
        if (key := (id(code), offset)) not in self._calls:
            self._calls[key] = bytecode_of(code).running(offset, scope)
        return self._calls[key]

    def _function(self, code: CodeType, scope: dict[str, Any]) -> _Function:
        return self._functions.get(id(code)) or self._learn(code, str(scope.get("__name__")))

    def _learn(self, code: CodeType, module: str) -> _Function:
        file = code.co_filename
        is_users = file == self._user_file or is_users_code(file, module)
        name = f"{GENERATED_MODULE if is_generated(file) else module}.{getattr(code, 'co_qualname', code.co_name)}"
        self._functions[id(code)] = function = _Function(code, is_users, name, self._callbacks.get(id(code)))
        return function


def _condensed(innermost_first: list[str], kept_whole: int) -> tuple[str, ...]:
    """The innermost `kept_whole` functions, those that name their work, and each library's first and last.

    The outermost comes first, and each comes once.
    """
    names = [
        *innermost_first[:kept_whole],
        *(name for name in innermost_first if transform_in(name) or name.endswith(COLLECTORS)),
    ]
    for _, group in groupby(innermost_first, _part_of_a_library):
        run = list(group)
        names += [run[0], run[-1]]
    return tuple(name for name in dict.fromkeys(reversed(innermost_first)) if name in names)


def _part_of_a_library(name: str) -> list[str]:
    """The modules of torch and of transformers differ as much as whole libraries do."""
    parts = name.split(".")
    if name.startswith("torch.utils."):  # as in torch.utils.data.sampler
        return parts[:4]
    return parts[:2] if parts[0] in ("torch", "transformers") else parts[:1]


def name_callbacks(callbacks: Iterable[Any]) -> dict[int, str]:
    """The id of each method's code, with its callback's name. Code that two callbacks share names neither."""
    owners: dict[int, set[str]] = {}
    for callback in callbacks:
        bases = [
            base for base in type(callback).__mro__ if not base.__module__.startswith(("gpu_callbacks", "fastcore"))
        ]
        spaces = [vars(base) for base in bases if base.__name__ != "Callback"] + [getattr(callback, "__dict__", {})]
        for member in (member for space in spaces for member in space.values()):
            if inspect.isfunction(member) and (code := getattr(inspect.unwrap(member), "__code__", None)):
                owners.setdefault(id(code), set()).add(type(callback).__name__)
    return {code: names.pop() for code, names in owners.items() if len(names) == 1}

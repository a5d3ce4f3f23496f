"""Read what a frame is running from its bytecode, since its source may not be at hand.

A running call is named as it is written: `torch.cat` and `float` for functions that a global name gives, `.item` for a
method of anything else. Other instructions are `[]`, `if`, `format`, `operator`, or `python` between calls.
"""

from __future__ import annotations

import builtins
import dis
import re
import sys
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from types import BuiltinFunctionType, CodeType, ModuleType
from typing import Any, NamedTuple

_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_METHOD")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME")
_LOCALS = ("LOAD_FAST", "LOAD_DEREF")
_ASSIGNING = ("UNPACK", "STORE_FAST", "STORE_DEREF", "EXTENDED_ARG")
_PREPARING = ("PRECALL", "PUSH_NULL", "KW_NAMES", "EXTENDED_ARG")
# Python 3.10 has no separate instruction for a conditional jump back, so there a test cannot be told from a loop.
_TESTS = ("POP_JUMP_FORWARD_IF", "TO_BOOL", "UNARY_NOT", *(("POP_JUMP_IF",) if sys.version_info >= (3, 12) else ()))
_DTYPES = ("dtype", "float", "half", "double", "long", "int", "uint", "bfloat", "bool")
MOVES = (".to", ".cuda")
MOST_FUNCTIONS_KEPT = 512  # more than a training loop passes through, and a limit for code that is generated as it runs


class _Loop(NamedTuple):
    offsets: range
    lines: frozenset[int]
    variables: frozenset[str]


class Bytecode:
    def __init__(self, code: CodeType) -> None:
        self._code, self._instructions = code, list(_simple_instructions(code))
        self._offsets = [one.offset for one in self._instructions]
        self._loops = [loop for index in range(len(self._offsets)) if (loop := self._loop_at(index))]

    def running(self, offset: int, scope: dict[str, Any]) -> str:
        index = max(0, bisect_right(self._offsets, offset) - 1)
        if self._instructions[index].opname == "PRECALL":
            index += 1
        instruction = self._instructions[index]
        if instruction.opname in _CALLS:
            return self._call(index, scope)
        if instruction.opname == "CALL_FUNCTION_EX":
            return "call"
        if instruction.opname.endswith(("SUBSCR", "_SLICE")) or instruction.argrepr == "[]":
            return "[]"
        # From Python 3.13 on, the comparison in `if a > b` also converts its result to a bool.
        if instruction.opname.startswith(_TESTS) or instruction.argrepr.startswith("bool("):
            return "if"
        if instruction.opname.startswith("FORMAT_"):
            return "format"
        return "operator" if instruction.opname.startswith(("BINARY", "INPLACE", "COMPARE", "UNARY")) else "python"

    def calls(self) -> dict[int, str]:
        """The name of each call, by offset."""
        calls = (one.offset for one in self._instructions if one.opname in (*_CALLS, "CALL_FUNCTION_EX"))
        return {offset: self.running(offset, {}) for offset in calls}

    def moves(self) -> dict[int, str]:
        """The calls of `.to` and `.cuda`, by offset."""
        return {offset: call for offset, call in self.calls().items() if call.partition("(")[0] in MOVES}

    def loop_over(self, offset: int, outer_lines: set[int]) -> str | None:
        """The local variables that the loops around this offset run over. Loops around `outer_lines` do not count."""
        around = [loop for loop in self._loops if offset in loop.offsets and loop.lines.isdisjoint(outer_lines)]
        return " ".join(sorted({name for loop in around for name in loop.variables})) if around else None

    def locals_on(self, line: int) -> frozenset[str]:
        loads = [one for one in self._instructions if one.opname.startswith(_LOCALS)]
        return frozenset({one.argval for one in loads if line_at(self._code, one.offset) == line} - {"self", ".0"})

    def _loop_at(self, index: int) -> _Loop | None:
        instruction = self._instructions[index]
        variables: frozenset[str] = frozenset()
        if instruction.opname == "FOR_ITER":
            offsets = range(instruction.offset, instruction.argval)
            if not self._calls_its_items(index, offsets):
                variables = self.locals_on(line_at(self._code, instruction.offset))
        elif self._ends_a_while_loop(instruction):
            offsets = range(instruction.argval, instruction.offset + 1)
        else:
            return None
        lines = {line for start, _, line in self._code.co_lines() if line and start in offsets}
        return _Loop(offsets, frozenset({*lines, line_at(self._code, offsets.start)}), variables)

    def _ends_a_while_loop(self, jump: dis.Instruction) -> bool:
        if "JUMP" not in jump.opname or "NO_INTERRUPT" in jump.opname or jump.argval > jump.offset:
            return False
        # An exception handler also jumps back, from beyond the function's return.
        between = [one for one in self._instructions if jump.argval <= one.offset <= jump.offset]
        return not any(one.opname.startswith("RETURN") for one in between)

    def _calls_its_items(self, index: int, offsets: range) -> bool:
        """Whether the loop calls what it runs over, as `for layer in layers: x = layer(x)` does."""
        body = [(at, one) for at, one in enumerate(self._instructions) if one.offset in offsets]
        targets = takewhile(lambda one: one.opname.startswith(_ASSIGNING), self._instructions[index + 1 :])
        items = {one.argval for one in targets if one.opname.startswith("STORE")}
        callees = (self._instructions[self._callee(at)] for at, one in body if one.opname in _CALLS)
        return any(callee.opname.startswith(_LOCALS) and callee.argval in items for callee in callees)

    def _callee(self, call: int) -> int:
        """The index of the last instruction that loads the function, which is the one before the arguments."""
        instruction = self._instructions[call]
        missing, index = (instruction.arg or 0) + int(instruction.opname.endswith("_KW")), call - 1
        if self._instructions[index].opname == "PRECALL":
            index -= 1
        while index > 0 and (missing > 0 or self._instructions[index].opname in _PREPARING):
            one = self._instructions[index]
            missing -= dis.stack_effect(one.opcode, one.arg, jump=False)
            index = self._before(index)
        return index

    def _before(self, index: int) -> int:
        """The index of the instruction that ran before this one. Before an `else` branch, that is the test."""
        if not self._instructions[index - 1].opname.startswith(("JUMP_FORWARD", "RETURN")):
            return index - 1
        earlier, offset = enumerate(self._instructions[:index]), self._offsets[index]
        return max((at for at, one in earlier if "JUMP" in one.opname and one.argval == offset), default=index - 1)

    def _call(self, call: int, scope: dict[str, Any]) -> str:
        callee = index = self._callee(call)
        attributes: list[str] = []
        while self._instructions[index].opname in _ATTRIBUTES:
            attributes.insert(0, self._instructions[index].argval)
            index -= 1
        root = self._instructions[index]
        if root.opname in _GLOBALS and (known := _global_name(root.argval, scope)):
            return ".".join([known, *attributes])
        if not attributes:
            return "call"
        name = f".{attributes[-1]}"
        return name + self._how_it_moves(callee, call) if name in MOVES else name

    def _how_it_moves(self, callee: int, call: int) -> str:
        arguments = self._instructions[callee + 1 : call]
        constants = [
            self._code.co_consts[one.arg or 0] for one in arguments if one.opname in ("KW_NAMES", "LOAD_CONST")
        ]
        if any(isinstance(names, tuple) and "non_blocking" in names for names in constants):
            return "(non_blocking)"
        names = [one.argval.lower() for one in arguments if isinstance(one.argval, str)]
        is_type = names and (names[-1].rstrip("0123456789") in _DTYPES or names[-1].endswith("dtype"))
        return "(dtype)" if is_type and self._instructions[call].arg == 1 else ""


def _simple_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Python 3.13 and newer fuse two loads or stores into one, such as STORE_FAST_LOAD_FAST. This splits them again."""
    for instruction in dis.get_instructions(code):
        parts = re.findall("(?:LOAD|STORE)_FAST", instruction.opname)
        if len(parts) < 2:
            yield instruction
            continue
        for name, variable in zip(parts, instruction.argval, strict=True):
            yield instruction._replace(opname=name, opcode=dis.opmap[name], argval=variable)


def _global_name(name: str, scope: dict[str, Any]) -> str | None:
    """The full name of a global that is a module or a compiled function, found without running the user's code."""
    if name not in scope:
        return name if hasattr(builtins, name) else None
    value = scope[name]
    if issubclass(type(value), ModuleType):
        return str(object.__getattribute__(value, "__name__"))
    return f"{value.__module__}.{value.__name__}" if type(value) is BuiltinFunctionType and value.__module__ else None


def line_at(code: CodeType, offset: int) -> int:
    return next((line for start, end, line in code.co_lines() if start <= offset < end), None) or code.co_firstlineno


@lru_cache(MOST_FUNCTIONS_KEPT)
def bytecode_of(code: CodeType) -> Bytecode:
    return Bytecode(code)

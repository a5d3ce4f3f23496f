"""Find the objects that fetching a sample can reach, without running any of the user's code.

So types are tested with `type()`, since `isinstance` may run a `__class__` property, and containers are read through
the methods of the built-in type that they extend.
"""

from __future__ import annotations

import dis
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import (
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

import numpy as np
import torch

from gpu_callbacks.model.packages import is_users_code, package_of

# The walk delays the first batch, so these limits keep it short however large the dataset is.
MOST_OBJECTS = 1000  # the nearest ones are visited first, and a dataset's files and tensors are near
MOST_ITEMS = 16  # of a container: the items of a longer one are taken to be alike
MOST_FIELDS = 64  # of a dictionary, whose items may all differ, as settings do
MOST_BYTECODE = 3000  # bytes in all, since decoding them is the slowest part
_ENTRY_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__")
_CALLED_BY_LIBRARIES = ("__next__", "forward", "transform", "encodes")
_LEAVES = (type(None), bool, int, float)
# The attributes of these packages' objects are logs or machinery, and never the samples.
_UNOPENED_PACKAGES = ("logging", "tqdm", "gpu_callbacks", "plum", "typing", "inspect", "pandas", "pathlib", "numpy")


class Reached(NamedTuple):
    value: Any
    is_used: bool = True  # False for what a dataset merely holds, and its code does not name
    words: frozenset[str] = frozenset()  # the names and strings in the user's code that led here


def is_a(value: Any, kind: type | tuple[type, ...]) -> bool:
    return issubclass(type(value), kind)


def is_a_named(value: Any, class_name: str) -> bool:
    """Like `is_a`, for a class that we do not import."""
    return any(base.__name__ == class_name for base in type(value).__mro__)


def fields_of(value: Any) -> dict[str, Any]:
    """An object's own attributes, and a torch module's parts."""
    fields: dict[str, Any] = {}
    for base in type(value).__mro__:
        space = vars(base)
        if type(space.get("__dict__")) in (GetSetDescriptorType, MemberDescriptorType):
            own = space["__dict__"].__get__(value)
            if is_a(own, dict):  # a class has a mappingproxy instead
                fields.update(islice(dict.items(own), MOST_OBJECTS))
        if "__slots__" in space:
            for name, slot in space.items():
                if type(slot) is MemberDescriptorType:
                    with suppress(AttributeError):
                        fields[name] = slot.__get__(value)
    if is_a(value, torch.nn.Module):
        for parts in ("_parameters", "_buffers", "_modules"):
            if is_a(fields.get(parts), dict):
                fields.update(dict.items(fields.pop(parts)))
    return fields


def _package_of(value: Any) -> str:
    return package_of(str(type(value).__module__))


def is_users_function(function: FunctionType) -> bool:
    return is_users_code(function.__code__.co_filename, str(function.__globals__.get("__name__")))


def with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from with_inner_code(constant)


def _words_in(function: FunctionType) -> frozenset[str]:
    if not is_users_function(function):
        return frozenset()
    codes = list(with_inner_code(function.__code__))
    strings = [constant for code in codes for constant in code.co_consts if type(constant) is str]
    return frozenset([*strings, *(name for code in codes for name in code.co_names)])


def _function_of(member: Any) -> FunctionType | None:
    """The plain function behind a method, a property or a decorated function."""
    if type(member) is property:
        member = member.fget
    elif type(member) in (staticmethod, classmethod):
        member = member.__func__
    if type(member) is not FunctionType:
        return None
    wrapped = vars(member).get("__wrapped__")
    return wrapped if type(wrapped) is FunctionType else member


def _is_a_method(member: Any) -> bool:
    return type(member) in (FunctionType, property, staticmethod, classmethod, WrapperDescriptorType)


def _some_items(kind: Any, sequence: Any) -> list[Any]:
    size = kind.__len__(sequence)
    positions = range(size) if size <= MOST_ITEMS else (0, size // 2, size - 1)
    return [kind.__getitem__(sequence, position) for position in positions]


def _first_cells(table: Any) -> list[Any]:
    kind = type(table).__name__
    if kind == "DataFrame" and table.size:
        return [table.iat[0, column] for column in range(min(table.shape[1], MOST_ITEMS))]
    return [table.iat[0]] if kind == "Series" and table.size else []


class Walk:
    """Iterate it for each object, nearest first. `words` then has all names and strings of the code on the way."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.words: set[str] = set()
        self._waiting = deque(Reached(root) for root in roots)
        self._bytecode_left = MOST_BYTECODE

    def __iter__(self) -> Iterator[Reached]:
        seen: dict[tuple[int, bool], Any] = {}  # the values are kept alive, so that no other object gets their ids
        while self._waiting and len(seen) < MOST_OBJECTS:
            reached = self._waiting.popleft()
            key = id(reached.value), reached.is_used
            if type(reached.value) in _LEAVES or key in seen:
                continue
            seen[key] = reached.value
            yield reached
            if len(self._waiting) < MOST_OBJECTS:
                self._waiting.extend(self._next_to(reached))

    def _next_to(self, reached: Reached) -> list[Reached]:
        value, is_used, words = reached
        if is_a(value, (str, bytes, type, torch.Tensor)):
            return []
        if type(value) is FunctionType:
            return self._in_function(value, words) if is_used else []
        if type(value) is MethodType:
            return self._in_object(Reached(value.__self__, is_used, words), value.__func__)
        if type(value) is ModuleType:
            file = vars(value).get("__file__")
            is_users = type(file) is str and is_users_code(file, str(vars(value).get("__name__")))
            return [Reached(vars(value)[word], True, words) for word in words & vars(value).keys()] if is_users else []
        inside = self._in_container(reached)
        if type(value) in (list, tuple, dict) or _package_of(value) in _UNOPENED_PACKAGES:
            return inside
        return inside + self._in_object(reached)

    def _in_container(self, reached: Reached) -> list[Reached]:
        value, is_used, words = reached
        items: Iterable[Any] = ()
        if is_a(value, dict):
            pairs = list(islice(dict.items(value), MOST_FIELDS))
            named = {key for key, _ in pairs if type(key) is str and key in words}
            if named:  # then it is a record of settings or fields, and the others are not used
                return [Reached(item, is_used and type(key) is str and key in named, words) for key, item in pairs]
            items = [item for _, item in pairs[:MOST_ITEMS]]
        elif is_a(value, list):
            items = _some_items(list, value)
        elif is_a(value, tuple):
            items = _some_items(tuple, value)
        elif type(value) is deque:
            items = _some_items(deque, value)
        elif type(value) is partial:
            items = [value.func, *value.args, *value.keywords.values()]
        elif type(value) is np.ndarray and value.dtype.kind in "OU":
            items = value.flat[:: max(1, value.size // MOST_ITEMS)].tolist()
        elif _package_of(value) == "pandas":
            items = _first_cells(value)
        elif _package_of(value) == "plum":  # it holds the functions of a fastai transform
            items = [fields_of(value).get(name) for name in ("_f", "_pending", "_resolved")]
        return [Reached(item, is_used, words) for item in items]

    def _in_function(self, function: FunctionType, callers_words: frozenset[str]) -> list[Reached]:
        own_words = _words_in(function)
        self.words |= own_words
        values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is not filled yet
                values.append(cell.cell_contents)
        if own_words:
            values += [function.__globals__.get(name) for name in self._globals_in(function)]
        return [Reached(value, True, own_words or callers_words) for value in values]

    def _globals_in(self, function: FunctionType) -> Iterator[str]:
        """`co_names` also holds attributes, and `self.x` must not be taken for the loop's batch `x`."""
        for code in with_inner_code(function.__code__):
            self._bytecode_left -= len(code.co_code)
            if self._bytecode_left > 0:
                yield from (one.argval for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL")

    def _in_object(self, reached: Reached, bound_method: Any = None) -> list[Reached]:
        """Everything that a dataset or a transform holds. Of other objects, such as a trainer, what the code names."""
        value, is_used, words = reached
        spaces = [vars(base) for base in type(value).__mro__[:-1]]
        is_entered = any(name in space for space in spaces for name in _ENTRY_METHODS) and not bound_method
        if is_entered:
            words |= {*_ENTRY_METHODS, *_CALLED_BY_LIBRARIES}
        methods = _users_methods(spaces, words, bound_method) if is_used else []
        own_words = frozenset(word for method in methods for word in _words_in(method))
        words |= own_words
        class_fields = {name: space[name] for space in reversed(spaces) for name in words & space.keys()}
        fields = {name: item for name, item in class_fields.items() if not _is_a_method(item)} | fields_of(value)
        found = [Reached(method, True, words) for method in methods]
        for name, item in fields.items():
            if name in words:
                found.append(Reached(item, is_used, words))
            elif is_entered:
                # A library's code is not read, so it is taken to use all that it holds.
                found.append(Reached(item, is_used and (not own_words or _is_a_part(item)), words))
        return found


def _users_methods(spaces: list[Any], names: frozenset[str], bound_method: Any) -> list[FunctionType]:
    """The methods with these names, and those that they name in turn."""
    first = _function_of(bound_method)
    methods = [first] if first else []
    waiting, known = list(names | (_words_in(first) if first else set())), set()
    while waiting:
        if (name := waiting.pop()) in known or name == "__init__":
            continue
        known.add(name)
        for space in spaces:
            if name in space and (method := _function_of(space[name])) and (words := _words_in(method)):
                methods.append(method)
                waiting += words
    return methods


def _is_a_part(item: Any) -> bool:
    """Whether it is a transform or an inner dataset, which a library's base class may use without our seeing it."""
    return callable(item) or is_a(item, torch.utils.data.Dataset)

"""The globals, closure variables, class attributes and slots that the user's code can rebind."""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from gpu_callbacks.model.packages import is_users_code, package_of
from gpu_callbacks.record.data.reachable import with_inner_code

UNSET = object()


class Variable(NamedTuple):
    name: str
    read: Callable[[], Any]
    write: Callable[[Any], object]
    delete: Callable[[], object]

    def value(self) -> Any:
        try:
            return self.read()
        except (LookupError, AttributeError, ValueError):  # an empty closure cell raises ValueError
            return UNSET

    def restore(self, value: Any) -> None:
        if self.value() is not value:
            self.delete() if value is UNSET else self.write(value)


def item_of(container: Any, key: Any) -> Variable:
    kind: Any = dict if isinstance(container, dict) else type(container)
    methods = kind.__getitem__, kind.__setitem__, kind.__delitem__
    return Variable(str(key), *(partial(method, container, key) for method in methods))


def variables_of_function(function: FunctionType) -> Iterator[Variable]:
    """Its closure, the globals that it names, and those of the user's other modules, as in `config.step`."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield Variable(name, *(partial(method, cell, "cell_contents") for method in (getattr, setattr, delattr)))
    for code in with_inner_code(function.__code__):
        for name in {one.argval for one in dis.get_instructions(code) if one.opname.endswith("_GLOBAL")}:
            yield item_of(function.__globals__, name)
            if is_users_module(module := function.__globals__.get(name)):
                yield from (item_of(vars(module), word) for word in vars(module).keys() & code.co_names)


def variables_of_class(kind: type) -> Iterator[Variable]:
    """The attributes and methods of the class, and of its bases that the user wrote."""
    for base in filter(is_users_class, kind.__mro__):
        for name, value in vars(base).items():
            if type(value) is FunctionType or not name.startswith("__"):
                read = partial(vars(base).__getitem__, name)
                yield Variable(name, read, partial(type.__setattr__, base, name), partial(type.__delattr__, base, name))


def slots_of(value: Any) -> Iterator[Variable]:
    for base in type(value).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is MemberDescriptorType:
                yield Variable(name, *(partial(one, value) for one in (slot.__get__, slot.__set__, slot.__delete__)))


def is_users_class(kind: type) -> bool:
    return kind.__module__ == "__main__" or is_users_module(sys.modules.get(kind.__module__))


def is_users_module(module: Any) -> bool:
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    return file is not None and package_of(module.__name__) != "gpu_callbacks" and is_users_code(file, module.__name__)

"""Follow variables to the GPU memory that each one holds. None of the user's code runs, and the GPU is asked nothing.

As in `record/data/reachable.py`, only types are tested, and containers are read through the built-in type.
"""

from __future__ import annotations

import gc
import heapq
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import count, islice
from time import thread_time
from types import CellType, FrameType, FunctionType, MethodType, ModuleType, TracebackType
from typing import Any, NamedTuple

import torch

from gpu_callbacks.model.packages import is_users_code, package_of
from gpu_callbacks.record.data.reachable import fields_of, is_a, is_users_function
from gpu_callbacks.record.memory.variables import Variable, globals_in

LONGEST_SEARCH_S = 0.25  # of CPU time: several times what a model with its trainer takes
VISITS_TO_A_CLOCK = 16  # reading the clock costs as much as a visit
PROBED_ITEMS = 64  # of a longer container: if none of these leads to the GPU, the others are not looked at
MOST_ITEMS = 200_000  # of one container: more could not be visited in the time
MOST_DOTS = 4  # in a name, which would otherwise grow along a chain of objects
_CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_LEAVES = frozenset(map(id, (type(None), bool, int, float, str, bytes)))
_BUILT_IN = frozenset(map(id, (*_CONTAINERS, OrderedDict)))
_WRAPPERS = (MethodType, CellType, partial, type(lru_cache(len)), BaseException, TracebackType, FrameType)
# These hold no tensors of their own, and lead to much else. A shell holds every variable a second time.
_UNOPENED = ("gpu_callbacks", "IPython", "ipykernel", "logging", "numpy", "pandas", "matplotlib", "typing", "plum")
_TENSOR: Any = torch._C.TensorBase  # its attributes are read directly, since a subclass may have its own


class Name(NamedTuple):
    """What the user would call a holder. The items of a container go by the container's name."""

    text: str
    place: str | None
    kind: str
    is_final: bool = False
    root: int = 0  # the number of the variable that leads here, where each is searched apart

    def final(self) -> Name:
        return self if self.is_final else self._replace(is_final=True)


@dataclass
class Held:
    blocks: dict[int, int] = field(default_factory=dict)  # bytes by address
    in_graph: int = 0  # the bytes that only an autograd graph keeps

    @property
    def bytes(self) -> int:
        return sum(self.blocks.values())


class _Class(NamedTuple):
    container: Any  # the built-in one that it extends
    is_opened: bool
    is_users: bool
    is_a_callback: bool
    is_a_metric: bool
    saved: list[str]  # for a node of a graph: the attributes with what it keeps for the backward pass


class Search:
    """Nearest objects first; then graphs and the rest of long containers, smallest first, until the time is up.

    A block counts for the first name that reaches it. With `apart`, it counts for every variable that does.
    """

    def __init__(self, apart: bool = False) -> None:
        self.held: dict[Name, Held] = defaultdict(Held)
        self.unfinished: set[Name] | None = set()  # names that may hold more; None if any may
        self.roots: list[Name] = []
        self._apart = apart
        self._waiting: deque[tuple[Name, Any]] = deque()
        self._later: list[tuple[int, int, Name, Any]] = []
        self._order, self._visits = count(), count()
        self._seen: dict[int, dict[int, Any]] = defaultdict(dict)  # by root. It holds each object, so no id is reused
        self._addresses: dict[int, set[int]] = defaultdict(set)
        self._spaces: set[int] = set()
        self._classes: dict[int, _Class] = {}
        self._ends_at = thread_time() + LONGEST_SEARCH_S

    def add(self, variables: Iterable[Variable]) -> None:
        for name, place, value, kind in variables:
            if _may_hold(value):
                root = Name(name, place, kind, kind in ("output", "traceback"), len(self.roots) * self._apart)
                self.roots.append(root)
                self._waiting.append((root, value))

    def add_globals(self, space: dict[str, Any]) -> None:
        if id(space) not in self._spaces:
            self._spaces.add(id(space))
            self.add(globals_in(space))

    def run(self) -> None:
        """Afterwards the search holds names and numbers only."""
        try:
            with torch._C.DisableTorchFunction():
                self._run()
        finally:
            for objects in (self._waiting, self._later, self._seen):
                objects.clear()

    def _run(self) -> None:
        if not self._visit_the_waiting():
            self.unfinished = None
            return
        while self._later:
            _, _, name, value = heapq.heappop(self._later)
            if name in self.held:
                kind = self._class_of(type(value)).container
                self._wait(name, _items_of(kind, value, MOST_ITEMS) if kind else [value])
            if not self._visit_the_waiting():
                self.unfinished = {name, *(one for _, _, one, _ in self._later if one in self.held)}
                return

    def _visit_the_waiting(self) -> bool:
        while self._waiting:
            if not next(self._visits) % VISITS_TO_A_CLOCK and thread_time() > self._ends_at:
                return False
            name, value = self._waiting.popleft()
            if id(value) not in (seen := self._seen[name.root]):
                seen[id(value)] = value
                with suppress(Exception):  # it may be of any class, or another thread may be changing it
                    self._visit(name, value)
        return True

    def _wait(self, name: Name, values: Iterable[Any]) -> None:
        self._waiting.extend((name, value) for value in values if _may_hold(value))

    def _visit(self, name: Name, value: Any) -> None:
        if is_a(value, torch.Tensor):
            self._visit_tensor(name.final(), value)
        elif type(value) is FunctionType:
            self._visit_function(name, value)
        elif is_a(value, ModuleType):
            space = vars(ModuleType)["__dict__"].__get__(value)  # asked in any other way, a lazy module would load
            if type(file := space.get("__file__")) is str and is_users_code(file, str(space.get("__name__"))):
                self.add_globals(space)
        elif is_a(value, type):
            if self._class_of(value).is_users:
                self._visit_fields(Name(value.__name__, None, "tensors", root=name.root), dict(vars(value)))
        elif is_a(value, _WRAPPERS):
            # A frame of Python 3.10 also refers to its globals, and to the frames that called it.
            inside = (one for one in gc.get_referents(value) if not (type(one) is dict and "__name__" in one))
            is_a_frame = type(value) is FrameType
            self._wait(name.final(), (one for one in inside if not (is_a_frame and type(one) is FrameType)))
        elif _is_a_node(value):
            self._visit_node(name, value)
        else:
            self._visit_object(name, value)

    def _visit_tensor(self, name: Name, tensor: torch.Tensor, in_graph: bool = False) -> None:
        node = _TENSOR.grad_fn.__get__(tensor)
        if not (block := _block_of(tensor)):
            if node is None:
                return
        elif block[0] not in (addresses := self._addresses[name.root]):
            addresses.add(block[0])
            self.held[name].blocks[block[0]] = block[1]
            self.held[name].in_graph += block[1] * in_graph
        if node is not None and not in_graph:
            self.held.setdefault(name, Held())
            heapq.heappush(self._later, (PROBED_ITEMS, next(self._order), name, node))
        elif node is None and (gradient := _TENSOR.grad.__get__(tensor)) is not None:
            self._visit_tensor(name, gradient, in_graph)

    def _visit_node(self, name: Name, node: Any) -> None:
        """`_saved_*` would run the hooks of checkpointing, and so a forward pass. `_raw_saved_*` runs nothing."""
        self._wait(name, (earlier for earlier, _ in node.next_functions))
        kept = [node.variable] if type(node).__name__ == "AccumulateGrad" else []
        for attribute in self._class_of(type(node)).saved:
            with suppress(RuntimeError):  # a backward pass has freed it
                saved = getattr(node, attribute)
                # Older releases of torch give no `data`. There a graph's size stays unknown.
                kept += [getattr(one, "data", None) for one in (saved if type(saved) is tuple else [saved])]
        if is_a(node, torch.autograd.function.BackwardCFunction):
            kept += fields_of(node).values()
        for tensor in kept:
            if is_a(tensor, torch.Tensor):
                self._visit_tensor(name, tensor, in_graph=True)

    def _visit_function(self, name: Name, function: FunctionType) -> None:
        """A hook or a method may keep tensors in a variable of the function that made it, or of its module."""
        if is_users_function(function):
            self.add_globals(function.__globals__)
            for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                with suppress(ValueError):  # it is not filled yet
                    inner = Name(variable, function.__name__, "tensors", root=name.root)
                    self._wait(inner, [cell.cell_contents])

    def _visit_object(self, name: Name, value: Any) -> None:
        kind = self._class_of(type(value))
        if not kind.is_opened:
            return
        if kind.is_a_metric and name.kind in ("tensors", "library"):
            name = name._replace(kind="metric", is_final=True)
        if kind.container:
            self._wait(name.final(), _items_of(kind.container, value, PROBED_ITEMS))
            if (size := kind.container.__len__(value)) > PROBED_ITEMS:
                heapq.heappush(self._later, (size, next(self._order), name.final(), value))
            if type(value) is kind.container:
                return
        if kind.is_users:
            self._wait(name, type(value).__mro__)
            if kind.is_a_callback or not name.is_final:
                name = Name("self", type(value).__name__, "tensors", root=name.root)
        self._visit_fields(name, fields_of(value))

    def _visit_fields(self, name: Name, fields: dict[str, Any]) -> None:
        if name.is_final or name.text.count(".") >= MOST_DOTS:
            return self._wait(name.final(), fields.values())
        for label, value in fields.items():
            if type(label) is str and _may_hold(value):
                text = f"{name.text}[{label}]" if label.isdigit() else f"{name.text}.{label}"
                self._waiting.append((Name(text, name.place, name.kind, False, name.root), value))
        return None

    def _class_of(self, kind: type) -> _Class:
        if id(kind) not in self._classes:
            self._classes[id(kind)] = _describe(kind)
        return self._classes[id(kind)]


def _may_hold(value: Any) -> bool:
    """Most attributes of a model are numbers, or empty tables of hooks."""
    kind = id(type(value))
    return kind not in _LEAVES and (kind not in _BUILT_IN or len(value) > 0)


def _block_of(tensor: torch.Tensor) -> tuple[int, int] | None:
    """The address and the size of its memory, if that is on a GPU. No two GPUs have the same address."""
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    if not (is_plain and _TENSOR.is_cuda.__get__(tensor) and _TENSOR.layout.__get__(tensor) == torch.strided):
        return None
    storage = _TENSOR.untyped_storage(tensor)
    return storage.data_ptr(), storage.nbytes()


def _is_a_node(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, torch.autograd.function.BackwardCFunction) or (
        kind.__base__ is object and type(vars(kind).get("next_functions")) is type(_TENSOR.grad_fn)
    )


def _describe(kind: type) -> _Class:
    bases = [(package_of(str(vars(base).get("__module__"))), base.__name__) for base in kind.__mro__]
    methods = [one for one in list(vars(kind).values()) if type(one) is FunctionType]
    return _Class(
        container=next((one for one in _CONTAINERS if issubclass(kind, one)), None),
        is_opened=bases[0][0] not in _UNOPENED,
        is_users=any(is_users_function(one) and one.__code__.co_filename != "<string>" for one in methods),
        is_a_callback=any(name.endswith("Callback") for _, name in bases),
        is_a_metric=("torchmetrics", "Metric") in bases or ("torchmetrics", "MetricCollection") in bases,
        saved=[name for base in kind.__mro__ for name in list(vars(base)) if name.startswith("_raw_saved_")],
    )


def _items_of(kind: Any, container: Any, most: int) -> list[Any]:
    """Up to about `most`, spread evenly. Each copy is made in C, so no other thread changes the container meanwhile."""
    size = kind.__len__(container)
    if kind in (list, tuple):
        return list(kind.__getitem__(container, slice(None, None, -(size // (most + 1) + 1)))[::-1])
    items = dict.values(container) if kind is dict else kind.__iter__(container)
    return list(islice(items, 0, MOST_ITEMS, min(size, MOST_ITEMS) // (most + 1) + 1))

"""How each kind of value is copied, and written back in place so that every reference to it stays valid."""

from __future__ import annotations

import array
import mmap
import operator
import random
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from gpu_callbacks.model.packages import package_of
from gpu_callbacks.model.units import MIB
from gpu_callbacks.record.data.reachable import is_a

Undo = Callable[[], object]
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
COMPARED_AT_ONCE_MIB = 16  # comparing arrays makes a temporary copy, which this keeps small
_HOOKS_OF_A_TENSOR = ("_backward_hooks", "_post_accumulate_grad_hooks")


def saved_generator(generator: Any) -> Undo:
    if is_a(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if is_a(generator, random.SystemRandom):
        return lambda: None
    if is_a(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())


def saved_position(file: Any) -> Undo:
    with suppress(OSError, ValueError):  # a pipe, or a file that is closed
        if not file.writable():
            return partial(_seek, file, file.tell())
    return lambda: None


def _seek(file: Any, position: int) -> None:
    if not file.closed:
        file.seek(position)


def saved_dict(mapping: Any) -> Undo:
    """It is restored with the built-in type's methods, since those of a subclass may refuse changes."""
    kind: Any = OrderedDict if is_a(mapping, OrderedDict) else dict
    return partial(_restore_dict, kind, mapping, dict(kind.items(mapping)))


def _restore_dict(kind: Any, mapping: Any, saved: dict[Any, Any]) -> None:
    if not (are_the_same(kind.keys(mapping), saved) and are_the_same(kind.values(mapping), saved.values())):
        kind.clear(mapping)
        for key, item in saved.items():
            kind.__setitem__(mapping, key, item)


def saved_items(kind: Any, container: Any) -> Undo:
    """`kind` is list, deque or set."""
    return partial(_restore_items, kind, container, list(kind.__iter__(container)))


def _restore_items(kind: Any, container: Any, saved: list[Any]) -> None:
    if not are_the_same(list(kind.__iter__(container)), saved):
        kind.clear(container)
        (set.update if kind is set else kind.extend)(container, saved)


def are_the_same(now: Any, before: Any) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


class TensorState:
    """Which memory a tensor uses, its gradient and its hooks. `Module.to` changes the first two in place."""

    def __init__(self, tensor: torch.Tensor) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            self._tensor, self._data, self._requires_grad = tensor, tensor.data, tensor.requires_grad
            self._is_trainable = tensor.is_leaf and (tensor.requires_grad or is_a(tensor, torch.nn.Parameter))
            self.gradient = tensor.grad if self._is_trainable else None
            self._hooks = {name: dict(getattr(tensor, name) or {}) for name in _HOOKS_OF_A_TENSOR}

    def restore_memory(self) -> None:
        tensor, data = self._tensor, self._data
        if self._is_trainable:
            tensor.grad = None
        if _is_plain(data) and _layout(tensor) != _layout(data):
            tensor.data = data

    def restore_gradient(self) -> None:
        if self._is_trainable:
            self._tensor.requires_grad_(self._requires_grad).grad = self.gradient
            for name, saved in self._hooks.items():
                if hooks := getattr(self._tensor, name):
                    _restore_dict(OrderedDict if is_a(hooks, OrderedDict) else dict, hooks, saved)


class Contents:
    """The values in a tensor, an array or a table. The size is known first, so that `save` is called only if they fit.

    Views of one block of memory, such as tied weights, have the same `key`.
    """

    def __init__(self, live: Any, size: int, key: object = None) -> None:
        self._live, self.mib, self.key = live, size / MIB, key or id(live)
        self.saved: Any = None

    def save(self) -> None:
        self.saved = self._live[:]

    def restore(self) -> None:
        self._live[:] = self.saved


class TensorContents(Contents):
    def __init__(self, tensor: torch.Tensor) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            data = tensor.data
        if _is_plain(data):
            tensor = torch.empty(0, dtype=torch.uint8, device=data.device).set_(data.untyped_storage())
        self.address = tensor.data_ptr() if _is_plain(data) and tensor.is_cpu else None  # in RAM
        super().__init__(tensor, tensor.numel() * tensor.element_size(), _layout(tensor) if _is_plain(data) else None)

    def save(self) -> None:
        self.saved = self._live.detach().to("cpu", copy=True)

    def restore(self) -> None:
        # Memory that is mapped from a file may be read-only, so what has not changed is not written.
        if not (self.address and torch.equal(self._live, self.saved)):
            with torch.no_grad():
                self._live.copy_(self.saved)


class _ArrayContents(Contents):
    def save(self) -> None:
        self.saved = self._live.copy()

    def restore(self) -> None:
        if self._live.shape == self.saved.shape:
            for live, saved in zip(self._pieces(self._live), self._pieces(self.saved), strict=True):
                if live.tobytes() != saved.tobytes():
                    live[...] = saved

    def _pieces(self, values: Any) -> Iterable[Any]:
        return np.array_split(np.atleast_1d(values), 1 + int(self.mib / COMPARED_AT_ONCE_MIB))


class _TableContents(Contents):
    def save(self) -> None:
        self.saved = self._live.copy()

    def restore(self) -> None:
        if not self._live.equals(self.saved):
            self._live.__setstate__(self.saved.copy().__getstate__())  # also undoes added rows and columns


def holds_values(kind: type) -> bool:
    """Whether this is a kind of tensor, array or table, which `contents_of` takes."""
    is_a_table = any(package_of(base.__module__) == "pandas" and base.__name__ == "NDFrame" for base in kind.__mro__)
    return is_a_table or issubclass(kind, torch.Tensor | np.ndarray | bytearray | array.array)


def contents_of(value: Any) -> Contents | None:
    """None for what cannot be written, and for an array that is mapped from a file, which may be of any size."""
    if is_a(value, torch.Tensor):
        return TensorContents(value)
    if is_a(value, (bytearray, array.array)):
        return Contents(value, memoryview(value).nbytes)
    if not is_a(value, np.ndarray):
        return _TableContents(value, int(np.sum(value.memory_usage())))
    while is_a(value.base, np.ndarray) and value.flags.writeable:
        value = value.base
    if not value.flags.writeable or is_a(value.base, mmap.mmap):
        return None
    return _ArrayContents(value.view(np.ndarray), value.nbytes, id(value))


def _is_plain(tensor: torch.Tensor) -> bool:
    wraps_others = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not (wraps_others or tensor.is_nested or tensor.is_quantized)


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tuple(tensor.shape), tensor.stride()

"""Put the user's objects back as they were, in place.

`load_state_dict` is not enough. It knows nothing of gradients, `training` flags, a metric's totals, a sampler's
generator or a file that a dataset opens on first use. So the attributes of every object that training can reach are
noted, and the contents of its tensors are copied to the CPU.
"""

from __future__ import annotations

import operator
import random
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from gpu_callbacks.model.errors import InputError
from gpu_callbacks.model.packages import is_users_code, package_of
from gpu_callbacks.model.units import memory
from gpu_callbacks.record.data.batches import MIB
from gpu_callbacks.record.data.reachable import Walk, is_a, is_users_function
from gpu_callbacks.record.host.resources import free_ram_mib
from gpu_callbacks.tuning.batches import with_each_tensor

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
RAM_TO_TAKE = 0.7  # of what is free
# Loading changes orders and counters, which are small. Anything larger in a dataset is taken to be its samples.
LARGEST_DATA_ARRAY_MIB, ALL_DATA_ARRAYS_MIB = 16, 128
MOST_DATA_ITEMS, MOST_DATA_OBJECTS = 64, 20_000
MOST_ITEMS = 10_000
_DATA = (Dataset, Sampler, DataLoader)
# Objects of other libraries, such as connections and loggers, stand for things that cannot be turned back.
_OPENED_PACKAGES = ("fastai", "fastcore", "fasttransform", "accelerate", "transformers", "types", "argparse")
_LEAVES = (type(None), bool, int, float, str, bytes, type, ModuleType, FunctionType, threading.Thread)


class SavedState:
    """`trained` is what a step changes, and `data` what loads the batches. An `earlier` one lends its tensor copies."""

    def __init__(self, trained: Iterable[Any], data: Iterable[Any], earlier: SavedState | None = None) -> None:
        self._undo: list[Callable[[], object]] = []
        self._tensors: list[_TensorState] = []
        self._contents: dict[object, _Contents] = dict(earlier._contents) if earlier else {}
        self._seen: dict[int, Any] = {}  # the values are kept so that their ids stay their own
        self._data_mib_left: float = ALL_DATA_ARRAYS_MIB
        trained, data = list(trained), list(data)
        for value in filter(_may_hide_its_state, trained):
            saved = with_each_tensor(value.state_dict(), lambda tensor: tensor.detach().to("cpu", copy=True))
            self._undo.append(partial(_load_state, value, deepcopy(saved)))
        self._roots, self._data_roots = {id(value) for value in trained + data}, {id(value) for value in data}
        self._waiting_data = deque(data)
        self._walk_trained(deque(trained))
        self._walk_data()
        self._copy_tensors()

    @property
    def mib(self) -> float:
        return sum(contents.mib for contents in self._contents.values())

    def restore(self) -> None:
        for undo in self._undo:
            undo()
        with torch._C.DisableTorchFunctionSubclass():
            for tensor in self._tensors:
                tensor.restore_memory()
            for tensor in self._tensors:
                tensor.restore_gradient()
        for contents in self._contents.values():
            contents.restore()

    def note_what_code_reaches(self, roots: Iterable[Any]) -> None:
        """Generators in globals and closures, and globals that are still None, where a file may be opened on use."""
        for value, _, _ in Walk(roots):
            if is_a(value, GENERATORS):
                self._note_generator(value)
            elif type(value) is FunctionType and is_users_function(value):
                unset = [name for name in value.__code__.co_names if value.__globals__.get(name, False) is None]
                self._undo.append(partial(value.__globals__.update, dict.fromkeys(unset)))

    def _walk_trained(self, waiting: deque[Any]) -> None:
        while waiting:
            value = waiting.popleft()
            if is_a(value, _DATA) or id(value) in self._data_roots:
                self._waiting_data.append(value)
            else:
                waiting.extend(self._note(value, in_data=False))

    def _walk_data(self) -> None:
        most = len(self._seen) + MOST_DATA_OBJECTS
        while self._waiting_data and len(self._seen) < most:
            self._waiting_data.extend(self._note(self._waiting_data.popleft(), in_data=True))

    def _note(self, value: Any, in_data: bool) -> list[Any]:
        """Gives what the value holds."""
        if is_a(value, _LEAVES) or id(value) in self._seen:
            return []
        self._seen[id(value)] = value
        if is_a(value, torch.Tensor):
            return self._note_tensor(value, in_data)
        if is_a(value, GENERATORS):
            self._note_generator(value)
        elif type(value) is np.ndarray:
            if value.flags.writeable and not value.dtype.hasobject and self._has_room_for(value.nbytes / MIB):
                self._undo.append(partial(_restore_array, value, value.copy()))
        elif type(value) is MethodType:
            return [value.__self__]
        elif type(value) is partial:
            return [value.func, value.args, value.keywords]
        else:
            return self._note_items(value, in_data) + self._note_attributes(value, in_data)
        return []

    def _note_items(self, value: Any, in_data: bool) -> list[Any]:
        if is_a(value, dict):
            items = list(dict.values(value))
            self._undo.append(partial(_restore_dict, value, _keys_of(value), dict(dict.items(value))))
        elif kind := next((kind for kind in (list, deque, set, tuple) if is_a(value, kind)), None):
            items = list(kind.__iter__(value))
            if kind is not tuple:
                self._undo.append(partial(_restore_items, kind, value, items))
        else:
            return []
        holds_samples = in_data and not (items and is_a(items[0], _DATA))
        return list(items) if len(items) <= (MOST_DATA_ITEMS if holds_samples else MOST_ITEMS) else []

    def _note_attributes(self, value: Any, in_data: bool) -> list[Any]:
        if not type(value).__dictoffset__ or not (id(value) in self._roots or _is_opened(value, in_data)):
            return []
        fields = object.__getattribute__(value, "__dict__")
        self._undo.append(partial(_restore_dict, fields, list(fields), dict(fields)))
        return list(fields.values())

    def _note_generator(self, generator: Any) -> None:
        if is_a(generator, np.random.Generator):
            self._undo.append(partial(setattr, generator.bit_generator, "state", generator.bit_generator.state))
        elif not is_a(generator, random.Random):
            self._undo.append(partial(generator.set_state, generator.get_state()))
        elif not is_a(generator, random.SystemRandom):
            self._undo.append(partial(generator.setstate, generator.getstate()))

    def _note_tensor(self, tensor: torch.Tensor, in_data: bool) -> list[Any]:
        if torch.nn.parameter.is_lazy(tensor):
            raise InputError(
                "The model has lazy layers, which a trial would initialise. First pass one batch through it"
            )
        if tensor.is_meta:
            return []
        with torch._C.DisableTorchFunctionSubclass():
            state = _TensorState(tensor)
        contents = _Contents(state.data if _is_plain(state.data) else tensor)
        if not in_data or self._has_room_for(contents.mib):
            self._contents.setdefault(contents.key, contents)
        self._tensors.append(state)
        return [state.gradient]

    def _has_room_for(self, mib: float) -> bool:
        if mib > min(LARGEST_DATA_ARRAY_MIB, self._data_mib_left):
            return False
        self._data_mib_left -= mib
        return True

    def _copy_tensors(self) -> None:
        new = [contents for contents in self._contents.values() if contents.saved is None]
        needed_mib, free_mib = sum(contents.mib for contents in new), free_ram_mib()
        if needed_mib > RAM_TO_TAKE * free_mib:
            raise InputError(
                f"tune keeps a copy of the weights and the optimiser's state, which needs {memory(needed_mib)} of RAM. "
                f"Only {memory(free_mib)} is free"
            )
        for contents in new:
            contents.save()


class _TensorState:
    """Which memory a tensor uses, and which gradient it has. `Module.to` changes both in place."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self.data = tensor, tensor.data
        self._is_trainable = tensor.is_leaf and (tensor.requires_grad or is_a(tensor, torch.nn.Parameter))
        self._requires_grad = tensor.requires_grad
        self.gradient = tensor.grad if self._is_trainable else None

    def restore_memory(self) -> None:
        tensor, data = self._tensor, self.data
        if self._is_trainable:
            tensor.grad = None
        if _is_plain(data) and _place(tensor) != _place(data):
            tensor.data = data

    def restore_gradient(self) -> None:
        if self._is_trainable:
            self._tensor.requires_grad_(self._requires_grad).grad = self.gradient


class _Contents:
    """The bytes under a tensor, which its views and tied weights share."""

    def __init__(self, data: torch.Tensor) -> None:
        self.key: object = id(data)
        self._live = data
        self.saved: torch.Tensor | None = None
        if _is_plain(data):
            self._live = torch.empty(0, dtype=torch.uint8, device=data.device).set_(data.untyped_storage())
            self.key = _place(self._live)
        self.mib = self._live.numel() * self._live.element_size() / MIB

    def save(self) -> None:
        self.saved = self._live.detach().to("cpu", copy=True)

    def restore(self) -> None:
        assert self.saved is not None
        # Memory that is mapped from a file may be read-only, so what has not changed is not written.
        if not (self._live.is_cpu and _is_plain(self._live) and torch.equal(self._live, self.saved)):
            with torch.no_grad():
                self._live.copy_(self.saved)


def _is_plain(tensor: torch.Tensor) -> bool:
    wraps_others = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not (wraps_others or tensor.is_nested or tensor.is_quantized)


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tuple(tensor.shape), tensor.stride()


def _is_opened(value: Any, in_data: bool) -> bool:
    kind = type(value)
    if is_a(value, (torch.nn.Module, torch.optim.Optimizer, *_DATA)):
        return True
    if package_of(kind.__module__) == "gpu_callbacks":
        return False
    is_a_transform = in_data and callable(value)
    of_a_framework = any(package_of(base.__module__) in _OPENED_PACKAGES for base in kind.__mro__)
    return is_a_transform or of_a_framework or hasattr(kind, "state_dict") or is_users_class(kind)


def is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or (file is not None and is_users_code(file))


def _may_hide_its_state(value: Any) -> bool:
    """It may keep it in slots, in a closure or in compiled code, where only its own methods reach."""
    is_torchs = any(package_of(base.__module__) == "torch" for base in type(value).__mro__)
    return not is_torchs and hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def _load_state(value: Any, saved: Any) -> None:
    value.load_state_dict(deepcopy(saved))


def _are_the_same(now: Iterable[Any], before: list[Any]) -> bool:
    items = list(now)
    return len(items) == len(before) and all(map(operator.is_, items, before))


def _keys_of(mapping: Any) -> list[Any]:
    return list(OrderedDict.keys(mapping) if is_a(mapping, OrderedDict) else dict.keys(mapping))


def _restore_dict(mapping: Any, keys: list[Any], saved: dict[Any, Any]) -> None:
    if _are_the_same(_keys_of(mapping), keys) and _are_the_same(dict.values(mapping), list(saved.values())):
        return
    kind: Any = OrderedDict if is_a(mapping, OrderedDict) else dict
    kind.clear(mapping)
    for key in keys:
        kind.__setitem__(mapping, key, saved[key])


def _restore_items(kind: Any, container: Any, saved: list[Any]) -> None:
    if not _are_the_same(kind.__iter__(container), saved):
        kind.clear(container)
        (set.update if kind is set else kind.extend)(container, saved)


def _restore_array(array: Any, saved: Any) -> None:
    if array.shape == saved.shape and array.tobytes() != saved.tobytes():
        array[...] = saved

"""Put the user's objects back as they were, in place.

`load_state_dict` is not enough. It knows nothing of gradients, `training` flags, a metric's totals, a sampler's
generator, a hand-written average of the weights, or a file that a dataset opens on first use. So every object that
training can reach is saved: its attributes, its items, and a copy of its values in RAM. RAM is the only limit.
"""

from __future__ import annotations

import inspect
import io
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from copy import deepcopy
from enum import IntEnum
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import psutil
import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from gpu_callbacks.model.errors import InputError
from gpu_callbacks.model.packages import package_of
from gpu_callbacks.model.units import MIB, memory
from gpu_callbacks.record.data.reachable import is_a, is_users_function
from gpu_callbacks.record.host.resources import free_ram_mib
from gpu_callbacks.tuning.batches import with_each_tensor
from gpu_callbacks.tuning.state import copies, variables
from gpu_callbacks.tuning.state.copies import GENERATORS, Contents, TensorContents, TensorState, Undo
from gpu_callbacks.tuning.state.iterators import CopiedOnUse, StartedOnUse, give_new_iterators, is_an_iterator
from gpu_callbacks.tuning.state.variables import Variable, is_users_class

RAM_FOR_WEIGHTS = 0.7  # of the free RAM: there is no trial without this copy, so it may take most
RAM_FOR_DATA = 0.25  # of the free RAM: the copy of the samples must leave room for workers and for the page cache
# In a dataset, a longer container or a larger array is taken to hold its samples. Comparing those with their copy is
# slow, so they are restored once at the end, and not after each trial.
FEW_ITEMS, SMALL_ARRAY_MIB = 64, 16
BYTES_TO_SAVE_AN_OBJECT = 400  # a `partial`, its arguments and an entry in `_seen`, beside the copy of its items
_TRAINED = (torch.nn.Module, torch.nn.Parameter, torch.optim.Optimizer, LRScheduler, torch.amp.GradScaler)
_DATA = (Dataset, Sampler, DataLoader)
_FRAMEWORKS = ("fastai", "fastcore", "fasttransform", "accelerate", "transformers", "types", "argparse")
_PLAIN = frozenset((type(None), bool, int, float, str, bytes, object))
_CONTAINERS = (dict, list, deque, set, tuple)


class Role(IntEnum):
    """How an object was reached. One that is reached in several ways has the first of these."""

    TRAINED = 0  # a model or an optimiser holds it
    DATA = 1  # a dataset, a sampler or a loader holds it
    NAMED = 2  # the user's code names it
    SAMPLE = 3  # it is, or is in, a long container or a large array

    @property
    def affects_a_trial(self) -> bool:
        return self <= Role.DATA


class SavedState:
    """`trained` is what a step changes, `data` what loads the batches, and `step` a plain loop's function.

    If an `earlier` state will be restored after this one, its copies of weights are shared, and the samples that it
    has saved are not saved again.
    """

    def __init__(
        self, trained: Iterable[Any], data: Iterable[Any], step: Any = None, earlier: SavedState | None = None
    ) -> None:
        trained, data = list(trained), list(data)
        # The step is the user's own even in an installed package, and so is the object whose method it is.
        owners = [step.__self__ if type(step) is MethodType else inspect.unwrap(step)]
        self._roots, self._data_roots = set(map(id, trained + data + owners)), set(map(id, data))
        self._seen: dict[int, Any] = {}  # holds each object, so that no other can get its id
        self._covered = earlier._seen if earlier else {}
        self._lent = earlier._contents[Role.TRAINED] if earlier else {}
        self._waiting: dict[Role, deque[Any]] = {role: deque() for role in Role}
        self._undo: dict[Role, list[Undo]] = {role: [] for role in Role}
        self._contents: dict[Role, dict[object, Contents]] = {role: {} for role in Role}
        self._tensors: list[TensorState] = []
        self._iterators: list[tuple[Variable, Any]] = list(earlier._iterators) if earlier else []
        self._savers: dict[type, Callable[[Any, Role], None] | None] = {}
        self._data_mib_left = RAM_FOR_DATA * free_ram_mib()
        self.has_all_data = True
        self.grown_logs: set[str] = set()  # see `_save_log`
        for value in filter(_may_hide_its_state, trained):
            saved = with_each_tensor(value.state_dict(), lambda tensor: tensor.detach().to("cpu", copy=True))
            self._undo[Role.TRAINED].append(partial(_load_state, value, deepcopy(saved)))
        for values, role in ((trained, Role.TRAINED), (data, Role.DATA), ([step], Role.NAMED)):
            self._reach(values, role)
        self._walk()
        self._copy_weights()
        self._copy_data()
        self._by_type = defaultdict(list)
        for value in self._seen.values():
            self._by_type[type(value)].append(value)

    @property
    def weights_mib(self) -> float:
        return sum(contents.mib for contents in self._contents[Role.TRAINED].values())

    def found(self, kind: type) -> list[Any]:
        return [value for own_kind, values in self._by_type.items() if issubclass(own_kind, kind) for value in values]

    def set_iterators_aside(self) -> None:
        """Until the next restore, the user's variables hold stand-ins for their iterators."""
        for loader in self.found(DataLoader):
            give_new_iterators(loader)
        for variable, iterator in self._iterators:
            if variable.value() is iterator:
                variable.write(CopiedOnUse(iterator, variable.name))

    def put_iterators_back(self) -> None:
        for variable, iterator in self._iterators:
            if is_a(variable.value(), (CopiedOnUse, StartedOnUse)):
                variable.write(iterator)

    def restore_for_the_next_trial(self) -> None:
        self._restore([role for role in Role if role.affects_a_trial])

    def restore(self) -> None:
        self._restore(list(Role))

    def _restore(self, roles: list[Role]) -> None:
        self.put_iterators_back()
        for role in roles:
            for undo in self._undo[role]:
                undo()
        with torch._C.DisableTorchFunctionSubclass():
            for tensor in self._tensors:
                tensor.restore_memory()
            for tensor in self._tensors:
                tensor.restore_gradient()
        for role in roles:
            for contents in self._contents[role].values():
                if contents.saved is not None:
                    contents.restore()

    # Finding the objects

    def _walk(self) -> None:
        while (role := next((role for role, waiting in self._waiting.items() if waiting), None)) is not None:
            value = self._waiting[role].popleft()
            if id(value) in self._seen or (role is Role.SAMPLE and id(value) in self._covered):
                continue
            if not role.affects_a_trial:
                self._data_mib_left -= (BYTES_TO_SAVE_AN_OBJECT + _size_of_items(value)) / MIB
            if role is Role.SAMPLE and self._data_mib_left < 0:
                self.has_all_data = False
                continue
            self._seen[id(value)] = value
            save = self._savers[type(value)]
            assert save
            save(value, role)

    def _reach(self, values: Iterable[Any], role: Role) -> None:
        for value in values:
            if (kind := type(value)) in _PLAIN or (kind is tuple and _PLAIN.issuperset(map(type, value))):
                continue  # this keeps a million (path, label) pairs quick
            if kind not in self._savers:
                self._savers[kind] = self._saver_for(kind)
            if self._savers[kind]:
                self._waiting[self._role_of(value, role)].append(value)

    def _role_of(self, value: Any, role_of_holder: Role) -> Role:
        if id(value) in self._data_roots or is_a(value, _DATA):
            return Role.DATA
        if is_a(value, (*_TRAINED, *GENERATORS)):
            return Role.TRAINED
        return max(role_of_holder, Role.NAMED) if is_a(value, (FunctionType, type)) else role_of_holder

    def _saver_for(self, kind: type) -> Callable[[Any, Role], None] | None:
        if issubclass(kind, ModuleType | threading.Thread) or is_an_iterator(kind):
            return None
        if issubclass(kind, GENERATORS):
            return lambda value, role: self._undo[role].append(copies.saved_generator(value))
        if issubclass(kind, io.IOBase):
            return lambda value, role: self._undo[min(role, Role.DATA)].append(copies.saved_position(value))
        if issubclass(kind, FunctionType | MethodType | partial | staticmethod | classmethod | property | type):
            return self._save_code
        if copies.holds_values(kind):
            return self._save_values
        has_state = issubclass(kind, _CONTAINERS) or kind.__dictoffset__ or hasattr(kind, "__slots__")
        return self._save_object if has_state else None

    # Saving each kind

    def _save_object(self, value: Any, role: Role) -> None:
        if kind := next((kind for kind in _CONTAINERS if is_a(value, kind)), None):
            self._save_items(kind, value, role)
        if type(value) in _CONTAINERS or not (id(value) in self._roots or _is_safe_to_restore(value, role)):
            return
        if type(value).__dictoffset__:
            self._save_items(dict, object.__getattribute__(value, "__dict__"), role, are_attributes=True)
        for slot in variables.slots_of(value):
            self._save_variable(slot, role)
        self._reach([type(value)], Role.NAMED)

    def _save_items(self, kind: Any, container: Any, role: Role, are_attributes: bool = False) -> None:
        if kind is not tuple:
            self._undo[role].append(
                copies.saved_dict(container) if kind is dict else copies.saved_items(kind, container)
            )
        items = list(dict.values(container) if kind is dict else kind.__iter__(container))
        if role is not Role.TRAINED and len(items) > FEW_ITEMS and not are_attributes:
            if id(container) in self._covered:
                return
            role = Role.SAMPLE
        self._reach(items, role)
        if kind in (dict, list, deque) and any(map(is_an_iterator, set(map(type, items)))):
            pairs = zip(dict.keys(container), items, strict=True) if kind is dict else enumerate(items)
            self._iterators += [
                (variables.item_of(container, key), one) for key, one in pairs if is_an_iterator(type(one))
            ]

    def _save_code(self, value: Any, role: Role) -> None:
        found: Iterable[Variable] = ()
        if is_a(value, type):
            found = variables.variables_of_class(value)
        elif type(value) is FunctionType:
            is_ours = package_of(str(value.__module__)) == "gpu_callbacks"
            if id(value) in self._roots or (is_users_function(value) and not is_ours):
                found = variables.variables_of_function(value)
            self._reach([value.__defaults__, value.__kwdefaults__], role)
            self._save_items(dict, vars(value), role, are_attributes=True)  # a decorator's `__wrapped__` is here
        else:
            parts = ("__self__", "__func__", "func", "args", "keywords", "fget")
            self._reach([getattr(value, name) for name in parts if hasattr(type(value), name)], role)
        for variable in found:
            self._save_variable(variable, role)

    def _save_variable(self, variable: Variable, role: Role) -> None:
        value = variable.value()
        # A variable that is None may get an open file on first use, which the next trial's workers would share.
        self._undo[min(role, Role.DATA) if value is None else role].append(partial(variable.restore, value))
        if is_an_iterator(type(value)):
            self._iterators.append((variable, value))
        if role is Role.NAMED and type(value) in (list, set, dict) and id(value) not in self._seen:
            self._save_log(variable.name, value)
        else:
            self._reach([value], role)

    def _save_log(self, name: str, container: Any) -> None:
        """For a list, set or dict that the step names, which may be the user's record of what the step did.

        If trials only add entries without tensors, as in `losses.append(loss.item())`, those stay like the lines of a
        log file, and the result says so. Any other change is undone.
        """
        self._seen[id(container)] = container
        before, undo = container.copy(), self._undo[Role.NAMED]
        position = len(undo)
        self._save_items(type(container), container, Role.NAMED)
        restore = undo[position]

        def restore_unless_it_only_grew() -> None:
            if _has_only_gained_entries(container, before):
                self.grown_logs.add(name)
            else:
                restore()

        undo[position] = restore_unless_it_only_grew

    def _save_values(self, value: Any, role: Role) -> None:
        if is_a(value, torch.Tensor):
            if torch.nn.parameter.is_lazy(value):
                raise InputError(
                    "The model has lazy layers, which a trial would initialise. First pass one batch through it"
                )
            if value.is_meta:
                return
            if role is not Role.SAMPLE:
                self._tensors.append(state := TensorState(value))
                self._reach([state.gradient], role)
        elif is_a(value, np.ndarray) and value.dtype == object:
            self._reach(value.flat, role if role is Role.TRAINED else Role.SAMPLE)
        if not (contents := copies.contents_of(value)):
            return
        if role is not Role.TRAINED and contents.mib > SMALL_ARRAY_MIB:
            role = Role.SAMPLE
            if id(value) in self._covered:
                return
        if not any(contents.key in known for other, known in self._contents.items() if other <= role):
            is_lent = isinstance(contents, TensorContents) and contents.key in self._lent
            self._contents[role][contents.key] = self._lent[contents.key] if is_lent else contents

    # Copying the values

    def _copy_weights(self) -> None:
        new = [contents for contents in self._contents[Role.TRAINED].values() if contents.saved is None]
        needed_mib, free_mib = sum(contents.mib for contents in new), free_ram_mib()
        if needed_mib > RAM_FOR_WEIGHTS * free_mib:
            raise InputError(
                f"tune keeps a copy of the weights and the optimiser's state, which needs {memory(needed_mib)} of RAM. "
                f"Only {memory(free_mib)} is free"
            )
        for contents in new:
            contents.save()

    def _copy_data(self) -> None:
        """The smallest first: what loading changes is more often an order or a counter than the samples."""
        room_mib = min(self._data_mib_left, RAM_FOR_DATA * free_ram_mib())
        new = [one for known in self._contents.values() for one in known.values() if one.saved is None]
        for contents in sorted(_not_mapped_from_files(new), key=lambda contents: contents.mib):
            room_mib -= contents.mib
            if room_mib < 0:
                self.has_all_data = False
                return
            contents.save()


def can_be_saved(value: Any) -> bool:
    kind = type(value)
    has_state = kind.__dictoffset__ or hasattr(kind, "__slots__") or hasattr(value, "state_dict")
    return bool(has_state or copies.holds_values(kind) or is_a(value, (*_CONTAINERS, *GENERATORS)))


def _not_mapped_from_files(contents: list[Contents]) -> list[Contents]:
    """Copying a large tensor that is mapped from a file would fill the page cache, and trials would never read it."""
    large = [one for one in contents if isinstance(one, TensorContents) and one.mib > SMALL_ARRAY_MIB]
    if not (large and psutil.LINUX):
        return contents
    maps = [one for one in psutil.Process().memory_maps(grouped=False) if one.path.startswith("/")]
    files = [range(*(int(end, 16) for end in one.addr.split("-"))) for one in maps if not one.path.startswith("/dev/")]
    mapped = {id(one) for one in large if any((one.address or 0) in addresses for addresses in files)}
    return [one for one in contents if id(one) not in mapped]


def _size_of_items(value: Any) -> int:
    return sys.getsizeof(value) if type(value) in _CONTAINERS else 0


def _is_safe_to_restore(value: Any, role: Role) -> bool:
    """Most objects of other libraries, such as connections and loggers, stand for things that cannot be turned back."""
    kind = type(value)
    if is_a(value, (*_TRAINED, *_DATA)) or is_users_class(kind):
        return True
    if package_of(kind.__module__) == "gpu_callbacks":
        return False
    is_a_transform = role is Role.DATA and callable(value)
    is_of_a_framework = any(package_of(base.__module__) in _FRAMEWORKS for base in kind.__mro__)
    if is_a_transform or is_of_a_framework or hasattr(kind, "state_dict"):
        return True
    fields = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else {}
    return any(is_a(_first_item(field), (torch.Tensor, *_TRAINED, *GENERATORS)) for field in list(fields.values()))


def _first_item(value: Any) -> Any:
    if is_a(value, dict):
        return next(iter(dict.values(value)), None)
    return value[0] if type(value) is list and value else value


def _has_only_gained_entries(container: Any, before: Any) -> bool:
    if len(container) <= len(before):
        return False
    if type(container) is set:
        return bool(container >= before) and not _holds_a_tensor(list(container - before))
    now, earlier = (list(one.values() if type(one) is dict else one) for one in (container, before))
    return copies.are_the_same(now[: len(earlier)], earlier) and not _holds_a_tensor(now[len(earlier) :])


def _holds_a_tensor(value: Any) -> bool:
    if is_a(value, (dict, list, tuple)):
        return any(map(_holds_a_tensor, value.values() if is_a(value, dict) else value))
    return is_a(value, (torch.Tensor, np.ndarray, torch.nn.Module))


def _may_hide_its_state(value: Any) -> bool:
    """An object may keep state in a closure or in compiled code, which only its `state_dict` reaches."""
    is_torchs = any(package_of(base.__module__) == "torch" for base in type(value).__mro__)
    return not is_torchs and hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def _load_state(value: Any, saved: Any) -> None:
    value.load_state_dict(deepcopy(saved))

"""Copy and measure a batch of any shape."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from copy import copy
from dataclasses import is_dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence


def with_each_tensor(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """The result has new containers, since a step may take a field out of its batch."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, PackedSequence):  # its batch sizes must stay on the CPU
        data, sizes, *orders = value
        return PackedSequence(change(data), sizes, *with_each_tensor(orders, change))
    if isinstance(value, MutableMapping):
        changed = copy(value)
        for key, item in value.items():
            changed[key] = with_each_tensor(item, change)
        return changed
    if isinstance(value, list | tuple):
        items = [with_each_tensor(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if is_dataclass(value) and hasattr(value, "__dict__"):
        record = copy(value)
        vars(record).update(with_each_tensor(vars(value), change))
        return record
    return value


def copied(batch: Any) -> Any:
    """A copy for one step, which may change its batch in place."""
    return with_each_tensor(batch, lambda tensor: tensor.detach().clone())


def tensors_in(batch: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    with_each_tensor(batch, note)
    return found


def bytes_of(batch: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(batch))


def moved(batch: Any, device: torch.device) -> Any:
    return with_each_tensor(batch, lambda tensor: tensor.to(device))

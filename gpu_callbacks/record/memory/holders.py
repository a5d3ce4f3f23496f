"""The exact sizes of the weights, the gradients and the optimisers' state. Reading them changes nothing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from gpu_callbacks.model.facts import Holders
from gpu_callbacks.model.units import MIB
from gpu_callbacks.record.data.reachable import is_a
from gpu_callbacks.record.discovery import instances_of
from gpu_callbacks.record.memory.variables import is_users, locals_of, own_stack
from gpu_callbacks.record.switches import CHECKPOINTING, calls_for


class Trainee:
    """A model and its optimisers, as far as they are on one GPU."""

    def __init__(self, model: torch.nn.Module, optimizers: Iterable[Any], device: str) -> None:
        self.model, self.device = model, torch.device(device)
        self.optimizers = [_innermost(one) for one in optimizers]
        optimised = (weight for one in self.optimizers for weight in _weights_of(one))
        self._all = list({id(one): one for one in (*model.parameters(), *optimised)}.values())
        self.weights = self._on_the_gpu(self._all)

    @property
    def is_readable(self) -> bool:
        """False for sharded and lazy weights, and for those that a tensor subclass packs."""
        return all(_is_plain(one) and not torch.nn.parameter.is_lazy(one) for one in self._all)

    @property
    def lacks_its_state(self) -> bool:
        """Plain SGD never has any."""
        has_state = any(any(one.state.values()) for one in self.optimizers)
        return not has_state and any(_name_of(one) != "SGD" for one in self.optimizers)

    def holders(self) -> Holders:
        state = (tensor for one in self.optimizers for tensor in _tensors_in(list(one.state.values())))
        trainable = [weight for weight in self.weights if weight.requires_grad]
        return Holders(
            weights_mib=self._mib([*self.weights, *self.model.buffers()]),
            trainable_mib=round(sum(one.numel() * one.element_size() for one in trainable) / MIB, 3),
            gradients_now_mib=self._mib(weight.grad for weight in trainable),
            optimizer_mib=self._mib(state) if self.optimizers else None,
            optimizer=_name_of(self.optimizers[0]) if self.optimizers else None,
            updates_all_at_once=any(map(_updates_all_at_once, self.optimizers)),
            allowed_mib=_allowed_mib(self.device),
            can_checkpoint=bool(calls_for([self.model], CHECKPOINTING)),
            has_complex_weights=any(weight.is_complex() for weight in trainable),
        )

    def _on_the_gpu(self, tensors: Iterable[Any]) -> list[torch.Tensor]:
        with torch._C.DisableTorchFunctionSubclass():
            return [one for one in tensors if one is not None and _is_plain(one) and one.device == self.device]

    def _mib(self, tensors: Iterable[Any]) -> float:
        """Tied weights and other views of one block count once."""
        with torch._C.DisableTorchFunctionSubclass():
            storages = [one.untyped_storage() for one in self._on_the_gpu(tensors)]
        return round(sum({one.data_ptr(): one.nbytes() for one in storages}.values()) / MIB, 3)


def optimizers_of(model: torch.nn.Module) -> list[Any]:
    """A search of the heap takes a tenth of a second or more, so the variables of the running loop are tried first."""
    own = set(map(id, model.parameters()))

    def among(values: Iterable[Any]) -> list[Any]:
        found = {id(one): one for one in values if is_a(one, torch.optim.Optimizer) and "param_groups" in vars(one)}
        return [one for one in found.values() if not own.isdisjoint(map(id, _weights_of(one)))]

    frames = filter(is_users, own_stack())
    nearby = among(one for frame in frames for one in (*locals_of(frame).values(), *frame.f_globals.copy().values()))
    optimised = {id(weight) for one in nearby for weight in _weights_of(one)}
    has_all = all(id(weight) in optimised for weight in model.parameters() if weight.requires_grad)
    return nearby if nearby and has_all else among(instances_of((torch.optim.Optimizer,)))


def _allowed_mib(device: torch.device) -> float | None:
    read_fraction = getattr(torch.cuda, "get_per_process_memory_fraction", None)  # torch 2.5 has none
    if read_fraction is None or (fraction := read_fraction(device)) >= 1:
        return None
    return float(fraction * torch.cuda.get_device_properties(device).total_memory / MIB)


def _innermost(optimizer: Any) -> Any:
    """accelerate and Lightning wrap it as `optimizer`, and fastai as `opt`."""
    while (inner := vars(optimizer).get("optimizer") or vars(optimizer).get("opt")) is not None:
        optimizer = inner
    return optimizer


def _weights_of(optimizer: Any) -> Iterator[torch.Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


def _name_of(optimizer: Any) -> str:
    """With what decides how much state it keeps. fastai's optimisers are one class, with different steps."""
    if steps := vars(optimizer).get("cbs"):
        names = {getattr(step, "__name__", getattr(getattr(step, "func", None), "__name__", "")) for step in steps}
        return "Adam" if "average_sqr_grad" in names else "SGD with momentum" if "average_grad" in names else "SGD"
    name = type(optimizer).__name__
    has_momentum = any(group.get("momentum") for group in optimizer.param_groups)
    return "SGD with momentum" if name == "SGD" and has_momentum else name


def _updates_all_at_once(optimizer: Any) -> bool:
    """On a GPU, torch's optimisers do so by default."""
    defaults = vars(optimizer).get("defaults", {})
    return defaults.get("foreach", False) is not False and not defaults.get("fused")


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)

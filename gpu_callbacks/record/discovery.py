"""Find what a loop trains, given only its loss or its optimiser's parameters.

Forward hooks would change what `torch.compile` builds, and reading the loop's local variables would keep its tensors
alive. So the model is looked for on the heap.
"""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, compress, repeat, starmap
from typing import Any, NamedTuple

import torch

MOST_NODES = 5000  # of the graph behind a loss: enough to find its weights, and a limit for an unrolled RNN
_ONCE = [()]  # `starmap(function, _ONCE)` calls the function once, from C


class Trained(NamedTuple):
    model: torch.nn.Module | None
    device: str | None
    has_optimizer: bool  # False where the weights are updated by hand, or by an optimiser that is not torch's


def discover(tensors: Iterable[Any], search_heap: bool) -> Trained:
    """Find the model that these tensors depend on. If there are several, take the one with the most such weights.

    Without `search_heap`, only the device is found.
    """
    given = [tensor for tensor in tensors if isinstance(tensor, torch.Tensor)]
    weights = weights_behind(given)
    devices = [tensor.device for tensor in (*weights, *given)]
    device = next((str(one) for one in devices if one.type != "cpu"), "cpu" if devices else None)
    found = instances_of((torch.nn.Module, torch.optim.Optimizer)) if search_heap else []
    modules = [one for one in found if isinstance(one, torch.nn.Module)]
    groups = [group for one in found for group in vars(one).get("param_groups", ())]
    optimised = {id(weight) for group in groups for weight in group["params"]}
    return Trained(_owner_of(weights, modules), device, any(id(weight) in optimised for weight in weights))


def weights_behind(tensors: list[torch.Tensor], most_nodes: int = MOST_NODES) -> list[torch.Tensor]:
    leaves = [node.variable for node in nodes_behind(tensors, most_nodes) if type(node).__name__ == "AccumulateGrad"]
    return [tensor for tensor in tensors if tensor.grad_fn is None] + leaves


def nodes_behind(tensors: list[torch.Tensor], most_nodes: int) -> Iterator[Any]:
    """Those of autograd's graph, the nearest first."""
    seen: set[Any] = {tensor.grad_fn for tensor in tensors} - {None}
    waiting = deque(seen)
    while waiting and len(seen) < most_nodes:
        yield (node := waiting.popleft())
        earlier = {one for one, _ in node.next_functions if one is not None} - seen
        seen |= earlier
        waiting += earlier


def instances_of(classes: tuple[type, ...]) -> list[Any]:
    """Every live instance of these classes.

    The search is built from iterators written in C, so that no other thread runs while we hold the heap's objects:
    a thread that is still filling a tuple fails if the tuple has a second reference. It tests types, since
    `isinstance` would make lazy objects load.
    """
    heap: list[Any] = []
    found: list[Any] = []
    is_wanted = map(issubclass, map(type, heap), repeat(classes))
    fill = map(heap.extend, starmap(gc.get_objects, _ONCE))
    pick = map(found.append, compress(heap, is_wanted))
    # The heap holds this list too, so unless it is emptied, every tensor stays alive until the next collection.
    empty = starmap(heap.clear, _ONCE)
    try:
        deque(chain(fill, pick, empty), maxlen=0)
    finally:
        heap.clear()
    return found


def _owner_of(weights: list[torch.Tensor], modules: list[torch.nn.Module]) -> torch.nn.Module | None:
    built = [module for module in modules if "_modules" in vars(module)]
    children = {id(child) for module in built for child in module._modules.values()}
    wanted = {id(weight) for weight in weights}

    def share(module: torch.nn.Module) -> int:
        return sum(parameter.numel() for parameter in module.parameters() if id(parameter) in wanted)

    largest = max((module for module in built if id(module) not in children), key=share, default=None)
    return largest if largest is not None and share(largest) else None

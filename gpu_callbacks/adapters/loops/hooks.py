"""Hooks on PyTorch and the frameworks, for the whole process. They are in place only while something listens."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial, wraps
from types import ModuleType
from typing import Any, Protocol

from gpu_callbacks.adapters.imports import ImportWatch
from gpu_callbacks.adapters.uncompiled import hide_from_compiler
from gpu_callbacks.model.containment import contained

# A wrapper that fetches ahead, or copies to the GPU, has to be timed from outside.
_LOADERS = {
    "torch": ("utils.data.DataLoader",),
    "accelerate.data_loader": ("DataLoaderShard", "DataLoaderDispatcher", "SkipDataLoader"),
    "lightning.fabric.wrappers": ("_FabricDataLoader",),
    "lightning_fabric.wrappers": ("_FabricDataLoader",),
    "fastai.data.load": ("DataLoader",),
}
_FITS = {
    "fastai.learner": ("Learner", "fit"),
    "lightning.pytorch.trainer.trainer": ("Trainer", "fit"),
    "pytorch_lightning.trainer.trainer": ("Trainer", "fit"),
    "transformers.trainer": ("Trainer", "train"),
}
_COMPILER = "torch._dynamo"


class Listener(Protocol):
    def iterate(self, loader: Any, make_iterator: Callable[[], Any]) -> Any: ...

    def backward_began(self, losses: Any) -> None: ...

    def backward_ended(self) -> None: ...

    def optimizer_stepped(self, optimizer: Any) -> None: ...

    def ranks_part(self) -> None: ...

    def framework_fit(self, package: str, owner: Any, arguments: list[Any]) -> AbstractContextManager[None]: ...


_listeners: list[Listener] = []  # only the latest is told
_undo: list[Callable[[], None]] = []
_faults: dict[str, str] = {}


def listen(listener: Listener) -> None:
    _listeners.append(listener)
    if len(_listeners) == 1:
        _imports.start()


def is_listening() -> bool:
    return bool(_listeners)


def stop_listening(listener: Listener) -> None:
    if listener in _listeners:
        _listeners.remove(listener)
    if not _listeners:
        _imports.stop()
        _unhook()


def _unhook() -> None:
    while _undo:
        _undo.pop()()


def _hook_what_is_loaded() -> None:
    """All hooks are made again, since they can be hidden from the compiler only once that is imported."""
    hide_from_compiler()
    _unhook()
    for name in (*_LOADERS, *_FITS):
        if loaded := sys.modules.get(name):
            _hook(loaded)


def _hook(module: ModuleType) -> None:
    name = module.__name__
    with contained(_faults, f"watching {name}"):
        for path in _LOADERS.get(name, ()):
            if loader_class := _find(module, path):
                _replace(loader_class, "__iter__", _iterate)
        if name in _FITS and (owner := _find(module, _FITS[name][0])):
            _replace(owner, _FITS[name][1], partial(_fit, name.partition(".")[0]), hide=False)
        if name == "torch" and _find(module, "optim.Optimizer"):
            _hook_torch(module)


def _find(module: ModuleType, path: str) -> Any:
    """None while the module is still being imported."""
    found: Any = module
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def _hook_torch(torch: Any) -> None:
    # Every form of backward() calls this, and PyTorch's dispatch tables know the public functions by their identity.
    _replace(torch.autograd, "_engine_run_backward", _run_backward)
    if torch.distributed.is_available():
        _replace(torch.distributed, "destroy_process_group", _destroy_process_group)
    hook = _hidden(_after_optimizer_step)
    _undo.append(sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(hook).remove)


def _replace(owner: Any, name: str, wrapper: Callable[..., Any], hide: bool = True) -> None:
    """`wrapper(listener, original, ...)` stands in for the function."""
    original, is_current = vars(owner)[name], True

    @wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if _listeners and is_current:
            return wrapper(_listeners[-1], original, *args, **kwargs)
        return original(*args, **kwargs)

    def undo() -> None:
        nonlocal is_current
        is_current = False
        if vars(owner).get(name) is installed:  # where another has wrapped us in turn, we stay as a plain call
            setattr(owner, name, original)

    installed = _hidden(stand_in) if hide else stand_in
    setattr(owner, name, installed)
    _undo.append(undo)


def _hidden(function: Callable[..., Any]) -> Any:
    if hasattr(sys.modules.get(_COMPILER), "disable"):
        return sys.modules["torch"].compiler.disable(function)
    return function


def _iterate(listener: Listener, original: Callable[..., Any], /, loader: Any) -> Any:
    return listener.iterate(loader, partial(original, loader))


def _run_backward(listener: Listener, original: Callable[..., Any], /, losses: Any, *args: Any, **kwargs: Any) -> Any:
    if not kwargs.get("accumulate_grad"):  # torch.autograd.grad, which validation uses too
        return original(losses, *args, **kwargs)
    listener.backward_began(losses)
    result = original(losses, *args, **kwargs)
    listener.backward_ended()
    return result


def _after_optimizer_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if _listeners:
        _listeners[-1].optimizer_stepped(optimizer)


def _destroy_process_group(listener: Listener, original: Callable[..., Any], /, group: Any = None) -> Any:
    if group is None:
        listener.ranks_part()
    return original(group)


def _fit(
    package: str, listener: Listener, original: Callable[..., Any], /, owner: Any, *args: Any, **kwargs: Any
) -> Any:
    with listener.framework_fit(package, owner, [*args, *kwargs.values()]):
        return original(owner, *args, **kwargs)


_imports = ImportWatch([_COMPILER, *_LOADERS, *_FITS], _hook_what_is_loaded)

"""One callback for every framework."""

from __future__ import annotations

import sys
from functools import cache
from importlib import import_module
from typing import Any, TypeVar, cast

from gpu_callbacks.adapters.fastai import FastaiHooks
from gpu_callbacks.adapters.lightning import LightningHooks
from gpu_callbacks.adapters.loop import LoopHooks

LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")
Self = TypeVar("Self", bound="GPUDiag")


class GPUDiag(FastaiHooks, LightningHooks, LoopHooks):
    """Pass it to fastai as `cbs=`, to Lightning in `callbacks=`, or use it in a `with` around a plain loop."""

    def __new__(cls: type[Self], *args: Any, **kwargs: Any) -> Self:
        # Each Lightning package accepts only instances of its own Callback.
        loaded = (sys.modules[name].Callback for name in LIGHTNINGS if hasattr(sys.modules.get(name), "Callback"))
        missing = tuple(base for base in loaded if not issubclass(cls, base))
        return object.__new__(_with_bases(cast(type, cls), missing) if missing else cls)

    def __repr__(self) -> str:
        return type(self).__name__

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if self.learn is None:
            return self._copy_recipe()
        # learn.export() pickles callbacks, and its file must load where this package is not installed.
        return sys.modules["fastai.callback.core"].Callback, (), {"learn": self.learn}

    def __deepcopy__(self, memo: dict[int, Any]) -> GPUDiag:
        from copy import deepcopy

        make, arguments, state = self._copy_recipe()
        copy: GPUDiag = memo.setdefault(id(self), make(*arguments))
        copy.__setstate__(deepcopy({**state, "_learn": self.learn}, memo))
        return copy

    def _copy_recipe(self) -> tuple[Any, ...]:
        named = vars(type(self)).get("_named_class", type(self))
        return _blank, (named, [name for name in LIGHTNINGS if name in sys.modules]), self.__getstate__()


@cache
def _with_bases(cls: type, bases: tuple[type, ...]) -> Any:
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    return type(cls.__name__, (cls, *bases), {**names, "_named_class": cls})


def _blank(cls: type[GPUDiag], lightnings: list[str]) -> GPUDiag:
    """A spawned process may unpickle us before it has imported Lightning."""
    from contextlib import suppress

    for name in lightnings:
        with suppress(ImportError):
            import_module(name)
    return cls.__new__(cls)

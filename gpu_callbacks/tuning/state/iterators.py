"""An iterator cannot be wound back, so no trial may read one of the user's. Trials get these in their place."""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter

from gpu_callbacks.model.errors import InputError


def is_an_iterator(kind: type) -> bool:
    """True for iterators whose position is in no attribute that could be saved: generators, `cycle`, a loader's."""
    is_built_in = kind.__module__ in ("builtins", "itertools", "_csv")
    return hasattr(kind, "__next__") and (is_built_in or issubclass(kind, _BaseDataLoaderIter))


class CopiedOnUse:
    """Reads from a copy of the iterator. If it cannot be copied, the job is refused before an item is read."""

    def __init__(self, original: Iterator[Any], name: str) -> None:
        self._original, self._name = original, name
        self._copy: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if get_worker_info():  # a worker's memory is a copy already
            return next(self._original)
        if self._copy is None:
            try:
                self._copy = deepcopy(self._original)
            except (TypeError, NotImplementedError):
                raise InputError(
                    f"tune cannot try a job that reads from the iterator `{self._name}`, which can be read only once: "
                    "the trials would use up its items. Tune a step or a loader that makes its own iterator"
                ) from None
        return next(self._copy)


class StartedOnUse:
    """For a loader that keeps one iterator over all epochs, as YOLOv5's `InfiniteDataLoader` does."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self.started: Any = None

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self.started is None:
            self.started = DataLoader.__iter__(self._loader)
            del self._loader  # in a cycle, the garbage collector would close the workers' queues before ending them
        return next(self.started)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("started"), name)


def kept_iterators(loader: Any) -> list[str]:
    """The attributes in which a subclass of `DataLoader` keeps its iterator. `_iterator` is torch's own."""
    kinds = (_BaseDataLoaderIter, StartedOnUse)
    return [name for name, value in vars(loader).items() if isinstance(value, kinds) and name != "_iterator"]


def give_new_iterators(loader: DataLoader[Any]) -> None:
    """The loader will start workers of its own, with the settings that it has then."""
    vars(loader).update({name: StartedOnUse(loader) for name in kept_iterators(loader)}, _iterator=None)

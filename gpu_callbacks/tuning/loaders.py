"""Make a loader like the user's with other settings, and run it for one trial. The user's own is never iterated."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

from torch.utils.data import BatchSampler, DataLoader, IterableDataset
from tqdm import tqdm

from gpu_callbacks.adapters.tracked import Tracked
from gpu_callbacks.analysis.causes.workers import DEFAULT_PREFETCH
from gpu_callbacks.model.patch import Patch
from gpu_callbacks.model.tuning import LOADER_SETTINGS, Change
from gpu_callbacks.record.data.objects import describe_loader, loaders_in
from gpu_callbacks.record.data.reachable import is_a
from gpu_callbacks.tuning.state.iterators import give_new_iterators, kept_iterators
from gpu_callbacks.tuning.watchdog import Hung, Watchdog

T = TypeVar("T")
_WRAPPED = ("base_dataloader", "_dataloader")  # accelerate, Fabric
_END = object()
STOPPING_PATIENCE_S = 6.0  # torch itself waits 5 s for a worker to end
TERMINATING_S = 1.0  # a worker that outlives SIGTERM for this long is stuck, and is killed


def unwrapped(loader: Any) -> Any:
    """The loader inside `track` or a progress bar."""
    if is_a(loader, Tracked):
        return unwrapped(loader._tracked_original)
    return unwrapped(loader.iterable) if is_a(loader, tqdm) else loader


def is_fastais(loader: Any) -> bool:
    return "fake_l" in getattr(loader, "__dict__", {})


def has_settings(loader: Any) -> bool:
    return isinstance(loader, DataLoader) or is_fastais(loader) or _wrapped_name(loader) is not None


def has_a_batch_size(loader: Any) -> bool:
    """False where a sampler or the dataset makes the batches, as for fastai's language models."""
    if not has_settings(loader):
        return False
    inner = loaders_in(loader)[0]
    if is_fastais(inner):
        return inner.bs is not None and "n_batches" not in vars(inner)
    return inner.batch_size is not None and type(inner.batch_sampler) is BatchSampler


def is_indexed(loader: Any) -> bool:
    """Whether its samples can be read in any order, and as often as needed."""
    if not (has_settings(loader) and length_of(loader)):
        return False
    inner = loaders_in(loader)[0]
    return bool(inner.indexed) if is_fastais(inner) else not isinstance(inner.dataset, IterableDataset)


def keeps_its_workers(loader: Any) -> bool:
    """Whether its workers run on from one epoch to the next."""
    return any(kept_iterators(one) for one in loaders_in(loader)) or describe_loader(loader).persistent_workers


def length_of(loader: Any) -> int | None:
    """Call this only where the state will be restored, since a sampler may shuffle in order to count its batches."""
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def with_settings(loader: Any, change: Change) -> Any:
    """A copy of the loader with the change. A new `DataLoader` would lose a subclass and its attributes."""
    if not has_settings(loader):
        return loader
    new = _shallow_copy(loader)
    if name := _wrapped_name(loader):
        vars(new)[name] = with_settings(vars(loader)[name], change)
    elif is_fastais(loader):
        new.fake_l = _shallow_copy(loader.fake_l)
        new.fake_l.d, new.fake_l.default, new.fake_l.dataset = new, new, new.fake_l
        set_on_fastais(new, change)
    else:
        _set_on_torchs(new, change)
    return new


def set_in_place(loader: Any, change: Change) -> None:
    if has_settings(loader):
        inner = loaders_in(loader)[0]
        set_on_fastais(inner, change) if is_fastais(inner) else _set_on_torchs(inner, change)


def for_validation(change: Change) -> Change:
    """The part of a change that is for the validation loader, by the loader's own names."""
    return {"batch_size": change["valid_batch_size"]} if "valid_batch_size" in change else {}


def set_on_fastais(loader: Any, change: Change) -> None:
    """fastai's workers are set on `fake_l`. Setting `loader.num_workers` would drop batches."""
    vars(loader.fake_l).update({name: change[name] for name in ("num_workers", "pin_memory") if name in change})
    loader.pin_memory = change.get("pin_memory", loader.pin_memory)
    loader.bs = change.get("batch_size", loader.bs)


def _set_on_torchs(loader: DataLoader[Any], change: Change) -> None:
    fields = vars(loader)  # a loader refuses to have most of these set
    fields.update({name: change[name] for name in LOADER_SETTINGS if name in change})
    give_new_iterators(loader)
    if loader.num_workers:
        fields.update(prefetch_factor=loader.prefetch_factor or DEFAULT_PREFETCH)
    if size := change.get("batch_size"):
        fields.update(batch_size=size, batch_sampler=BatchSampler(loader.sampler, size, loader.drop_last))


def _wrapped_name(loader: Any) -> str | None:
    return next((name for name in _WRAPPED if isinstance(getattr(loader, "__dict__", {}).get(name), DataLoader)), None)


def _shallow_copy(value: T) -> T:
    kind: Any = type(value)
    if hasattr(kind, "__del__"):
        # `__del__` would close what the two share. So the copy has none, and keeps the original alive.
        kind = type(kind)(kind.__name__, (kind,), {"__del__": lambda self, original=value: None})
    new: T = object.__new__(kind)
    vars(new).update(vars(value))
    return new


class TrialLoader:
    """A copy of a loader for one trial. It begins `skipped` batches in, where the page cache has no samples yet.

    If an index is given as `in_each_batch`, that sample takes the place of each batch's first.
    """

    def __init__(self, loader: Any, skipped: int, in_each_batch: Any = None) -> None:
        self._firsts = _Firsts(in_each_batch)
        self.loader = with_settings(loader, {})
        self._inner = loaders_in(self.loader)[0] if has_settings(loader) else None
        self._sampler: _RotatedSampler | None = None
        self._iterator: Any = None
        self._workers: set[Any] = set()
        self.first_batch_s = self.forking_s = 0.0  # of the first epoch
        self.length = length_of(self.loader)
        if self._inner is not None:
            self._rotate(skipped % (self.length or 1))

    @property
    def drops_last(self) -> bool:
        inner: Any = self._inner
        return bool(inner.drop_last if is_fastais(inner) else getattr(inner.batch_sampler, "drop_last", False))

    def note_the_order(self) -> list[Any]:
        """The list will get the index of each batch's first sample."""
        self._firsts.order = []
        return self._firsts.order

    def time_out(self, watchdog: Watchdog) -> None:
        """Where the watchdog does not work, the loader's own timeout still ends a wait for hung workers."""
        if self._inner is not None and not watchdog.works:
            settings = self._inner.fake_l if is_fastais(self._inner) else self._inner
            if settings.num_workers:
                settings.timeout = settings.timeout or watchdog.patience_s

    def _rotate(self, skipped: int) -> None:
        inner: Any = self._inner
        if is_fastais(inner):
            Patch(
                inner, "get_idxs", partial(_rotated_indices, skipped=skipped, size=inner.bs or 1, firsts=self._firsts)
            )
        else:
            name = "sampler" if inner.batch_sampler is None else "batch_sampler"
            is_a_stream = isinstance(inner.dataset, IterableDataset)
            self._sampler = _RotatedSampler(vars(inner)[name], 0 if is_a_stream else skipped, self._firsts)
            vars(inner)[name] = self._sampler

    def epoch(self) -> Iterator[Any]:
        began, others = time.perf_counter(), set(multiprocessing.active_children())
        try:
            self._iterator = iter(self.loader)
            first = list(islice(self._iterator, 1))  # a wrapper starts its workers only now
        finally:
            if describe_loader(self.loader).num_workers:
                self._workers |= set(multiprocessing.active_children()) - others
        if not self.first_batch_s:
            self.first_batch_s = time.perf_counter() - began
            if self._sampler is not None:
                self.forking_s = max(0.0, self._sampler.asked_at - began)
        while first:
            yield first.pop()
        # `yield from` would call `iter` again, which restarts a loader that is its own iterator.
        while (batch := next(self._iterator, _END)) is not _END:
            yield batch

    def stop(self) -> None:
        """End the workers once they have finished their batch, since they may be writing a cache."""
        names = () if self._inner is None else ("_iterator", *kept_iterators(self._inner))
        for iterator in (self._iterator, *(vars(self._inner).get(name) for name in names)):
            if shut_down := getattr(iterator, "_shutdown_workers", None):
                shut_down()
        self._iterator = None

    def kill(self) -> None:
        for worker in self._workers:
            # torch raises in this thread, once and at any moment, when it hears of a worker that crashed.
            with suppress(RuntimeError):
                worker.terminate()
        for worker in self._workers:
            with suppress(RuntimeError):
                worker.join(TERMINATING_S)
            worker.kill()
        # The thread that pins batches may wait for ever for the rest of a dead worker's message.
        with suppress(RuntimeError, Hung), Watchdog(STOPPING_PATIENCE_S):
            self.stop()


@dataclass
class _Firsts:
    """Notes or replaces the first index of each batch."""

    replacement: Any
    order: list[Any] | None = None

    def edited(self, indices: Any) -> Any:
        if self.order is not None:
            self.order.append(indices[0])
        return indices if self.replacement is None else [self.replacement, *indices[1:]]


class _RotatedSampler:
    def __init__(self, sampler: Iterable[Any], skipped: int, firsts: _Firsts) -> None:
        self._original, self._skipped, self._firsts = sampler, skipped, firsts
        self.asked_at = 0.0  # a loader first asks for indices when it has started all of its workers

    def __iter__(self) -> Iterator[Any]:
        self.asked_at = time.perf_counter()
        items = iter(self._original)
        head = list(islice(items, self._skipped))
        yield from map(self._firsts.edited, chain(items, head))

    def __len__(self) -> int:
        return len(self._original)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def _rotated_indices(get_indices: Callable[[], Iterable[Any]], skipped: int, size: int, firsts: _Firsts) -> list[Any]:
    indices = list(get_indices())
    indices = indices[skipped * size :] + indices[: skipped * size]
    indices[::size] = [firsts.edited([index])[0] for index in indices[::size]]
    return indices

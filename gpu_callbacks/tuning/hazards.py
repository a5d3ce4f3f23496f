"""What `tune` cannot try safely."""

from __future__ import annotations

import io
import multiprocessing
import os
import queue
import socket
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset

from gpu_callbacks.model.errors import InputError
from gpu_callbacks.record.data.objects import loaders_in
from gpu_callbacks.record.data.reachable import Walk, fields_of, is_a
from gpu_callbacks.tuning.loaders import is_fastais
from gpu_callbacks.tuning.state.copies import GENERATORS
from gpu_callbacks.tuning.state.variables import is_users_class

DISTRIBUTED = (
    "tune cannot try a distributed job: the ranks would choose different settings, and wait for each other. "
    "Tune it in one process on one GPU"
)
_RESEEDING = {"get_worker_info", "seed", "manual_seed", "default_rng"}


def refuse_distributed_jobs_and_workers(models: list[torch.nn.Module]) -> None:
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise InputError(
            'A new worker has imported this script and run it again. Call tune under if __name__ == "__main__"'
        )
    in_a_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    ranks = torch.distributed.get_world_size() if in_a_group else int(os.environ.get("WORLD_SIZE") or 1)
    if ranks > 1 or any(isinstance(model, DistributedDataParallel) for model in models):
        raise InputError(DISTRIBUTED)


def refuse_one_shot_data(loader: Any) -> None:
    if source := _one_shot_source(loader):
        raise InputError(
            f"tune cannot try a stream that can be read only once ({source}): the trials would use up its batches. "
            "Give it a loader that starts again at each iter()"
        )


def _one_shot_source(loader: Any) -> str | None:
    inner = next(iter(loaders_in(loader)), None)
    if inner is None:
        stream = loader
    elif (is_fastais(inner) and not inner.indexed) or isinstance(inner.dataset, IterableDataset):
        stream = inner.dataset
    else:
        stream = None
    samplers = [] if inner is None else [fields_of(inner).get(name) for name in ("sampler", "batch_sampler")]
    if one_shot := [value for value in (loader, stream, *samplers) if _is_used_up_by_reading(value)]:
        return type(one_shot[0]).__name__
    walk = Walk([stream])
    held = [value for value, is_used, _ in walk if is_used and _is_used_up_by_reading(value)]
    rewinds = "seek" in walk.words
    return next((type(value).__name__ for value in held if not (rewinds and is_a(value, io.IOBase))), None)


def _is_used_up_by_reading(value: Any) -> bool:
    if is_a(value, io.IOBase):
        return not value.closed and value.readable()
    is_a_queue = is_a(value, (queue.Queue, queue.SimpleQueue)) or type(value).__module__ == "multiprocessing.queues"
    return is_a_queue or is_a(value, socket.socket) or (is_a(value, Iterator) and not _starts_again(value))


def _starts_again(iterator: Any) -> bool:
    """Some loaders are their own iterators, with an `__iter__` that does more than return them."""
    code = getattr(type(iterator).__iter__, "__code__", None)
    return is_users_class(type(iterator)) and code is not None and bool(code.co_names)


def shared_generator(loader: Any) -> str | None:
    """Why not to add workers, if each would copy the dataset's own generator and so draw the same numbers."""
    inner = loaders_in(loader)[0]
    fields = fields_of(inner)
    walk = Walk([fields.get(part) for part in ("dataset", "collate_fn", "after_item", "worker_init_fn", "wif")])
    reached = [value for value, is_used, _ in walk if is_used]
    # A library that holds a generator is taken to seed it for each worker.
    of_libraries = {
        id(one) for value in reached if not is_users_class(type(value)) for one in fields_of(value).values()
    }
    if _RESEEDING & walk.words or not any(is_a(one, GENERATORS) and id(one) not in of_libraries for one in reached):
        return None
    return (
        "Do not add workers yet: each would copy the dataset's own random generator, and repeat its draws. "
        "First seed it in a worker_init_fn, or draw from torch, random or np.random"
    )

"""Give the callback to a framework for the length of one fit, as its user would have."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

Detach = Callable[[], object]


def attach(callback: Any, package: str, owner: Any, arguments: list[Any]) -> Detach | None:
    """`owner` is the learner or the trainer, and `arguments` its fit's. None if it has a `GPUDiag` already."""
    if package == "fastai":
        return _to_learner(callback, owner, arguments)
    if package == "transformers":
        return _to_hugging_face(callback, owner)
    return _to_lightning(callback, owner)


def _to_learner(callback: Any, learn: Any, arguments: list[Any]) -> Detach | None:
    lists = [one for one in arguments if type(one).__name__ in ("list", "tuple", "L")]
    if any(map(_has_ours, (learn.cbs, arguments, *lists))):
        return None
    learn.add_cb(callback)
    return partial(learn.remove_cb, callback)


def _to_hugging_face(callback: Any, trainer: Any) -> Detach | None:
    if _has_ours(trainer.callback_handler.callbacks):
        return None
    callback._join_loaded_frameworks()
    trainer.add_callback(callback)
    return partial(trainer.pop_callback, callback)


def _to_lightning(callback: Any, trainer: Any) -> Detach | None:
    if _has_ours(trainer.callbacks):
        return None
    callback._join_loaded_frameworks()
    trainer.callbacks = [callback, *trainer.callbacks]

    def detach() -> None:
        trainer.callbacks = [other for other in trainer.callbacks if other is not callback]

    return detach


def _has_ours(callbacks: Iterable[Any]) -> bool:
    return any(getattr(type(callback), "name", None) == "gpu_diag" for callback in callbacks)

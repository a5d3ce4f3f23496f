"""Check the arguments of `tune`, and tell which framework they are for."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import torch

from gpu_callbacks.adapters.frameworks.lightning import LIGHTNINGS
from gpu_callbacks.model.packages import package_of
from gpu_callbacks.model.tuning import PERMISSIONS
from gpu_callbacks.tuning.jobs.base import Job
from gpu_callbacks.tuning.jobs.fastai import FastaiJob
from gpu_callbacks.tuning.jobs.lightning import LightningJob
from gpu_callbacks.tuning.jobs.plain import PlainJob
from gpu_callbacks.tuning.jobs.transformers import TransformersJob
from gpu_callbacks.tuning.state.objects import can_be_saved

FASTAI_FORM, HUGGING_FACE_FORM = "tune(learn)", "tune(trainer)"
LIGHTNING_FORM = "tune(trainer, module, loader), with a datamodule or nothing in place of the loader"
PLAIN_FORM = "tune(step, loader, restore=[model, optimizer]), where step(batch) trains on one batch"
EVERY_FORM = (
    f"Use {FASTAI_FORM} for fastai; {HUGGING_FACE_FORM} for Hugging Face; {LIGHTNING_FORM}, for Lightning; "
    f"or {PLAIN_FORM}"
)


def checked_budget(budget_s: object) -> float:
    if isinstance(budget_s, bool) or not isinstance(budget_s, Real):
        raise TypeError(f"budget_s must be a number of seconds, not {budget_s!r}")
    if not 0 < float(budget_s) < math.inf:
        raise ValueError(f"budget_s must be above 0 and finite, not {budget_s!r}")
    return float(budget_s)


def checked_allow(allow: object) -> tuple[str, ...]:
    known = list(dict.fromkeys(PERMISSIONS.values()))
    if not isinstance(allow, Iterable):
        raise TypeError(f"allow must be a list of some of {known}, not {allow!r}")
    names = (allow,) if isinstance(allow, str) else tuple(allow)
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"allow has {unknown[0]!r}, but may only have some of {known}")
    return names


def job_of(arguments: tuple[Any, ...], restore: Any, misplaced: Mapping[str, Any]) -> Job:
    if misplaced:
        raise TypeError(f"tune() has no argument {next(iter(misplaced))}=. {EVERY_FORM}")
    first, *others = arguments or [None]
    if _is_of(first, "fastai", "Learner"):
        _need_nothing_else(others, restore, FASTAI_FORM)
        return FastaiJob(first)
    if _is_of(first, "transformers", "Trainer"):
        _need_nothing_else(others, restore, HUGGING_FACE_FORM)
        return TransformersJob(first)
    for package in LIGHTNINGS:
        if _is_of(first, package_of(package), "Trainer"):
            _need_nothing_else(others[2:], restore, LIGHTNING_FORM)
            return _lightning_job(package, first, *others)
    if not callable(first) or isinstance(first, torch.nn.Module | type):
        raise TypeError(f"tune() cannot begin with {_described(first)}. {EVERY_FORM}")
    if len(others) != 1:
        raise TypeError(f"After the step, tune() needs one loader. Use {PLAIN_FORM}")
    return PlainJob(first, _checked_loader(others[0], PLAIN_FORM), _checked_restore(restore))


def _lightning_job(package: str, trainer: Any, module: Any = None, data: Any = None) -> Job:
    inner = getattr(module, "_orig_mod", module)
    if not _is_of(inner, package_of(package), "LightningModule"):
        raise TypeError(
            f"After the trainer comes a {package}.LightningModule, not {_described(module)}. Use {LIGHTNING_FORM}"
        )
    is_a_datamodule = _is_of(data, package_of(package), "LightningDataModule")
    if data is not None and not is_a_datamodule:
        _checked_loader(data, LIGHTNING_FORM)
    elif not any(_has_its_own_loader(owner, package) for owner in (data, inner)):
        raise TypeError(f"tune() was given no loader, and nothing defines train_dataloader(). Use {LIGHTNING_FORM}")
    return LightningJob(package, trainer, module, data)


def _has_its_own_loader(owner: Any, package: str) -> bool:
    method = getattr(owner, "train_dataloader", None)
    return method is not None and getattr(method, "__module__", "") != f"{package}.core.hooks"


def _need_nothing_else(others: list[Any], restore: Any, form: str) -> None:
    if others:
        raise TypeError(f"tune() was given {_described(others[0])} too many. Use {form}")
    if restore is not None:
        raise TypeError(f"restore= is only for a plain step, as tune() finds a framework's state itself. Use {form}")


def _checked_loader(loader: Any, form: str) -> Any:
    is_a_dataset = isinstance(loader, torch.utils.data.Dataset) and not isinstance(loader, Iterable)
    if is_a_dataset or isinstance(loader, str | bytes) or not isinstance(loader, Iterable):
        raise TypeError(
            f"tune() needs a DataLoader or another iterable of batches, not {_described(loader)}. Use {form}"
        )
    return loader


def _checked_restore(restore: Any) -> list[Any]:
    if hasattr(restore, "state_dict"):
        return [restore]
    if not isinstance(restore, list | tuple | set):
        raise TypeError(f"restore= must list what the step changes, so that it can be put back. Use {PLAIN_FORM}")
    for value in restore:
        if not can_be_saved(value):
            raise TypeError(
                f"restore= has {_described(value)}, which has no state_dict(), attributes or items to put back. "
                f"Use {PLAIN_FORM}"
            )
    return list(restore)


def _is_of(value: Any, package: str, class_name: str) -> bool:
    """By name, so that no framework is imported that the user does not use."""
    return any(base.__name__ == class_name and package_of(base.__module__) == package for base in type(value).__mro__)


def _described(value: Any) -> str:
    return "nothing" if value is None else f"one {type(value).__name__}"

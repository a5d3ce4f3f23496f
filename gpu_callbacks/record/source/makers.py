"""Find the call that made a live loader, trainer or learner.

A candidate comes from a variable that holds that very object, or names its very dataset. It is taken only if its
values agree with the object's, and no other candidate's do.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from gpu_callbacks.model.program import HUGGING_FACE_PARSERS, Call
from gpu_callbacks.record.data.objects import describe_loader, loaders_in
from gpu_callbacks.record.data.reachable import fields_of, is_a
from gpu_callbacks.record.source.calls import after, agrees, described, settings_in
from gpu_callbacks.record.source.files import name_of, parent_of, source_of
from gpu_callbacks.record.source.names import UNKNOWN, Names

_TORCH_POSITIONS = (
    *("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "num_workers", "collate_fn", "pin_memory"),
)
_TORCH_DEFAULTS = {"batch_size": 1, "num_workers": 0, "pin_memory": False, "persistent_workers": False}
_FASTAI_DEFAULTS = {"batch_size": 64}
_LIGHTNING_DEFAULTS = {"accumulation": 1}
_ARGUMENTS = {  # each setting's name in TrainingArguments, and its default
    "batch_size": ("per_device_train_batch_size", 8),
    "num_workers": ("dataloader_num_workers", 0),
    "persistent_workers": ("dataloader_persistent_workers", False),
    "accumulation": ("gradient_accumulation_steps", 1),
}
_LOADER_HOOKS = {"train": "train_dataloader", "valid": "val_dataloader"}


class Found(NamedTuple):
    node: ast.Call
    call: Call


class _Kind(NamedTuple):
    """What is known of the function that a candidate calls."""

    role: str
    defaults: Mapping[str, Any] | None = None  # None for any other function, which may take no further keyword
    positions: tuple[str, ...] = ()


def _the_one(
    candidates: list[Any], names: Names, live: Mapping[str, Any], kind_of: Callable[[ast.Call], _Kind]
) -> Found | None:
    left: list[Found | None] = []
    for node in dict.fromkeys(candidates):
        if not isinstance(node, ast.Call):
            left.append(None)
            continue
        role, defaults, positions = kind_of(node)
        given, is_all = settings_in(node, names, positions)
        left_out = {name: value for name, value in (defaults or {}).items() if is_all and name not in given}
        if agrees(given, live, names) and all(live.get(name, value) == value for name, value in left_out.items()):
            is_of_use = defaults is not None or given or name_of(node) in HUGGING_FACE_PARSERS
            takes_more = is_all and defaults is not None
            left.append(Found(node, described(role, node, names, given, takes_more)) if is_of_use else None)
    return left[0] if len(left) == 1 else None


def _given(call: Any, position: int, keyword: str) -> Any:
    if not isinstance(call, ast.Call):
        return None
    positional = call.args[position] if position < len(call.args) else None
    return next((one.value for one in call.keywords if one.arg == keyword), positional)


def _makers_of(thing: Any, names: Names) -> list[Any]:
    """Without a variable, it may be made and used in one go, as in `Trainer().fit(model)`."""
    at_once = [
        call.func.value
        for call in names.calls
        if isinstance(call.func, ast.Attribute) and name_of(call.func.value) == type(thing).__name__
        if names.is_running(call)
    ]
    return names.makers(lambda value: value is thing) or at_once


def _is_the_librarys(call: ast.Call, names: Names, *class_names: str) -> bool:
    """A class of the user's may take other keywords."""
    return name_of(call) in class_names and not any(name_of(call) in source.classes for source in names.sources)


def loader_call(source: Any, stage: str, names: Names, trainer: Any) -> Found | None:
    if len(loaders := loaders_in(source)) != 1:
        return None
    loader, facts = loaders[0], describe_loader(source)
    live = {name: getattr(facts, name) for name in _TORCH_DEFAULTS}
    dataset, dls = fields_of(loader).get("dataset"), fields_of(trainer).get("dls")

    def holds(value: Any) -> bool:
        items = list(value.values() if type(value) is dict else value[:2]) if type(value) in (dict, tuple) else [value]
        wrappers = [one for one in items if "Loader" in type(one).__name__ or one is loader]
        return any(one is loader for wrapper in wrappers for one in loaders_in(wrapper))

    def kind_of(call: ast.Call) -> _Kind:
        if _is_the_librarys(call, names, "DataLoader", "StatefulDataLoader") and is_a(loader, DataLoader):
            is_torchs = names.value(call.func) is DataLoader  # other libraries' differ after the second
            return _Kind("loader", _TORCH_DEFAULTS, _TORCH_POSITIONS[: None if is_torchs else 2])
        if _is_the_librarys(call, names, "DataLoader"):
            return _Kind("loaders", {"num_workers": 0}, ("dataset", "bs", "num_workers"))
        owner = name_of(getattr(call.func, "value", call))
        if dls is not None and (name_of(call) == "dataloaders" or owner.endswith("DataLoaders")):
            is_size = [type(names.value(names.origin(one))) is int for one in call.args[:1]] == [True]
            return _Kind("loaders", _FASTAI_DEFAULTS, ("bs",) if is_size else ())
        return _Kind("loader")

    candidates = names.makers(holds) or (_in_dls(dls, trainer, stage, names) if dls is not None else [])
    if not candidates and "fit_loop" in fields_of(trainer):
        candidates = [
            maker for value in names.results_of(_LOADER_HOOKS[stage], live=True) for maker in names.made(value)
        ]
    of_any = [call for call in names.calls if name_of(call) == "DataLoader" and not names.is_to_come(call)]
    datasets = {call: names.value(_given(call, 0, "dataset")) for call in of_any}
    if len(candidates) > 1:
        candidates = [one for one in candidates if any(datasets.get(one, UNKNOWN) is ok for ok in (UNKNOWN, dataset))]
    # One that is kept in a variable would have been found by that.
    unnamed = [call for call in of_any if datasets[call] is dataset and not isinstance(parent_of(call), ast.Assign)]
    kind = type(dataset).__name__  # as in `trainer.fit(model, DataLoader(Photos()))`
    unnamed += [call for call in of_any if names.is_running(call) and name_of(_given(call, 0, "dataset")) == kind]
    return _the_one(candidates or unnamed or _given_to_a_library(names, live), names, live, kind_of)


def _given_to_a_library(names: Names, live: Mapping[str, Any]) -> list[ast.Call]:
    """The calls on the user's innermost running line that give a loader's numbers, as `model.train(workers=2)` does."""
    if not (innermost := names.innermost()):
        return []
    scope, line = innermost
    found = []
    for call in (one for one in source_of(scope).calls if one.lineno <= line <= (one.end_lineno or 0)):
        given = [node for name, node in settings_in(call, names)[0].items() if name in live]
        if given and all(type(names.value(names.origin(node))) is int for node in given):
            found.append(call)
    return found


def _in_dls(dls: Any, learn: Any, stage: str, names: Names) -> list[Any]:
    made = names.makers(lambda value: value is dls)
    made = made or [one for call in _makers_of(learn, names) for one in names.made(_given(call, 0, "dls"))]
    return [
        maker
        for call in made
        for maker in (names.made(_given(call, int(stage == "valid"), "")) if name_of(call) == "DataLoaders" else [call])
    ]


def lightning_calls(trainer: Any, names: Names) -> list[Found | None]:
    def kind_of(call: ast.Call) -> _Kind:
        return _Kind("trainer", _LIGHTNING_DEFAULTS if _is_the_librarys(call, names, "Trainer") else None)

    return [_the_one(_makers_of(trainer, names), names, {"accumulation": trainer.accumulate_grad_batches}, kind_of)]


def hugging_face_calls(trainer: Any, names: Names) -> list[Found | None]:
    arguments, trainers = trainer.args, _makers_of(trainer, names)
    candidates = names.makers(lambda value: value is arguments)
    candidates = candidates or [one for call in trainers for one in names.made(_given(call, 1, "args"))]
    if not sys.argv[-1].endswith((".json", ".yaml")):  # the examples read a file of settings instead, if given one
        candidates = [one for one in candidates if name_of(one) in HUGGING_FACE_PARSERS] or candidates
    live = {setting: getattr(arguments, name) for setting, (name, _) in _ARGUMENTS.items()}
    defaults = {setting: default for setting, (_, default) in _ARGUMENTS.items()}

    def kind_of(call: ast.Call) -> _Kind:
        return _Kind("trainer", defaults if _is_the_librarys(call, names, type(arguments).__name__) else None)

    def collating(call: ast.Call) -> _Kind:
        is_plain = _is_the_librarys(call, names, "Trainer")
        return _Kind("collating", {}, ("model", "args", "data_collator")) if is_plain else _Kind("collating")

    settings = _the_one(candidates, names, live, kind_of)
    if settings and not list(names.results_of("get_train_dataloader")):
        settings.call.stages = ["train", "valid"]
    return [settings, _the_one(trainers, names, {}, collating)]


def fastai_calls(learn: Any, names: Names) -> list[Found | None]:
    """`to_bf16` exists only once its module is imported, and would come on top of a precision that is set already."""
    made = _makers_of(learn, names)
    if len(made) != 1 or not (isinstance(made[0], ast.Call) and name_of(made[0]).lower().endswith("learner")):
        return []
    call = described("learner", made[0], names, {})
    if hasattr(type(learn), "to_bf16") and not any("MixedPrecision" in type(one).__name__ for one in learn.cbs):
        call.end = after(made[0])
    given, is_all = settings_in(made[0], names)
    is_fastais = str(getattr(names.value(made[0].func), "__module__", "")).startswith("fastai.")
    return [Found(made[0], call), Found(made[0], described("norms", made[0], names, given, is_all and is_fastais))]

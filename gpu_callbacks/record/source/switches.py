"""Find the settings that no live object leads to: checkpointing, the optimiser's, padding and the size of images."""

from __future__ import annotations

import ast
import re
from typing import Any

from torch.optim import Adam, AdamW

from gpu_callbacks.model.program import CHECKPOINTING_OFF, SETTING_OF, Argument, Call
from gpu_callbacks.record.data.reachable import fields_of
from gpu_callbacks.record.source.calls import described, settings_in
from gpu_callbacks.record.source.files import FUNCTIONS, around, name_of, parent_of, scope_of
from gpu_callbacks.record.source.makers import Found
from gpu_callbacks.record.source.names import Names

CHECKPOINTING = "gradient_checkpointing"
CHECKPOINTS_BY_DEFAULT = "prepare_model_for_kbit_training"
_RESIZES = ("Resize", "RandomResizedCrop")


def _of_this_fit(found: list[Found], names: Names) -> list[Found]:
    """Those in or around the running code, or else in the only function that has any. A cell may have run twice."""
    running = {scope for inner in names.running for scope in (inner, *around(inner))}
    found = list({(one.call.start.function, ast.dump(one.node)): one for one in found}.values())
    near = [one for one in found if scope_of(one.node) in running or not scope_of(scope_of(one.node))]
    return near or (found if len({scope_of(one.node) for one in found}) == 1 else [])


def checkpointing(names: Names) -> list[Found]:
    """The calls that turn it on. The keyword of a trainer's arguments is stored with those."""
    found = []
    for node in (call for call in names.calls if not names.is_to_come(call)):
        call = _by_a_method(node, names) if name_of(node) in CHECKPOINTING_OFF else _by_a_keyword(node, names)
        found += [Found(node, call)] if call else []
    return _of_this_fit(found, names)


def _by_a_method(node: ast.Call, names: Names) -> Call | None:
    holders = list(around(node))
    tests = [one.test for one in holders if isinstance(one, ast.If) and any(part in holders for part in one.body)]
    conditions = [*node.args, *(one.value for one in node.keywords), *tests]
    keys = [names.flag_key(names.origin(one)) or "" for one in conditions]
    key = next((one for one in keys if re.search("check|ckpt", one)), None)
    if any(names.value(one) is False for one in conditions) or (key and not names.flags[key].value):
        return None
    call = described("checkpointing", node, names, {})
    call.arguments = {CHECKPOINTING: Argument(flag=key)} if key else {}
    return call


def _by_a_keyword(node: ast.Call, names: Names) -> Call | None:
    switch = next((one.value for one in node.keywords if SETTING_OF.get(one.arg or "") == CHECKPOINTING), None)
    if switch and names.value(switch) is not False and not name_of(node).endswith(("Arguments", "Config")):
        return described("checkpointing", node, names, {CHECKPOINTING: switch})
    if name_of(node) == CHECKPOINTS_BY_DEFAULT and not switch:
        given, is_all = settings_in(node, names, ("model", "use_gradient_checkpointing"))
        return described("checkpointing", node, names, given, takes_more=is_all)
    return None


def optimizers(names: Names, trainer: Any) -> list[Found]:
    """The calls of torch's Adam and AdamW. Under mixed precision, Lightning refuses to clip for a fused one."""
    clips = fields_of(trainer).get("gradient_clip_val") or any(name_of(one) == "clip_gradients" for one in names.calls)
    found = []
    for node in (call for call in names.calls if name_of(call) in ("Adam", "AdamW") and not names.is_to_come(call)):
        given, is_all = settings_in(node, names)
        is_torchs = any(names.value(node.func) is kind for kind in (Adam, AdamW))
        found.append(Found(node, described("optimizer", node, names, given, is_all and is_torchs and not clips)))
    return _of_this_fit(found, names)


def padding(names: Names) -> list[Found]:
    """The calls that pad to a fixed length."""
    found = []
    for node in names.calls:
        for keyword in node.keywords:
            if keyword.arg in ("padding", "pad_to_max_length") and not names.is_to_come(node):
                values = (names.value(keyword.value), names.value(names.origin(keyword.value)))
                wanted = "max_length" if keyword.arg == "padding" else True
                if any(type(one) is type(wanted) and one == wanted for one in values):
                    found.append(Found(node, described("tokenizer", node, names, {"padding": keyword.value})))
    return _of_this_fit(found, names)


def keeps_samples_apart(tokenising: ast.Call, names: Names) -> bool:
    """Whether texts of different lengths are sure not to be put into one tensor before the loader has them."""
    function = scope_of(tokenising)
    if not isinstance(function, FUNCTIONS):
        return False
    if getattr(function, "name", None) == "__getitem__":
        return True
    mapped = [one for call in names.calls if name_of(call) == "map" for one in call.args[:1]]
    is_mapped = any(one is function or name_of(one) == getattr(function, "name", None) for one in mapped)
    makes_tensors = any(one.arg in (None, "return_tensors") for one in tokenising.keywords)
    return is_mapped and isinstance(parent_of(tokenising), ast.Return | ast.Lambda) and not makes_tensors


def largest_resize(names: Names) -> tuple[int, ast.Call] | None:
    sizes = []
    for call in names.calls:
        if name_of(call) in _RESIZES and (
            given := call.args or [one.value for one in call.keywords if one.arg == "size"]
        ):
            parts = [names.value(names.origin(one)) for one in getattr(given[0], "elts", given[:1])]
            if not parts or any(type(part) is not int for part in parts):
                return None
            sizes.append((max(parts), call))
    return max(sizes, key=lambda one: one[0], default=None)

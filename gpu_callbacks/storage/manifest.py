"""`run.json`: the format's number, and the facts of each fit."""

from __future__ import annotations

import json
import math
import sys
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

from gpu_callbacks.model.facts import Fit
from gpu_callbacks.storage.files import excerpt, open_text, refusal, replacing

FORMAT = 1
MAX_MANIFEST_MIB = 64
MANIFEST, STEPS, SAMPLES, EPOCHS = FOLDER_FILES = ("run.json", "steps.csv", "samples.csv", "epochs.csv")
_WORDS = {int: "a whole number", float: "a number", str: "text", bool: "true or false", list: "a list"}
_hints = cache(get_type_hints)


def empty_manifest() -> dict[str, Any]:
    return {"format": FORMAT, "fits": []}


def read_manifest(path: Path) -> dict[str, Any]:
    """The document as it is, so that writing it back keeps the keys of a later release."""
    with open_text(path, MAX_MANIFEST_MIB) as file:
        try:
            document = json.load(file, parse_constant=lambda _: None)
        except (ValueError, RecursionError) as error:
            raise refusal(path, f"not valid JSON ({error})") from None
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise refusal(path, "not a run's run.json: it has no format number")
    if version > FORMAT:
        raise refusal(path, f"format {version} is newer than this release's {FORMAT}: upgrade gpu-callbacks")
    if not isinstance(document.get("fits"), list):
        raise refusal(path, "not a run's run.json: it has no list of fits")
    return dict(document)


def write_manifest(path: Path, document: dict[str, Any]) -> None:
    """A line per fit: with `indent`, json encodes in Python, and that holds up the training thread."""
    others = json.dumps({key: value for key, value in document.items() if key != "fits"}, allow_nan=False)
    fits = ",\n".join(json.dumps(entry, allow_nan=False) for entry in document["fits"])
    with replacing(path, f".{path.name}.tmp") as file:
        file.write(f'{others[:-1]}, "fits": [\n{fits}\n]}}\n'.encode())


def decoded_fits(path: Path, document: dict[str, Any]) -> list[Fit]:
    try:
        fits: list[Fit] = _decoded(document["fits"], list[Fit], "fits")
    except TypeError as error:
        raise refusal(path, str(error)) from None
    if len({(fit.fit, fit.rank) for fit in fits}) < len(fits):
        raise refusal(path, "two fits have the same number and rank")
    return fits


def encoded(value: Any) -> Any:
    """Plain JSON values. A field that is NaN or infinite is left out, so it loads as its default."""
    if is_dataclass(value):
        pairs = ((field.name, encoded(getattr(value, field.name))) for field in fields(value))
        return {name: item for name, item in pairs if not isinstance(item, float) or math.isfinite(item)}
    if isinstance(value, dict):
        return {key: encoded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [encoded(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _decoded(value: Any, kind: Any, where: str) -> Any:
    if isinstance(kind, UnionType):
        if value is None:
            return None
        (kind,) = (option for option in get_args(kind) if option is not NoneType)
    origin, found = get_origin(kind), type(value)
    if isinstance(kind, type) and is_dataclass(kind) and found is dict:
        hints = _hints(kind)
        return kind(**{key: _decoded(value[key], hints[key], f"{where}.{key}") for key in hints if key in value})
    if origin is list and found is list:
        return [_decoded(item, get_args(kind)[0], f"{where}[{at}]") for at, item in enumerate(value)]
    if origin is dict and found is dict:
        return {key: _decoded(item, get_args(kind)[1], f"{where}.{key}") for key, item in value.items()}
    if kind is float and found in (int, float) and abs(value) <= sys.float_info.max:
        return value
    if kind is int and found in (int, float) and abs(value) < 2**63 and value == int(value):
        return int(value)
    if kind in (str, bool) and found is kind:
        return value
    raise TypeError(f"{where} is {excerpt(json.dumps(value))}, not {_WORDS.get(origin or kind, 'an object')}")

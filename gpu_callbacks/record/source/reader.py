"""Look at the user's source as each stage's first pass begins, while the program's variables can be seen."""

from __future__ import annotations

import argparse
import ast
import copy
import os
import re
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from gpu_callbacks.model.containment import contained
from gpu_callbacks.model.facts import Fit, Site
from gpu_callbacks.model.packages import transform_in
from gpu_callbacks.model.program import SETTING_OF, Call, Program
from gpu_callbacks.model.secrets import masked
from gpu_callbacks.record.data.image_headers import LONGEST_PATH
from gpu_callbacks.record.data.reachable import fields_of, is_a, is_a_named
from gpu_callbacks.record.memory.variables import is_users, locals_of, own_stack
from gpu_callbacks.record.source import flags, makers, switches
from gpu_callbacks.record.source.files import Source, name_of, span_of, users_sources
from gpu_callbacks.record.source.names import Names

PART = "reading the program"
_FRAMEWORKS = {  # by source: an attribute of its trainer, and what finds the calls that made that
    "lightning": ("fit_loop", makers.lightning_calls),
    "transformers": ("callback_handler", makers.hugging_face_calls),
    "fastai": ("dls", makers.fastai_calls),
}
_GOES_WITH_AN_IMAGE = re.compile(r"Mask|Segment|BBox|Point|csv|json|\.txt")


class ProgramReader:
    def __init__(self, fit: Fit) -> None:
        self._fit, self._program = fit, Program()
        self._sources: dict[Source, dict[str, Any]] | None = None
        self._stages: set[str] = set()
        self._calls: dict[tuple[ast.Call, str], Call] = {}
        self._takes_any_length = False
        self._folders: set[Path] = set()

    def facts(self, images: list[str], sites: list[Site]) -> Program | None:
        """`images` are the paths of a few of the training images."""
        if self._sources is None or not (self._sources or self._program.flags):
            return None
        program = copy.deepcopy(self._program)
        program.calls += _transforms_made(sites, [call for source in self._sources for call in source.calls])
        paths = [_whole(program.folder, image) for image in images]
        holding = [one for one in self._folders if paths and all(one in path.parents for path in paths)]
        # The working directory, or one above it, may hold anything else too.
        if (deepest := max(holding, default=None)) and not Path(program.folder).is_relative_to(deepest):
            program.photos = str(deepest) if masked(str(deepest)) == str(deepest) else None
        return program

    def look(self, stage: str, loader: Any, model: Any) -> None:
        if stage in self._stages or self._fit.light:
            return
        self._stages.add(stage)
        with contained(self._fit.faults, PART):
            stack = list(own_stack())
            frames = [frame for frame in stack if is_users(frame)]
            if self._sources is None:
                self._sources = users_sources(frames)
            self._look(stage, loader, model, Names(self._sources, frames), stack)

    def _trainer_in(self, stack: list[FrameType]) -> Any:
        if self._fit.source not in _FRAMEWORKS:
            return None
        owners = (locals_of(frame).get("self") for frame in stack if frame.f_code.co_name in ("fit", "train", "_run"))
        return next((one for one in owners if _FRAMEWORKS[self._fit.source][0] in fields_of(one)), None)

    def _look(self, stage: str, loader: Any, model: Any, names: Names, stack: list[FrameType]) -> None:
        trainer = self._trainer_in(stack)
        program, found = copy.copy(self._program), []  # another thread may be copying the present one
        names.know(model, fields_of(trainer).get("datamodule"))
        if made := makers.loader_call(loader, stage, names, trainer):
            known = self._calls.get((made.node, made.call.role))
            made.call.stages = [*(known.stages if known else ()), stage]
            found.append(made)
        if stage == "train":
            found += filter(None, _FRAMEWORKS[self._fit.source][1](trainer, names) if trainer is not None else ())
            found += switches.checkpointing(names) + switches.optimizers(names, trainer)
            found += (padded := switches.padding(names))
            is_apart = len(padded) == 1 and switches.keeps_samples_apart(padded[0].node, names)
            self._takes_any_length = is_apart and _classifies_texts(model)
            _note_the_rest(program, names)
            self._folders = _paths_in(names, program.folder) if program.resize else set()
        for node, call in found:
            if self._takes_any_length or stage != "train":
                call.tokenizer = _tokenizer_in(names.variables(node))
            self._calls[node, call.role] = call
        program.calls = list(self._calls.values())
        used = {one.flag for call in program.calls for one in call.arguments.values()}
        declared = {key: one for key, one in names.flags.items() if key in used or key in SETTING_OF}
        program.flags = flags.typed_flags(names) | program.flags | declared
        if self._fit.source == "lightning":
            program.flags |= flags.lightning_flags(trainer, names, stack)
        known_texts = {ast.dump(node) for node, _ in self._calls}
        batching = [call for call in names.calls if name_of(call).endswith(("Trainer", "DataLoader"))]
        program.may_pad_by_batch = self._takes_any_length and all(ast.dump(call) in known_texts for call in batching)
        self._program = program


def _transforms_made(sites: list[Site], calls: list[ast.Call]) -> list[Call]:
    """Of the transforms that were seen to run, those that only one line of the user's makes."""
    found = []
    for name in sorted({transform_in(function) or "" for site in sites for function in site.below} - {""}):
        made = {ast.dump(call): call for call in calls if name_of(call) == name}  # a cell may have run twice
        if len(made) == 1:
            found.append(Call("transform", name, span_of(made.popitem()[1])))
    return found


def _note_the_rest(program: Program, names: Names) -> None:
    program.folder = os.getcwd()
    if innermost := names.innermost():
        scope, line = innermost
        program.entry = span_of(scope, (line, 0), (line + 1, 0))
        program.entry.function = getattr(scope, "name", "<module>")
    if resize := switches.largest_resize(names):
        program.resize_to, program.resize = resize[0], span_of(resize[1])
        program.only_photos = not any(_GOES_WITH_AN_IMAGE.search(source.text) for source in names.sources)


def _paths_in(names: Names, folder: str) -> set[Path]:
    """Every text of the program's that may be a path: in its variables, its flags and the arguments of its calls."""
    values = [*names.variables().values(), *(names.value(one) for call in names.calls for one in call.args[:2])]
    values += [names.value(one.value) for call in names.calls for one in call.keywords]
    values += [item for one in values if is_a(one, argparse.Namespace) for item in fields_of(one).values()]
    texts = {str(one) for one in values if type(one) is str or is_a(one, Path)}
    return {_whole(folder, text) for text in texts if len(text) < LONGEST_PATH}


def _whole(folder: str, path: str) -> Path:
    return Path(os.path.normpath(os.path.join(folder, path)))


def _classifies_texts(model: Any) -> bool:
    parts = model.modules() if isinstance(model, torch.nn.Module) else ()
    return any(type(part).__name__.endswith("ForSequenceClassification") for part in parts)


def _tokenizer_in(variables: dict[str, Any]) -> str | None:
    """The name of the only one."""
    found = {
        id(value): name
        for name, value in variables.items()
        if not name.startswith("_") and is_a_named(value, "PreTrainedTokenizerBase")
    }
    return found.popitem()[1] if len(found) == 1 else None

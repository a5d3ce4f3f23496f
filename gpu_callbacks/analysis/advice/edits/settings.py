"""Work out what in the user's program has to change for a setting to have another value."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from gpu_callbacks.analysis.advice.frameworks import NO_NAN_FILTER, PLAIN, Framework
from gpu_callbacks.model.facts import Fit, Loader
from gpu_callbacks.model.program import (
    CHECKPOINTING_OFF,
    HUGGING_FACE_PARSERS,
    SETTING_OF,
    Argument,
    Call,
    Flag,
    Program,
    Span,
)

LOADER_SETTINGS = ("batch_size", "num_workers", "persistent_workers", "pin_memory", "prefetch_factor")
COLLATOR = "DataCollatorWithPadding"
_SPELLINGS = {"bf16-mixed": ("bf16-mixed", "bf16", "bfloat16"), "16-mixed": ("16-mixed", "fp16", "float16", "16")}


class Uncertain(Exception):
    """Some part of the change has no certain place, and the other parts alone might do harm."""


@dataclass
class Changes:
    replaced: list[tuple[Span, str]] = field(default_factory=list)
    added: list[tuple[Call, str, str]] = field(default_factory=list)  # a keyword and its value
    imports: list[tuple[Span, str]] = field(default_factory=list)  # a statement for the line before
    flags: list[str] = field(default_factory=list)  # as in "--workers 4"
    flags_to_drop: list[str] = field(default_factory=list)
    places: list[Span] = field(default_factory=list)  # where the settings stand, even if they cannot be changed
    covered: list[str] = field(default_factory=list)  # the lines of the general fix that `Editor.follow` carried out

    def __bool__(self) -> bool:
        return bool(self.replaced or self.added or self.flags or self.flags_to_drop)


class Editor:
    """Each public method adds to `changes`, or raises `Uncertain`."""

    def __init__(self, facts: Fit, program: Program, framework: Framework) -> None:
        self._facts, self._program, self._framework = facts, program, framework
        self.changes = Changes()

    def _calls(self, role: str) -> list[Call]:
        return [call for call in self._program.calls if call.role == role]

    def change(self, change: Mapping[str, Any], stages: tuple[str, ...]) -> None:
        for name, value in change.items():
            if name == "precision":
                self._mix_precision(value)
            elif name == "gradient_checkpointing" and not value:
                self._stop_checkpointing()
            elif name not in LOADER_SETTINGS:
                raise Uncertain
        if of_loaders := {name: value for name, value in change.items() if name in LOADER_SETTINGS}:
            for stage in stages:
                self._change_loader(stage, of_loaders)

    def follow(self, fix: str) -> None:
        """For a fix that has no `change`. Each of these lines is safe alone, so the others may stay as they are."""
        edit_of = {
            NO_NAN_FILTER: self._stop_testing_for_nan,
            self._framework.unblocked_copy: self._unblock_the_copy,
            self._framework.freeze_norms: self._freeze_norms,
            **dict.fromkeys((self._framework.fused_optimizer, PLAIN.fused_optimizer), self._fuse_the_optimizer),
        }
        for line in (one for one in fix.split("\n") if one in edit_of):
            with suppress(Uncertain):
                edit_of[line]()
                self.changes.covered.append(line)

    def _the_call(self, role: str) -> Call:
        if len(calls := self._calls(role)) != 1:
            raise Uncertain
        return calls[0]

    def _stop_testing_for_nan(self) -> None:
        self._set(self._the_call("trainer"), "logging_nan_inf_filter", "logging_nan_inf_filter", False, True)

    def _unblock_the_copy(self) -> None:
        """A configuration that is there already has other keys to keep."""
        call = self._the_call("trainer")
        if self._framework.name != "transformers" or "accelerator_config" in call.arguments or not call.end:
            raise Uncertain
        self.changes.added.append((call, "accelerator_config", '{"non_blocking": True}'))

    def _freeze_norms(self) -> None:
        self._set(self._the_call("norms"), "train_bn", "train_bn", False, True)

    def _fuse_the_optimizer(self) -> None:
        calls, holders = self._calls("optimizer"), self._facts.holders
        if not (holders and holders.can_be_fused) or any("fused" in one.arguments or not one.end for one in calls):
            raise Uncertain
        if calls:
            self.changes.added += [(call, "fused", "True") for call in calls]
        elif self._framework.name == "transformers" and holders.optimizer == "AdamW":
            self._set(self._the_call("trainer"), "optim", "optim", "adamw_torch_fused", "adamw_torch")
        else:
            raise Uncertain

    def _change_loader(self, stage: str, change: dict[str, Any]) -> None:
        loader = self._facts.loaders.get(stage, Loader())
        call = next((call for call in self._program.calls if stage in call.stages), None)
        if stage == "valid" and 0 < change.get("num_workers", 0) <= (loader.num_workers or 0):
            return
        is_a_librarys = not any(call.stages for call in self._program.calls)
        if stage == "valid" and is_a_librarys and self.changes.flags:  # it has no other flag that we know of
            return
        self._note_place(call, next(iter(change)))
        if not self._is_safe(loader, change):
            raise Uncertain
        for name, value in change.items():
            now, written = getattr(loader, name), None
            if name == "batch_size":
                self._keep_the_update(now, value)
                now, value = (max(1, size // self._framework.gpus_per_batch) for size in (now, value))
            needs_workers = name in ("persistent_workers", "prefetch_factor")  # these raise without any
            if now == value or (needs_workers and not change.get("num_workers", loader.num_workers)):
                continue
            if needs_workers and (count := self._varying_workers(call)):
                written = f"{count} > 0" if name == "persistent_workers" else f"{value} if {count} else None"
            keyword = name if call and call.role == "loader" else self._framework.setting_names.get(name, name)
            self._set(call, name, keyword, value, now, written)

    def _varying_workers(self, call: Call | None) -> str | None:
        """The expression of their number, if that may be 0 for another loader or in another run."""
        given = call and call.arguments.get("num_workers")
        replaced = [span for span, _ in self.changes.replaced]
        if not (given and given.written) or given.written in (given.literal, *replaced):
            return None
        return f"({given.written.text})" if " " in given.written.text else given.written.text

    def _is_safe(self, loader: Loader, change: Mapping[str, Any]) -> bool:
        if "batch_size" in change and (loader.has_batch_sampler or not loader.batch_size):
            return False
        if "num_workers" not in change:
            return True
        if not change["num_workers"]:
            prefetches = any("prefetch_factor" in call.arguments for call in self._program.calls)
            return not (loader.persistent_workers or prefetches)
        # Spawned workers import the program, which has to be ready for that. And both loaders may share one value.
        idle = [one for one in self._facts.loaders.values() if not one.num_workers]
        return not any(one.start_method != "fork" or one.holds_cuda or one.open_file for one in idle)

    def _keep_the_update(self, size: int, new_size: int) -> None:
        """A smaller batch comes with more accumulation, and a larger one takes its place."""
        now = self._facts.accumulation
        if (wanted := math.ceil(now * size / new_size)) != now:
            keyword = self._framework.setting_names.get("accumulation")
            if not keyword:
                raise Uncertain
            self._set(next(iter(self._calls("trainer")), None), "accumulation", keyword, wanted, now)

    def _note_place(self, call: Call | None, name: str) -> None:
        if call:
            given = call.arguments.get(name)
            self.changes.places.append((given and given.written) or call.start)

    def _set(
        self, call: Call | None, name: str, keyword: str, value: Any, now: Any, written: str | None = None
    ) -> None:
        given, text = call and call.arguments.get(name), json.dumps(value) if isinstance(value, str) else str(value)
        if call and call.name in HUGGING_FACE_PARSERS:
            self.changes.flags.append(f"--{keyword} {value}")
        elif given and given.flag:
            self._give_flag(self._program.flags[given.flag], value)
        elif given and given.literal:
            is_here = given.literal == given.written
            self.changes.replaced.append((given.literal, written if written and is_here else text))
        elif call and call.end and not given:
            self.changes.added.append((call, keyword, written or text))
        elif len(flags := [one for one in self._flags_for(name) if one.value == now]) == 1:
            self._give_flag(flags[0], value)
        elif given and given.written and name not in ("batch_size", "accumulation"):  # other lines may rely on those
            self.changes.replaced.append((given.written, written or text))
        else:
            raise Uncertain

    def _flags_for(self, *names: str) -> list[Flag]:
        return [flag for name in names for key, flag in self._program.flags.items() if SETTING_OF.get(key) == name]

    def _give_flag(self, flag: Flag, value: Any) -> None:
        self.changes.places += [flag.place] if flag.place else []
        if flag.action == "store":
            words = [one for one in _SPELLINGS.get(value, (str(value),)) if one in flag.choices or not flag.choices]
            takes_a_number = isinstance(flag.value, int) and not flag.choices
            if not words or isinstance(value, bool) or (isinstance(value, str) and takes_a_number):
                raise Uncertain
            self.changes.flags.append(flag.name + ("" if flag.name.endswith("=") else " ") + words[0])
        elif not isinstance(value, bool) or flag.value == value:
            raise Uncertain
        elif flag.action == "BooleanOptionalAction":
            self.changes.flags.append(flag.name if value else f"--no-{flag.name[2:]}")
        else:
            is_wanted = value == (flag.action == "store_true")
            (self.changes.flags if is_wanted else self.changes.flags_to_drop).append(flag.name)

    def _mix_precision(self, precision: str) -> None:
        half, other = ("bf16", "fp16") if precision.startswith("bf16") else ("fp16", "bf16")
        call = next(iter(self._calls("trainer") + self._calls("learner")), None)
        self._note_place(call, "precision" if self._framework.name == "lightning" else half)
        switches = self._flags_for(half, "amp", other)
        given = call.arguments.get("precision") if call else None
        is_worked_out = given and not (given.literal or given.flag)  # as in `16 if args.amp else 32`
        if call and call.role == "learner":
            if not call.end:
                raise Uncertain
            self.changes.replaced.append((call.end, f".to_{half}()"))
        elif call and self._framework.name == "transformers":
            self._set(call, half, half, True, False)
            may_be_typed = call.name in HUGGING_FACE_PARSERS and self._facts.model.reduced_precision
            if may_be_typed or ((given := call.arguments.get(other)) and not self._is_off(given)):  # both would raise
                self._set(call, other, other, False, True)
        elif call and not (switches and is_worked_out):
            self._set(call, "precision", "precision", precision, now=object())
        elif any(flag.value is True for flag in switches):
            raise Uncertain
        elif flags := [one for one in self._flags_for("precision") if one.choices]:
            self._give_flag(flags[0], precision)
        elif flags := self._flags_for(half, "amp", "fp16"):
            self._give_flag(flags[0], True)

    def _is_off(self, given: Argument) -> bool:
        if given.flag:
            return not self._program.flags[given.flag].value
        return given.literal is not None and given.literal.text == "False"

    def _stop_checkpointing(self) -> None:
        """Every switch, as any one that is left would turn it on again."""
        name, calls = "gradient_checkpointing", self._calls("checkpointing")
        for call in self._calls("trainer") if self._framework.name == "transformers" else ():
            given = call.arguments.get(name)
            may_be_the_default = not calls and call.name != "TrainingArguments"  # as it is in TRL's classes
            if (given and not self._is_off(given)) or (may_be_the_default and not given):
                calls.append(call)
        for call in calls:
            self._note_place(call, name)
        for call in calls:
            if call.name not in CHECKPOINTING_OFF or call.arguments:
                self._set(call, name, name if call.role == "trainer" else f"use_{name}", False, True)
            elif call.start.text.count("(") == call.start.text.count(")"):
                self.changes.replaced.append((call.start, CHECKPOINTING_OFF[call.name]))
            else:  # it goes on in the next line
                raise Uncertain
        if not calls:
            self._set(None, name, name, False, True)

    def pad_by_batch(self) -> None:
        """Stop padding each text, and give every loader a collator that pads."""
        padded = self._calls("tokenizer")
        if len(padded) != 1:
            raise Uncertain
        self._note_place(padded[0], "padding")
        if flags := [flag for flag in self._flags_for("padding") if flag.value is True]:
            self._give_flag(flags[0], False)  # a program with this switch has a collator for when it is off
            return
        calls = self._calls("collating") or self._calls("loader")
        # The collator renames "label", which only Trainer is sure not to mind.
        labels = ("labels", "label") if self._calls("collating") else ("labels",)
        has_only_tokens = all(loader.token_batch in labels for loader in self._facts.loaders.values())
        written = padded[0].arguments["padding"].written
        if not (calls and written and has_only_tokens and self._program.may_pad_by_batch):
            raise Uncertain
        self.changes.replaced.append((written, "False"))
        for call in calls:
            given, collator = call.arguments.get("collate_fn"), f"{COLLATOR}({call.tokenizer})"
            if given and given.maker == COLLATOR:
                continue
            is_default = not given or (given.written and given.written.text == "default_data_collator")
            if not (is_default and call.tokenizer and call.starts_statement):
                raise Uncertain
            keyword = "collate_fn" if call.role == "loader" else "data_collator"
            self._set(call, "collate_fn", keyword, value=None, now=None, written=collator)
            self.changes.imports.append((call.start, f"from transformers import {COLLATOR}"))

"""The flags that no `add_argument` of the user's declares: those that were typed, and LightningCLI's."""

from __future__ import annotations

import ast
import re
import sys
from types import FrameType
from typing import Any

from gpu_callbacks.model.program import SETTING_OF, Flag
from gpu_callbacks.record.data.reachable import fields_of, is_a_named
from gpu_callbacks.record.memory.variables import locals_of
from gpu_callbacks.record.source.files import name_of
from gpu_callbacks.record.source.names import Names

_TYPED = re.compile(r"(?<!\S)((?:--|\+{1,2})?(?:[\w-]+\.)*([\w-]+)=|--(?:[\w-]+\.)*([\w-]+) )(\d{1,9})(?!\S)")


def typed_flags(names: Names) -> dict[str, Flag]:
    """Numbers on the command line that are named for a setting, as in `--num-workers 2` and Hydra's `data.bs=64`."""
    declaring = [call for call in names.calls if name_of(call) == "add_argument"]
    declared = {one.value for call in declaring for one in call.args if isinstance(one, ast.Constant)}
    found: dict[str, list[Flag]] = {}
    for name, *keys, value in _TYPED.findall(" ".join(word for word in sys.argv[1:] if " " not in word)):
        if (key := "".join(keys).lstrip("-").replace("-", "_")) in SETTING_OF and name.rstrip("= ") not in declared:
            found.setdefault(key, []).append(Flag(name.rstrip(), int(value)))
    return {key: flags[0] for key, flags in found.items() if len(flags) == 1}


def lightning_flags(trainer: Any, names: Names, stack: list[FrameType]) -> dict[str, Flag]:
    """Empty unless a LightningCLI made this trainer from the command line."""
    running = [locals_of(frame).get("self") for frame in stack if frame.f_code.co_name == "__init__"]
    commands = [one for one in (*running, *names.variables().values()) if is_a_named(one, "LightningCLI")]
    fields = next((one for one in map(fields_of, commands) if one.get("trainer") is trainer), None)
    calls = [call for call in names.calls if name_of(call).endswith("CLI")]
    if not fields or any(one.arg in ("args", None) for call in calls for one in call.keywords):
        return {}
    config = fields_of(fields["config"])
    sections = fields_of(config[fields["subcommand"]]) if fields.get("subcommand") else config
    flags = {
        "precision": Flag("--trainer.precision", choices=["bf16-mixed", "16-mixed"]),
        "accumulate_grad_batches": Flag("--trainer.accumulate_grad_batches", trainer.accumulate_grad_batches),
    }
    of_data, of_model = (_numbers_in(sections.get(section)) for section in ("data", "model"))
    for section, own, other in (("data", of_data, of_model), ("model", of_model, of_data)):
        # One that is in both may be linked to the other, and then has no flag.
        flags |= {key: Flag(f"--{section}.{key}", own[key]) for key in own if key not in (*other, *flags)}
    return flags


def _numbers_in(section: Any) -> dict[str, int]:
    """Those that give a setting. They are under `init_args` where the class is chosen by a flag too."""
    arguments = fields_of(fields_of(section).get("init_args", section))
    return {key: value for key, value in arguments.items() if key in SETTING_OF and type(value) is int}

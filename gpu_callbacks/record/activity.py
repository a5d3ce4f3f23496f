"""Say what a thread's stack shows it doing, and on which line of the user's code.

Activities: `python` (the user's Python, or a library other than torch), `torch` (launching work), `backward`,
`op` (a call on a line of the user's that could be either), `sync`, `copy`, `cache`, `checkpoint`, `anomaly`,
`collective`, `compile`, `loader` (inside a DataLoader) and `framework`.
"""

from __future__ import annotations

import dis
import gc
import os
import sys
import sysconfig
from collections.abc import Mapping
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from gpu_callbacks.record.snapshot import Frame

_STDLIB = os.path.normcase(sysconfig.get_path("stdlib") + os.sep)
_FRAMEWORKS = {
    *("fastai", "fastcore", "fastprogress", "fasttransform", "plum", "accelerate", "gpu_callbacks"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"),
}
_HOST_SIDE_TORCH = ("torchvision.transforms", "torchmetrics", "torchaudio", "kornia", "torch.utils.tensorboard")
_MARKS = {  # module or function -> activity of everything below it
    ("torch.serialization", "save"): "checkpoint",
    ("safetensors.torch", "save_file"): "checkpoint",
    "torch.distributed.checkpoint.state_dict_saver": "checkpoint",
    "save_checkpoint": "checkpoint",
    "save_pretrained": "checkpoint",
    "torch.utils.data.dataloader": "loader",
    "torch.utils.data._utils.fetch": "loader",
    "torch._dynamo.convert_frame": "compile",
    ("torch.fx.traceback", "format_stack"): "anomaly",
    ("torch.autograd", "backward"): "backward",
    ("torch.autograd", "grad"): "backward",
    ("torch.cuda.memory", "empty_cache"): "cache",
    ("torch.accelerator.memory", "empty_cache"): "cache",
    ("torch.cuda", "synchronize"): "sync",
    "torch._tensor_str": "sync",
    ("fastai.torch_core", "to_device"): "copy",
    "move_data_to_device": "copy",
}
_COMPREHENSIONS = ("<genexpr>", "<listcomp>", "<dictcomp>", "<setcomp>")
_SYNCS = {"item", "cpu", "tolist", "numpy", "synchronize", "nonzero"}
_TELLING = {*_SYNCS, "to", "cuda", "collect"}
_TENSOR_TESTS = ("POP_JUMP_FORWARD_IF", "TO_BOOL", *(("POP_JUMP_IF",) if sys.version_info >= (3, 12) else ()))
_LOOPING = ("JUMP_BACKWARD", "POP_JUMP_BACKWARD", "JUMP_ABSOLUTE", "FOR_ITER", "RESUME", "YIELD_VALUE")


class Place(NamedTuple):
    activity: str
    file: str | None
    line: int | None
    function: str | None
    library: str | None
    callback: str | None


class _Code(NamedTuple):
    code: CodeType  # kept so that its id stays its own
    owner: str  # user, torch, framework or library
    name: str
    mark: str | None
    callback: str | None


class StackReader:
    def __init__(self, callbacks: Mapping[int, str] | None = None, user_file: str | None = None) -> None:
        """`callbacks` names code objects by id. `user_file` is the user's even if it is installed."""
        self._callbacks, self._user_file = callbacks or {}, user_file
        self._codes: dict[int, _Code] = {}
        self._lines: dict[tuple[int, int], tuple[int, str | None]] = {}
        self.user_files: set[str] = set()
        self.saw_autocast = False

    def read(self, stack: list[Frame]) -> Place:
        """Innermost frame first. A worker's stack counts up to its loop."""
        leaf = user = called = mark = callback = None
        torch_below = False
        for frame in stack:
            code = self._codes.get(id(frame[0])) or self._learn(frame[0], frame[2])
            if code.mark == "top":
                break
            if code.mark == "skip":
                continue
            if code.mark == "checkpoint" and mark != "checkpoint":
                user = None  # the line to change is the one that saves, not one that pickling runs
            mark, callback = (mark if mark == "checkpoint" else code.mark or mark), code.callback or callback
            leaf = leaf or frame
            if user is None and code.owner == "user":
                user = None if frame[0].co_name in _COMPREHENSIONS else frame
            elif user is None:
                called, torch_below = code, torch_below or code.owner == "torch"
        if leaf is None:
            return Place("framework", None, None, None, None, None)
        innermost, called = self._codes[id(leaf[0])], called if user and called and called.owner == "library" else None
        if mark is None and innermost.name.startswith(("torch.distributed", "torch.nn.parallel")):
            mark = "collective"
        activity = mark or self._line(leaf)[1] or ("python" if called else "torch" if torch_below else "framework")
        below = called or innermost
        library = below.name if below.owner != "user" and activity not in ("torch", "framework") else None
        if user is None:
            return Place(activity, None, None, None, library, callback)
        return Place(activity, user[0].co_filename, self._line(user)[0], user[0].co_name, library, callback)

    def _line(self, frame: Frame) -> tuple[int, str | None]:
        """The number of the line that the frame is at, and its activity if the line itself shows it."""
        code, offset, names = frame
        if (key := (id(code), offset)) not in self._lines:
            known = self._codes[id(code)]
            line = (
                next((at for start, end, at in code.co_lines() if start <= offset < end), None) or code.co_firstlineno
            )
            # An optimiser calls .item() on counters that are on the CPU.
            reads = (
                None
                if known.name.startswith("torch.optim")
                else _read_line(code, offset, line, names, known.owner == "user")
            )
            self._lines[key] = line, reads
        return self._lines[key]

    def _learn(self, code: CodeType, names: dict[str, Any]) -> _Code:
        module = str(names.get("__name__"))
        file, package = code.co_filename, module.partition(".")[0]
        installed = (
            "-packages" + os.sep in file
            or os.path.normcase(file).startswith(_STDLIB)
            or (file[:1] == "<" and module != "__main__")
        )
        if file == self._user_file or not (installed or package in _FRAMEWORKS or package == "torch"):
            owner = "user"
            self.user_files.add(file)
            self.saw_autocast |= "autocast" in code.co_names
        elif package in _FRAMEWORKS:
            owner = "framework"
        else:
            launches = package in ("torch", "einops", "triton") or not {"torch", "nn"}.isdisjoint(names)
            owner = "torch" if launches and not module.startswith(_HOST_SIDE_TORCH) else "library"
        mark = _MARKS.get((module, code.co_name)) or _MARKS.get(module) or _MARKS.get(code.co_name)
        if code.co_name in ("__torch_function__", "handle_torch_function", "_worker_loop"):
            mark = "top" if code.co_name == "_worker_loop" else "skip"
        self.saw_autocast |= module == "torch.amp.autocast_mode" and code.co_name == "decorate_autocast"
        name = f"{module}.{getattr(code, 'co_qualname', code.co_name)}"
        self._codes[id(code)] = learnt = _Code(code, owner, name, mark, self._callbacks.get(id(code)))
        return learnt


@lru_cache(256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _read_line(code: CodeType, offset: int, line: int, scope: dict[str, Any], users: bool) -> str | None:
    """What the running line does, from its bytecode, since its source may not be at hand."""
    if not users and _TELLING.isdisjoint(code.co_names):
        return None
    spans = [range(start, end) for start, end, number in code.co_lines() if number == line]
    instructions = [one for one in _instructions(code) if any(one.offset in span for span in spans)]
    running = next((one.opname for one in reversed(instructions) if one.offset <= offset), "")
    attributes = {one.argval for one in instructions if one.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    names = {one.argval for one in instructions if one.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    values = [scope.get(name) for name in names]
    if "collect" in attributes | names and any(value is gc or value is gc.collect for value in values):
        return "cache"
    if attributes & _SYNCS:
        return "sync"
    if attributes & {"to", "cuda"} and not (users and "torch" in names and attributes & {"rand", "randn", "tensor"}):
        return "copy"
    if not users:
        return None
    if running.startswith(_LOOPING) or offset < 0:
        return "python"
    if running.startswith((*_TENSOR_TESTS, "FORMAT_")) or names & {"float", "int", "bool"}:
        return "sync"
    packages = {_package(value) for value in values}
    return "python" if "torch" not in packages and packages - {None, "builtins"} else "op"


def _package(value: Any) -> str | None:
    """Of a module or a compiled function."""
    if type(value) is type(sys):
        return str(value.__name__).partition(".")[0]
    return str(value.__module__).partition(".")[0] if type(value) is type(len) else None

"""The Python stack of the training thread at each moment, in a trace that was recorded with with_stack=True."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from gpu_callbacks.model.packages import (
    FRAMEWORKS,
    GENERATED_MODULE,
    INSTALLED_PREFIX,
    is_generated,
    is_users_code,
    only_passes_a_call_on,
)
from gpu_callbacks.model.places import MOST_LINES, Place, UserLine
from gpu_callbacks.model.tables import Floats
from gpu_callbacks.readers.traces.events import TORCH_LABELS, Events, Kind
from gpu_callbacks.readers.traces.spans import Indexes

# Of the library functions under the user's line, the outermost name the call and the innermost the work. Those between
# are dropped, so that a deep stack stays small.
OUTERMOST_KEPT, INNERMOST_KEPT = 6, 4
MOST_DIGITS = 9  # of a line number: only a damaged trace has more
MOST_FRAMES_KEPT = 4096  # more than the different functions of a training step
# The profiler cuts site-packages off a path, so only its name shows that a package is installed.
_LIBRARIES = frozenset(
    (
        *FRAMEWORKS,
        *sys.stdlib_module_names,
        *("torch", "torchvision", "torchaudio", "torchmetrics", "torchdata", "torchrec", "torch_geometric", "triton"),
        *("transformers", "tokenizers", "datasets", "diffusers", "peft", "trl", "timm", "einops", "safetensors"),
        *("deepspeed", "apex", "flash_attn", "xformers", "bitsandbytes", "kornia", "monai", "webdataset"),
        *("numpy", "scipy", "pandas", "pyarrow", "sklearn", "skimage", "PIL", "cv2", "albumentations", "h5py"),
        *("librosa", "soundfile", "matplotlib", "tqdm", "rich", "wandb", "mlflow", "tensorboard", "tensorboardX"),
        *("IPython", "ipykernel", "ipykernel_launcher", "tornado", "traitlets", "zmq", "hydra", "click", "fire"),
        *("fsspec", "botocore", "boto3", "requests", "urllib3", "typing_extensions"),
    )
)
_FRAME = re.compile(rf"(.+)\((\d{{1,{MOST_DIGITS}}})\): (.+)")
_BUILT_IN = re.compile(r"<built-in (?:function (\w+)|method (\w+) of (\w+))")
_QUALIFIED = {"sleep": "time.sleep", "collect": "gc.collect"}  # The profiler leaves out a built-in's module.


class Stacks:
    """From `times[i]` on, the thread is at `places[numbers[i]]`. Place 0 stands for an unknown one."""

    def __init__(self, events: Events) -> None:
        """`events` are those of one thread."""
        self.places = [Place()]
        self._numbers = {Place(): 0}
        self._entered: dict[tuple[int, str, str | None], int] = {}
        if len(calls := events.of_kind(Kind.PYTHON)):
            times, numbers = self._from_nested(calls, self._enter)
        else:
            times, numbers = self._from_operators(events.of_kind(Kind.OPERATOR, Kind.ANNOTATION))
        self.has_frames = len(times) > 0
        if not self.has_frames:
            labels = events.of_kind(Kind.ANNOTATION).named(f"(?!{TORCH_LABELS})")
            times, numbers = self._from_nested(labels, lambda _, label, __: self._number(Place(library=label)))
        self.times: Floats = np.maximum.accumulate(np.array(times, float))
        self._at_times = np.array([0, *numbers], np.intp)

    def at(self, times: Floats) -> Indexes:
        return self._at_times[np.searchsorted(self.times, times, "right")]

    def _from_nested(
        self, calls: Events, enter: Callable[[int, str, str | None], int]
    ) -> tuple[list[float], list[int]]:
        times: list[float] = []
        numbers: list[int] = []
        open_calls = [(np.inf, 0)]  # the end and the place of each
        names, entered = calls.names, self._entered
        columns = (calls.begins.tolist(), calls.ends.tolist(), calls.name_codes.tolist(), calls.arguments)
        for begin, end, code, arguments in zip(*columns, strict=True):
            while open_calls[-1][0] <= begin:
                times.append(open_calls.pop()[0])
                numbers.append(open_calls[-1][1])
            call = (open_calls[-1][1], names[code], arguments.called_from)
            number = entered.get(call) or enter(*call)
            open_calls.append((end, number))
            times.append(begin)
            numbers.append(number)
        while len(open_calls) > 1:
            times.append(open_calls.pop()[0])
            numbers.append(open_calls[-1][1])
        return times, numbers

    def _from_operators(self, operators: Events) -> tuple[list[float], list[int]]:
        """Older releases give each operator the stack that called it, and nothing for the time between them."""
        operators = operators[np.array([bool(one.stack) for one in operators.arguments], bool)]
        operators = operators.named(r"(?!ProfilerStep#)")
        outermost = operators[operators.ends > np.append(-np.inf, np.maximum.accumulate(operators.ends))[:-1]]
        by_stack = {stack: self._follow(stack) for stack in {one.stack for one in outermost.arguments}}
        times = np.column_stack([outermost.begins, outermost.ends]).ravel().tolist()
        return times, [number for one in outermost.arguments for number in (by_stack[one.stack], 0)]

    def _follow(self, stack: str) -> int:
        number = 0
        for frame in reversed(stack.split(";")):
            number = self._enter(number, frame, None)
        return number

    def _enter(self, caller: int, frame: str, called_from: str | None) -> int:
        call = (caller, frame, called_from)
        if call not in self._entered:
            self._entered[call] = self._number(_after_calling(self.places[caller], frame, called_from))
        return self._entered[call]

    def _number(self, place: Place) -> int:
        if place not in self._numbers:
            self._numbers[place] = len(self.places)
            self.places.append(place)
        return self._numbers[place]


def _after_calling(place: Place, frame: str, called_from: str | None) -> Place:
    lines, above, below = place.lines, place.above, place.below
    # A frame's own line is where its function begins. Only recent releases say from which line a call came.
    file, _, line = (called_from or "").rpartition(":")
    if lines and not below and file == lines[0].file and line.isdecimal():
        lines = (lines[0]._replace(line=int(line[:MOST_DIGITS])), *lines[1:])
    if built_in := _BUILT_IN.match(frame):
        return Place(lines, above, below, _built_in_call(*built_in.groups()))
    callee = _callee(frame)
    if isinstance(callee, UserLine):
        return Place((callee, *lines)[:MOST_LINES], _condensed((*above, *below)) if lines else ())
    return Place(lines, above, _condensed((*below, callee)) if callee else below)


def _built_in_call(function: str | None, method: str | None, owner: str | None) -> str:
    if function:
        return _QUALIFIED.get(function, function)
    return f"torch.{method}" if owner == "type" else f".{method}"


@lru_cache(MOST_FRAMES_KEPT)
def _callee(frame: str) -> UserLine | str | None:
    """The user's line, or a library function's full name. None for what is neither, or only passes a call on."""
    if frame.startswith("nn.Module: "):
        return "torch.nn.modules.module._call_impl"
    if not (parts := _FRAME.fullmatch(frame.strip())):
        return None
    file, line, function = parts.groups()
    if only_passes_a_call_on(file, function):
        return None
    if is_generated(file):
        return f"{GENERATED_MODULE}.{function}"
    path = file.replace("\\", "/")
    within_its_package = INSTALLED_PREFIX.sub("", path).removeprefix("<frozen ").removesuffix(">")
    module = within_its_package.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    if module == "torch.autograd.profiler":  # It only puts a label on what its caller does.
        return None
    is_a_script = function == "<module>" and "/" not in path  # It may have a standard module's name.
    if not is_users_code(file) or (module.partition(".")[0] in _LIBRARIES and not is_a_script):
        return f"{module}.{function}"
    return UserLine(file, int(line), function)


def _condensed(names: tuple[str, ...]) -> tuple[str, ...]:
    distinct = tuple(dict.fromkeys(names))
    return distinct[:OUTERMOST_KEPT] + distinct[OUTERMOST_KEPT:][-INNERMOST_KEPT:]

"""Reading what a frame runs from its bytecode, which differs between versions of Python."""

import gc
import json
import sys
import threading
import time

import pytest

from gpu_callbacks.adapters.base import guarded
from gpu_callbacks.model.packages import is_users_code
from gpu_callbacks.model.places import Place
from gpu_callbacks.record.stacks import training
from gpu_callbacks.record.stacks.frames import stack_of, thread_ids
from gpu_callbacks.record.stacks.places import StackReader

IF = "if" if sys.version_info >= (3, 11) else "python"


class Tensor:
    """Each method keeps the stack as it is while a compiled one runs: ending at the caller's line."""

    dtype = None

    def look(self, *_, **__):
        self.stack = stack_of(threading.get_ident())[2:]
        return True

    item = to = matmul = __bool__ = __getitem__ = __add__ = __call__ = __contains__ = look

    def __gt__(self, other):
        return self

    def __float__(self):
        self.stack = stack_of(threading.get_ident())[2:]
        return 0.0

    def __format__(self, spec):
        self.stack = stack_of(threading.get_ident())[2:]
        return ""

    def __index__(self):
        self.stack = stack_of(threading.get_ident())[2:]
        return 0


def place_of(step, reader=None):
    step(tensor := Tensor())
    return (reader or StackReader()).read(tensor.stack)


@pytest.mark.parametrize(
    ("step", "call"),
    [
        (lambda x: x.item(), ".item"),
        (lambda x: int(x.item() + len("ab")), ".item"),
        (lambda x: x.matmul(len("ab"), 1 if x.dtype else 2), ".matmul"),
        (lambda x: x.to("cuda"), ".to"),
        (lambda x: x.to("cuda", non_blocking=True), ".to(non_blocking)"),
        (lambda x: x.to(x.dtype), ".to(dtype)"),
        (lambda x: float(x), "float"),
        (lambda x: gc.collect(x), "gc.collect"),
        (lambda x: time.sleep(x), "time.sleep"),
        (lambda x: x[0], "[]"),
        (lambda x: x + 1, "operator"),
        (lambda x: x[1:], "[]"),
        (lambda x: f"{x:.3f}", "format"),
        (lambda x, y=1: x.matmul(x, y), ".matmul"),
        (lambda x, y=1: x.matmul(y, other=x), ".matmul"),
        (lambda x: x.matmul(*[1]), "call"),
        (lambda x: x.to(dtype=x.dtype), ".to(dtype)"),
        (lambda x: 1 if x else 2, IF),
        (lambda x: 1 if x > 0 else 2, IF),
        (lambda x: not x, "if"),
    ],
)
def test_the_running_call_is_named(step, call):
    place = place_of(step)
    assert (place.call, place.lines[0].line, place.below) == (call, step.__code__.co_firstlineno, ())


def over_rows(x, rows=(1,)):
    for _ in rows:
        x.item()


def over_layers(x):
    layers = [x]
    for layer in layers:
        layer(1)


def over_layers_and_skips(x, skips=(1,)):
    ups = [x]
    for up, skip in zip(ups, skips, strict=True):
        up(skip)


def over_numbered_layers(x):
    layers = [(1, x)]
    for _, (scale, layer) in enumerate(layers):
        x = layer(scale, x)


def over_layers_on_one_line(x):
    layers = [x]
    for layer in layers: layer(x)  # fmt: skip  # noqa: E701


def over_rows_with_a_layer(x, rows=((1, 2),)):
    for row, _ in rows:
        x(row)


def over_pairs_of_rows(x, rows=(1,), labels=(1,)):
    for row, label in zip(rows, labels, strict=True):
        x.matmul(row, label)


def in_a_comprehension(x, rows=(1,)):
    return [x.item() for _ in rows]


def until_done(x):
    turns = 0
    while turns < 1:
        turns += x.item()


def after_a_loop(x, rows=(1,)):
    for _ in rows:
        pass
    x.item()


@pytest.mark.parametrize(
    ("step", "variables"),
    [
        (over_rows, {"rows"}),
        (over_rows_with_a_layer, {"rows"}),
        (over_pairs_of_rows, {"rows", "labels"}),
        (over_layers, set()),
        (over_layers_and_skips, set()),
        (over_numbered_layers, set()),
        (over_layers_on_one_line, set()),
        (until_done, set()),
        (after_a_loop, None),
    ],
)
def test_what_a_loop_runs_over(step, variables):
    line = place_of(step).lines[0]
    assert (line.function, None if line.loop_over is None else set(line.loop_over.split())) == (
        step.__name__,
        variables,
    )


def test_a_comprehension_is_a_loop_of_its_function():
    first, second = place_of(in_a_comprehension).lines[:2]
    assert (first.function, second.function) == ("in_a_comprehension", "place_of") and "rows" in first.loop_over


def test_the_training_loop_is_no_loop_within_a_step_and_its_copies_are_listed():
    reader, x = StackReader(user_file=__file__), Tensor()
    x.to("cuda")
    for _ in range(1):
        reader.note_training_loop(stack_of(threading.get_ident()))
        x.to("cuda", non_blocking=True)
    place = reader.read(x.stack)
    assert [line.loop_over for line in place.lines] == [None]
    assert [copy.call for copy in reader.copies()] == [".to(non_blocking)"]


def test_a_library_is_named_under_the_users_call():
    place = place_of(lambda x: json.dumps(x, default=x.look))
    assert (place.below[0], place.lines[0].file) == ("json.dumps", __file__)


def test_a_thread_that_is_just_starting_is_not_taken_for_autograds(monkeypatch):
    done, before = threading.Event(), threading.enumerate()
    threading.Thread(target=done.wait).start()
    monkeypatch.setattr(threading, "enumerate", lambda: before)
    stack = training._on_autograds_thread()
    done.set()
    assert "_bootstrap" not in [code.co_name for code, _, _ in stack]


def test_every_running_thread_is_listed():
    done = threading.Event()
    (thread := threading.Thread(target=done.wait)).start()
    listed = thread_ids()
    done.set()
    assert {thread.ident, threading.get_ident()} <= set(listed) and gc.isenabled()


@pytest.mark.parametrize(
    ("file", "module", "is_users"),
    [
        ("/home/ann/train.py", "__main__", True),
        ("/home/ann/datasets.py", "datasets", True),
        ("/home/ann/ab/cabinet.py", "cabinet", True),
        ("<ipython-input-3-9f0c>", None, True),
        ("<string>", "__main__", True),
        ("<string>", "settings", False),
        ("<dynamic-code>", "settings", True),
        ("<frozen importlib._bootstrap>", "importlib._bootstrap", False),
        (json.__file__, "json", False),
        ("C:\\env\\Lib\\site-packages\\timm\\layers.py", None, False),
        ("/home/ann/pytorch/torch/nn/functional.py", "torch.nn.functional", False),
        (f"/scratch/cache/ab/cab{'x' * 49}.py", "__main__", False),
        ("<eval_with_key>.3", "__main__", False),
    ],
)
def test_whose_code_a_file_holds(file, module, is_users):
    assert is_users_code(file, module) == is_users


def function_in(module, body, file="/env/site-packages/library.py"):
    scope = {"__name__": module, "json": json}
    exec(compile(f"def function(x): return {body}", file, "exec"), scope)
    return scope["function"]


def test_generated_code_counts_as_torchs_under_the_users_line():
    generated = function_in("__main__", "x.item()", file="<eval_with_key>.3")
    place = place_of(lambda x: generated(x))
    assert (place.lines[0].file, place.below) == (__file__, ("torch.generated.function",))


@pytest.mark.parametrize(
    ("module", "body", "is_ours"),
    [
        ("gpu_callbacks.live.alerts", "json.dumps(x, default=x.look)", True),
        ("gpu_callbacks.record.clock.steps", "x.item()", True),
        ("gpu_callbacks.adapters.loops.passes", "x.item()", True),
        ("gpu_callbacks.adapters.loops.passes", "json.dumps(x, default=x.look)", False),
        ("gpu_callbacks.adapters.loops.passes", "next(map(float, [x]))", False),
    ],
    ids=["in a library", "in an instrument", "in an adapter", "passed on to Python", "passed on to compiled code"],
)
def test_our_own_work_is_on_no_line_of_the_users(module, body, is_ours):
    ours = function_in(module, body)
    place = place_of(lambda x: ours(x))
    assert (place == Place(below=(f"{module}.function",))) == is_ours == (not place.lines)


def test_whatever_a_guarded_hook_calls_is_our_own_work():
    hook = guarded("a part")(function_in("gpu_callbacks.adapters.frameworks.new", "json.dumps(x, default=x.look)"))
    assert not place_of(lambda x: hook(x)).lines

"""Reading a line from its bytecode, which differs between versions of Python."""

import gc
import json
import sys
import threading
import time

import pytest
from gpu_callbacks.record.activity import StackReader

from gpu_callbacks.record.snapshot import stack_of


class Tensor:
    """Each method gives the stack as it is while a compiled one runs: ending at the caller's line."""

    def look(self, *_):
        self.stack = stack_of(threading.get_ident())[2:]
        return True

    item = to = matmul = __bool__ = look


def reads_back(tensor):
    return tensor.item()


def copies(tensor):
    return tensor.to("cuda")


def branches(tensor):
    if tensor:
        pass


def collects(tensor):
    return tensor.look() and gc.collect()


def sleeps(tensor):
    time.sleep(tensor.look() * 0)


def multiplies(tensor):
    return [tensor.matmul(tensor) for _ in range(1)]


@pytest.mark.parametrize(
    ("step", "activity"),
    [
        (reads_back, "sync"),
        (copies, "copy"),
        (branches, "sync" if sys.version_info >= (3, 11) else "op"),
        (collects, "cache"),
        (sleeps, "python"),
        (multiplies, "op"),
    ],
)
def test_what_a_line_does(step, activity):
    step(tensor := Tensor())
    place = StackReader().read(tensor.stack)
    assert (place.activity, place.function, place.line) == (activity, step.__name__, step.__code__.co_firstlineno + 1)


def test_a_library_is_named_under_the_users_call():
    json.dumps(tensor := Tensor(), default=tensor.look)
    place = StackReader().read(tensor.stack)
    assert (place.activity, place.library, place.file) == ("python", "json.dumps", __file__)

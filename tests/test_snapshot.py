import gc
import sys
import threading

from gpu_callbacks.record.stacks.frames import Anchor, stack_of

# A walk of these frames in Python crashes CPython 3.11 within a second.
HOSTILE = """
import gc, sys, threading, time
from gpu_callbacks.record.stacks.frames import stack_of

main = threading.get_ident()
gc.callbacks.append(lambda *_: threading.get_ident() == main or time.sleep(1e-4))
gc.set_threshold(3, 1000, 100000)
sys.setswitchinterval(1e-5)

def recurse(depth):
    return recurse(depth - 1) + next(iter(i for i in [depth])) if depth else sum(i * i for i in range(20))

def sample():
    for _ in range(800):
        assert all(code.co_name and "__name__" in names for code, _, names in stack_of(main))
        time.sleep(0)
    print("sampled")

(thread := threading.Thread(target=sample)).start()
depth = 0
while thread.is_alive():
    recurse(depth := (depth + 1) % 30)
"""


def test_copying_a_busy_stack_survives_garbage_collections(shell):
    done = shell(sys.executable, "-c", HOSTILE, PYTHONMALLOC="debug")
    assert (done.returncode, done.stdout) == (0, "sampled\n")


def test_the_collector_is_left_as_it_was():
    gc.disable()
    try:
        stack_of(threading.get_ident())
        assert not gc.isenabled()
    finally:
        gc.enable()
    assert stack_of(-1) == [] and gc.isenabled()


def test_an_anchor_is_found_while_its_frame_runs():
    def inner():
        anchor = Anchor.at(sys._getframe())
        return anchor, anchor.is_in(stack_of(threading.get_ident()))

    anchor, while_running = inner()
    assert while_running and not anchor.is_in(stack_of(threading.get_ident()))

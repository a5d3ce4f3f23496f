"""Waiting for the GIL is not waiting for storage."""

import sys
import threading

import pytest
from fits import quiet
from helpers import finding
from synthetic import report_of

from gpu_callbacks.model.facts import Loader


@pytest.mark.parametrize(
    ("own_pct", "others_pct", "verdict", "is_named"),
    [
        (30, None, "data.io-bound", False),
        (30, 65, "data.cpu-bound", True),
        (5, 90, "data.slow", True),
        (5, 10, "data.io-bound", False),
    ],
)
def test_time_in_which_another_thread_computes_is_not_charged_to_storage(own_pct, others_pct, verdict, is_named):
    loader = Loader(0, 32, start_method="fork", other_threads_pct=others_pct, busiest_thread="Writer")
    slow = finding(report_of(data_ms=80, loader=loader, columns={"loader_cpu_pct": own_pct}), verdict)
    assert ("The thread Writer computes" in slow.detail) == is_named == (slow.speedup_limit is None)


def test_workers_do_not_share_the_gil_of_the_training_process():
    loader = Loader(1, 32, start_method="fork", worker_batch_ms=100, other_threads_pct=90, busiest_thread="Writer")
    assert report_of(data_ms=80, loader=loader).verdict == "data.io-bound"


@pytest.mark.skipif(sys.platform != "linux", reason="the clocks of other threads are read on Linux only")
def test_the_thread_that_computes_during_fetches_is_named():
    stop = threading.Event()

    class Writer(threading.Thread):
        def run(self):
            while not stop.is_set():
                sum(range(1000))

    def batches():
        for step in range(6):
            stop.wait(0.05)
            yield step

    try:
        with quiet(verbose=False) as diag:
            Writer().start()
            threading.Thread(target=stop.wait).start()
            list(diag.track(batches()))
    finally:
        stop.set()
    assert diag._history.recordings[-1].fit.loaders["train"].busiest_thread == "Writer of test_threads"

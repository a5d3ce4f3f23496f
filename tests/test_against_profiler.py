"""The arithmetic of benchmarks/against_profiler.py."""

import pytest
from against_profiler import SPAN, Figures, covered, our_figures, profilers_figures, summary
from hypothesis import given
from hypothesis import strategies as st
from synthetic import steady_run

from gpu_callbacks.live.run import Run

TIMES = st.integers(0, 40)


@given(st.lists(st.tuples(TIMES, TIMES).map(sorted)), st.tuples(TIMES, TIMES).map(sorted))
def test_overlapping_kernels_count_once_and_only_within_the_span(kernels, span):
    assert covered(kernels, *span) == sum(any(start <= at < stop for start, stop in kernels) for at in range(*span))


def event(category, start_s, seconds, name=""):
    return {"cat": category, "name": name, "ts": 1e6 * start_s, "dur": 1e6 * seconds}


def test_only_kernels_are_work_and_the_span_is_the_hosts():
    others = [{"name": "process_name"}, event("gpu_user_annotation", 11, 1, SPAN), event("gpu_memcpy", 10, 4)]
    others.append(event("user_annotation", 10, 4, SPAN))
    assert profilers_figures(others) == Figures(4, None, None)
    assert profilers_figures([*others, event("kernel", 9, 1.5), event("kernel", 12, 0.5)]) == Figures(4, 25, 3)


def test_our_side_leaves_out_the_first_step(tmp_path):
    ours = our_figures(Run(steady_run(steps=101, data_ms=30, gpu_ms=10)).save(tmp_path / "run"))
    assert (ours.seconds, ours.util_pct, ours.idle_s) == pytest.approx((4, 25, 3), rel=0.01)


@pytest.mark.parametrize(
    ("ours", "profilers", "said", "status"),
    [
        (Figures(4, 34, 2.7), Figures(4, 25, 3), "agree", 0),
        (Figures(4, 36, 3), Figures(4, 25, 3), "DIFFER", 1),
        (Figures(4, 25, 3.5), Figures(4, 25, 3), "DIFFER", 1),
        (Figures(4, None, None), Figures(4, 25, 3), "UNKNOWN TO US", 1),
        (Figures(4, 25, 3), Figures(4, None, None), "recorded no kernels", 0),
    ],
)
def test_the_outcome_and_the_exit_status(ours, profilers, said, status):
    text, exit_status = summary({"fit": (ours, profilers)})
    assert said in text and ("agree" in text) == (said == "agree") and exit_status == status

"""The model of a fit, against a step-by-step simulation of a host, a GPU's queue and workers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_callbacks.analysis.activity import Activity
from gpu_callbacks.analysis.predict import fixes
from gpu_callbacks.analysis.predict.plan import Offer, gain, worth_doing
from gpu_callbacks.analysis.predict.workload import Stage, Work, Workers, Workload
from gpu_callbacks.model.report import Finding

STEPS = 400
seconds = st.integers(0, 60).map(lambda ms: ms / 1000)


def simulated_s(before_s, after_s, gpu_s, waits, workers, batch_s):
    """Each step takes a batch, works, launches, works again, and may then wait for the GPU."""
    host = gpu = 0.0
    ready, taken = [], []
    for step in range(STEPS):
        if workers:  # each worker fetches every n-th batch, at most two ahead
            free = max(
                ready[step - workers] if step >= workers else 0, taken[-2 * workers] if step >= 2 * workers else 0
            )
            ready.append(free + batch_s)
            host = max(host, ready[-1])
            taken.append(host)
        host += before_s
        gpu = max(gpu, host) + gpu_s
        host += after_s
        host = max(host, gpu) if waits else host
    return max(host, gpu)


@settings(derandomize=True, deadline=None, database=None)
@given(seconds, seconds, seconds.map(lambda s: s + 0.005), st.booleans(), st.integers(0, 4), seconds)
def test_the_model_takes_as_long_as_the_simulation(before_s, after_s, gpu_s, waits, workers, batch_s):
    stage = Stage(
        steps=STEPS,
        gpu_s=gpu_s,
        host={"before": Work(idle_s=before_s), "after": Work(overlapped_s=after_s)},
        serial=frozenset({"before"} if waits else ()),
        workers=Workers(workers, 4 * batch_s, 0.0) if workers else None,
    )
    truth = simulated_s(before_s, after_s, gpu_s, waits, workers, 4 * batch_s)
    assert Workload(stage).wall_s() == pytest.approx(truth, rel=0.03)


def on_shared_cores_s(steps, cores, workers, cpu_s, sleep_s, host_s, gpu_s):
    """In ticks of 1 ms. Every thread that has work gets an equal share of the cores, and at most one.

    A worker computes, sleeps, and keeps at most two batches ready. The host takes them in order, and launches each.
    """
    tick_s, now, gpu_done, taken, launching = 0.001, 0.0, 0.0, 0, 0.0
    computing, sleeping, ready = np.full(workers, cpu_s), np.full(workers, sleep_s), np.zeros(workers, int)
    while taken < steps or launching > 0:
        if launching <= 0 and ready[taken % workers]:
            ready[taken % workers] -= 1
            taken, launching = taken + 1, launching + host_s
        fetches = ready < 2
        runs = fetches & (computing > 0)
        progress_s = tick_s * min(1, cores / max(1, runs.sum() + (launching > 0)))
        sleeping[fetches & ~runs] -= tick_s
        computing[runs] -= progress_s
        done = (computing <= 0) & (sleeping <= 0)
        ready[done], computing[done], sleeping[done] = ready[done] + 1, computing[done] + cpu_s, sleep_s
        now += tick_s
        if launching > 0 and (launching := launching - progress_s) <= 0:
            gpu_done = max(gpu_done, now) + gpu_s
    return gpu_done


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(
    cores=st.integers(16, 64),
    workers_per_core=st.sampled_from([0.5, 1, 1.5, 2]),
    cpu_s=st.sampled_from([0.1, 0.3, 0.6]),
    sleep_s=st.sampled_from([0.0, 0.1]),
    host_s=st.sampled_from([0.002, 0.005, 0.01]),
    gpu_s=st.sampled_from([0.003, 0.01]),
)
def test_the_model_holds_where_workers_compete_for_many_cores(cores, workers_per_core, cpu_s, sleep_s, host_s, gpu_s):
    """The model is slower where cores are crowded, as the simulated ones lose nothing to switching.

    It is faster where all workers sleep at the same moment, and so leave the cores unused.
    """
    workers = Workers(int(cores * workers_per_core), cpu_s + sleep_s, cpu_s)
    steps = 12 * workers.count
    stage = Stage(
        steps=steps,
        gpu_s=gpu_s,
        host={"launch": Work(overlapped_s=host_s)},
        per_epoch_s={Activity.WORKERS: workers.first_batch_s(cores)},
        workers=workers,
        cores=cores,
    )
    truth = on_shared_cores_s(steps, cores, workers.count, cpu_s, sleep_s, host_s, gpu_s)
    assert Workload(stage).wall_s() == pytest.approx(truth, rel=0.2 if workers.count >= cores else 0.03)


def offer(cause, fix, cost_s):
    return Offer(Finding(cause, "", "", "", cost_s=cost_s), fix)


def test_gains_combine_by_the_model_and_not_by_their_product():
    host = {Activity.DATASET: Work(0.05), Activity.HOST_CODE: Work(0.03)}
    workload = Workload(Stage(STEPS, gpu_s=0.01, host=host, serial=frozenset(host)))
    offers = [
        offer("code", fixes.without(Activity.HOST_CODE), 12),
        offer("data", fixes.with_workers("train", 2, 0, 1, 0), 20),
    ]
    plan = worth_doing(workload, offers)
    assert [one.finding.id for one in plan] == ["data", "code"]
    assert gain(workload, plan) == pytest.approx(90 / 25, rel=0.05)


def test_two_fixes_that_gain_only_together_are_both_planned_and_one_that_gains_nothing_is_not():
    host = {"code": Work(0.04, 0.01), "hidden": Work(0, 0.002)}
    workload = Workload(Stage(STEPS, gpu_s=0.01, host=host, workers=Workers(1, 0.052, 0.0)))
    offers = [offer(name, fixes.without(cause), 1) for name, cause in [("code",) * 2, ("data", Activity.WORKERS)]]
    assert max(gain(workload, [one]) for one in offers) < 1.01
    plan = worth_doing(workload, [*offers, offer("hidden", fixes.without("hidden"), 0)])
    assert {one.finding.id for one in plan} == {"code", "data"} and gain(workload, plan) > 5


def test_the_costliest_cause_stays_even_if_a_later_fix_would_hide_it():
    workload = Workload(Stage(STEPS, gpu_s=0.1, host={"data": Work(0.05, 0.02), "code": Work(0.02, 0.08)}))
    offers = [offer(name, fixes.without(name), cost_s) for name, cost_s in (("code", 8), ("data", 20))]
    assert worth_doing(workload, offers)[0].finding.id == "data"


def test_the_limit_allows_for_work_that_slides_into_hidden_time():
    host = {"first": Work(0, 0.01), "second": Work(0.01, 0)}
    workload = Workload(Stage(STEPS, gpu_s=0.01, host=host, serial=frozenset(host)))
    assert (workload.speedup(fixes.without("first")), workload.speedup(fixes.at_no_cost("first"))) == (1, 2)


@pytest.mark.parametrize(("serial", "left_s"), [((), 4), ((Activity.LAUNCH,), 6)], ids=["runs-ahead", "waits"])
def test_at_best_a_freed_host_saves_while_the_gpu_works_off_its_queue(serial, left_s):
    """100 steps of 30 ms, in each of which the dataset overlaps the GPU for 20 ms, and 3 s of saving."""
    host, saving = {Activity.DATASET: Work(0.01, 0.02)}, {Activity.CHECKPOINT: 3.0}
    stage = Stage(steps=100, gpu_s=0.03, host=host, per_epoch_s=saving, serial=frozenset(serial))
    assert Workload(stage).after(fixes.at_no_cost(Activity.DATASET)).wall_s() == pytest.approx(left_s)

"""Each correction of the ledger, by what the report would say without it, and what holds of every ledger."""

from dataclasses import replace

import pytest
from conftest import TESTS
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic import steady_run
from test_other_programs import policy_run
from test_plan import IN_A_DATASET, IN_A_MODULE, at, launching, waiting

from gpu_callbacks.analysis import corrections
from gpu_callbacks.analysis.activity import Activity
from gpu_callbacks.analysis.diagnose import diagnose
from gpu_callbacks.analysis.ledger import host_s, idle_s
from gpu_callbacks.analysis.sources import evidence_of
from gpu_callbacks.analysis.sources.live import LiveFit
from gpu_callbacks.model.facts import CountedStep, Loader, Model, Operations
from gpu_callbacks.readers.load import read

RECORDINGS = TESTS / "fixtures/recordings"


def evidence(run):
    return evidence_of(run, run.fits[-1])


def problems(run):
    return [one.id for one in diagnose(run).findings if one.severity == "problem"]


@pytest.fixture
def with_and_without(monkeypatch, request):
    """Looks at a run with every correction, and then without the one that the test is named after."""
    correction = getattr(corrections, request.node.name.removeprefix("test_"))

    def look(run, what):
        run = read(RECORDINGS / run) if isinstance(run, str) else run
        with_it = what(run)
        with monkeypatch.context() as patch:
            patch.setattr(LiveFit, "corrections", tuple(one for one in LiveFit.corrections if one is not correction))
            return with_it, what(run)

    return look


def test_every_correction_has_its_test():
    assert [one.__name__ for one in LiveFit.corrections if f"test_{one.__name__}" not in globals()] == []


def test_find_worker_starts(with_and_without):
    found = with_and_without("the_cause_and_its_setting-fastai-restart", problems)
    assert found == (["data.worker-restart"], ["data.slow"])


def test_credit_gpu_work_between_steps(with_and_without):
    """Events see a gap of 20 ms before each step of 20 ms, and NVML sees the GPU 90% busy."""
    run = steady_run(data_ms=20, columns={"gpu_util_pct": 90}, samples={"gpu_util_pct": 90})
    with_it, without = with_and_without(run, lambda run: idle_s(evidence(run).ledger.entries) / run.fits[0].wall_s)
    assert (with_it, without) == pytest.approx((0.1, 0.5), abs=0.01)


def test_credit_kernels_of_loops(with_and_without):
    """The GPU works for 10 ms of each step, and the queue looks busy for only 4."""
    sites = [launching(4), at(3, 36, "operator", loop_over="rows")]
    run = steady_run(gpu_ms=10, host_ms=40, sites=sites)
    gains = with_and_without(run, lambda run: evidence(run).workload.train.launched_s.get(Activity.HOST_CODE, 0))
    assert gains == pytest.approx((0.006, 0), abs=0.0005)


def test_find_loops_in_libraries(with_and_without):
    counted = CountedStep([Operations(count=3000, bytes=1e9)], batch_size=32, looped_share=0.9, slices=16)
    run = steady_run(gpu_ms=5, host_ms=100, sites=[launching(100, busy=False)], counted_steps=[counted])
    assert with_and_without(run, lambda run: diagnose(run).verdict) == ("loop.host-code", "gpu.small-batches")


def whole_batches(mib):
    """fastai takes 4 ms to turn a batch into tensors, and 6 ms to launch a step."""
    below = ["fastai.data.load.DataLoader.__iter__", "fastai.tabular.core.ReadTabBatch.encodes"]
    reading = replace(at(0, 4, ".long", phase="fetch", below=below), file=None, line=None)
    loader = Loader(0, 32, batch_gpu_mib=mib)
    return steady_run(data_ms=4, gpu_ms=0.2, host_ms=6, loader=loader, sites=[reading, launching(6, busy=False)])


def test_find_overhead_of_tiny_batches(with_and_without):
    with_it, without = with_and_without(whole_batches(mib=0.003), diagnose)
    assert [one.id for one in with_it.findings] == ["gpu.small-batches"] and len(without.findings) == 2
    assert with_it.findings[0].speedup > 2 * without.findings[0].speedup


def test_work_on_batches_of_many_bytes_is_no_overhead():
    assert any(name.startswith("data.") for name in problems(whole_batches(mib=1)))


def test_join_lines_that_copy_their_result(with_and_without):
    """The line gathers for 45 ms and copies for 15, far more than the loader gave. The kernels take 5 ms."""
    gathering, copying = at(5, 45, "[]", blocked_pct=100), waiting(15, ".to", line=5)
    loader = Loader(0, 32, batch_mib=0.01)
    run = steady_run(gpu_ms=5, host_ms=65, loader=loader, sites=[gathering, copying, launching(5)])
    with_it, without = with_and_without(run, lambda run: diagnose(run).findings[0].speedup_limit)
    assert with_it > 65 / 11 and without < 65 / 19


def test_split_rollouts(with_and_without):
    with_it, without = with_and_without(policy_run(), problems)
    assert "loop.sync" in without and "loop.sync" not in with_it


def test_explain_a_long_backward_pass(with_and_without):
    found = with_and_without("per-anchor-loss", problems)
    assert found == (["loop.host-code"], ["loop.host-code", "gpu.small-batches"])


def test_find_anomaly_checks(with_and_without):
    with_it, without = with_and_without("47-loop.anomaly-mode-loop-transformer", problems)
    assert with_it == ["loop.anomaly-mode"] and "gpu.small-batches" in without


def test_blame_busy_workers_for_slow_handovers(with_and_without):
    """One worker takes 50 ms for a batch, which is the whole step, so a quicker hand-over would save nothing."""
    receiving = at(20, 30, "call", phase="fetch", below=[IN_A_DATASET[0], "torch.multiprocessing.reductions.rebuild"])
    run = steady_run(data_ms=30, loader=Loader(1, 32, worker_batch_ms=50), sites=[receiving, launching(2), waiting(18)])

    def waits_for_workers(run):
        return idle_s(evidence(run).ledger.of(Activity.WORKERS)) / idle_s(evidence(run).ledger.entries)

    assert with_and_without(run, waits_for_workers) == pytest.approx((1, 0), abs=0.01)


def test_blame_workers_for_taking_every_core(with_and_without):
    with_it, without = with_and_without("the_cause_and_its_line-no-cores", problems)
    assert (with_it[0], without[0]) == ("data.no-cores", "gpu.small-batches")


def test_give_stalls_to_the_collector(with_and_without):
    """Each of 200 steps collects for 200 ms, and ten of those samples came just after the call."""
    collecting = at(5, 190, "gc.collect", held_pct=100, steps=190)
    late = at(1, 10, "torch.relu", below=IN_A_MODULE, held_pct=100, steps=10)
    run = steady_run(gpu_ms=10, host_ms=210, sites=[launching(10), collecting, late])

    def gain(run):
        return diagnose(run).findings[0].speedup

    assert with_and_without(run, gain) == pytest.approx((21, 10.5), rel=0.1)


def test_join_lines_that_read_back(with_and_without):
    """`total += losses[i].item()` in a loop, in the function that runs the model."""
    on_the_line = [at(3, 9, ".item", loop_over="rows"), at(3, 12, "[]", loop_over="rows")]
    run = steady_run(gpu_ms=10, host_ms=31, sites=[launching(10), *on_the_line])
    assert with_and_without(run, problems) == (["loop.sync"], ["loop.host-code", "loop.sync"])


def test_join_helper_functions(with_and_without):
    """A metric of the user's that computes in NumPy, and first reads its inputs from the GPU."""
    helper = [at(30, 14, "numpy.sort", function="score"), at(31, 7, ".cpu", function="score")]
    run = steady_run(gpu_ms=10, host_ms=31, sites=[launching(10), *helper])
    assert with_and_without(run, problems) == (["loop.host-code"], ["loop.host-code", "loop.sync"])


def test_mark_one_offs(with_and_without):
    """The fit saves once, at its end."""
    assert with_and_without("ok-language-model", problems) == ([], ["loop.checkpoint"])


def check_the_sums(fit):
    """After each correction the host's time is all there, and no part is negative or larger than its whole."""
    ledger = fit.uncorrected_ledger
    measured_s = float((fit.rows.data + fit.rows.other + fit.rows.host).sum()) + fit.tail_s
    for correct in (lambda ledger, _: ledger, *fit.corrections):
        ledger = correct(ledger, fit)
        assert host_s(ledger.entries) == pytest.approx(measured_s, abs=1e-6), correct
        for one in ledger.entries:
            assert -1e-9 <= one.idle_s <= one.host_s + 1e-9 and one.gpu_s >= -1e-9, (correct, one)


@pytest.mark.parametrize("path", sorted(RECORDINGS.iterdir()), ids=lambda path: path.name)
def test_the_ledger_of_a_recording_adds_up(path):
    check_the_sums(evidence(read(path)))


KINDS_OF_SITE = [
    at(1, 0, "call", below=IN_A_MODULE),
    at(2, 0, ".item"),
    at(2, 0, "[]", loop_over="rows"),
    at(3, 0, ".to"),
    at(4, 0, "call", below=["torch.autograd.graph._engine_run_backward"]),
    at(5, 0, "sorted", function="hook", above=["torch.autograd.graph._engine_run_backward"]),
    at(6, 0, "call", below=["torch.fx.traceback.format_stack"]),
    at(7, 0, "call", below=["torch.serialization.save"]),
    at(20, 0, "zlib.decompress", function="__getitem__", phase="fetch", above=IN_A_DATASET),
    at(21, 0, "call", phase="fetch", below=[IN_A_DATASET[0], "selectors.select"]),
    at(21, 0, "call", phase="fetch", below=[IN_A_DATASET[0], "torch.multiprocessing.reductions.rebuild"]),
]
sites = st.builds(
    replace,
    st.sampled_from(KINDS_OF_SITE),
    seconds=st.integers(1, 400).map(lambda hundredths: hundredths / 100),
    gpu_busy=st.sampled_from([True, False, None]),
    blocked_pct=st.sampled_from([0, 100, None]),
    between_epochs=st.booleans(),
)
milliseconds = st.integers(1, 60)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.lists(sites, min_size=1, max_size=8), milliseconds, milliseconds, st.integers(0, 100), st.data())
def test_any_ledger_adds_up(sites, data_ms, host_ms, util_pct, data):
    """Even where the instruments contradict each other."""
    workers = data.draw(st.integers(0, 3))
    loader = Loader(workers, 32, batch_mib=data.draw(st.sampled_from([None, 1, 200])))
    loader.worker_batch_ms, loader.worker_start_ms = data.draw(st.tuples(*[st.none() | milliseconds] * 2))
    columns = {"batch": [step % 50 for step in range(200)], "cpu_pct": data.draw(st.sampled_from([20, 100]))}
    run = steady_run(
        data_ms=data_ms,
        gpu_ms=host_ms,
        loader=loader,
        cores=data.draw(st.sampled_from([1, 8])),
        sites=sites,
        columns=columns | {"loader_cpu_pct": 95},
        samples={"gpu_util_pct": util_pct},
        model=Model(anomaly_mode=data.draw(st.booleans())),
        world_size=data.draw(st.sampled_from([1, 2])),
    )
    check_the_sums(evidence(run))

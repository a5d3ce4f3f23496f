"""Causes, plans and safe advice, on small runs whose sites have frames and evidence."""

import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import finding, ids, problems, unchecked
from synthetic import report_of, steady_run

from gpu_callbacks.analysis.rule import RULES
from gpu_callbacks.analysis.sources import evidence_of
from gpu_callbacks.model.facts import Census, CountedStep, Failure, Line, Loader, Machine, Operations, Site
from gpu_callbacks.render.report import report_on

IN_A_MODULE = ["torch.nn.modules.module.Module._call_impl", "torch.nn.modules.linear.Linear.forward"]
IN_A_DATASET = ["torch.utils.data.dataloader._BaseDataLoaderIter.__next__", "torch.utils.data._utils.fetch.fetch"]
COMPUTES = {"loader_cpu_pct": 98}


def at(line, ms, call, busy=False, function="step", **more):
    """A site that takes this long in each of 200 steps."""
    seen = {"seconds": ms / 5, "steps": 100, "first_step": 1, "last_step": 199, "between_epochs": False}
    return Site(file="train.py", line=line, function=function, call=call, gpu_busy=busy, **seen | more)


def launching(ms, busy=True):
    return at(1, ms, "torch.nn.functional.linear", busy, below=IN_A_MODULE)


def waiting(ms, call=".item", line=2):
    return at(line, ms, call, busy=True, blocked_pct=100)


def fetching(ms, **more):
    return at(20, ms, "zlib.decompress", function="__getitem__", phase="fetch", above=IN_A_DATASET, **more)


def three_small_causes():
    saving = at(4, 5, ".write_record", below=["torch.serialization.save"])
    sites = [launching(4), waiting(40), fetching(9), at(3, 8, "sorted"), saving]
    return report_of(data_ms=9, gpu_ms=44, host_ms=57, sites=sites, columns=COMPUTES)


def test_small_causes_that_add_up_are_listed_with_their_joint_gains():
    report = three_small_causes()
    assert (
        [step.id for step in report.plan] == problems(report) == ["data.cpu-bound", "loop.host-code", "loop.checkpoint"]
    )
    assert report.plan[-1].speedup == pytest.approx(66 / (44 + 1.5), rel=0.03)
    assert finding(report, "data.cpu-bound").speedup_limit == pytest.approx(66 / 57, rel=0.02)
    assert [(line.line, round(line.idle_s, 1)) for line in report.idle_lines] == [(20, 1.8), (3, 1.6), (4, 1.0)]
    assert json.loads(json.dumps(report.to_dict()))["plan"][0] == {
        "id": report.verdict,
        "speedup": report.plan[0].speedup,
    }


@pytest.mark.parametrize("show", [str, lambda report: report._repr_html_()], ids=["text", "html"])
def test_the_plan_is_shown_in_order(show):
    text = show(three_small_causes())
    places = [
        text.index(part) for part in ("Three things", "train.py:20", "train.py:3", "train.py:4 ", "with the above")
    ]
    assert places[:4] == sorted(places[:4]) and text.count("samples/s") == 1


@pytest.mark.parametrize(
    ("ms", "verdict", "found"), [(2, "healthy", []), (5, "healthy", ["note"]), (8, "loop.host-code", ["problem"])]
)
def test_healthy_needs_a_plan_that_gains_little(ms, verdict, found):
    report = report_of(gpu_ms=40, host_ms=40 + ms, sites=[launching(4), waiting(36), at(3, ms, "sorted")])
    assert (report.verdict, [one.severity for one in report.findings]) == (verdict, found)


@pytest.mark.parametrize("parts", range(2, 12))
def test_rounding_never_turns_a_hidden_wait_into_lost_time(parts):
    sites = [replace(fetching(18 / parts + line / 7), gpu_busy=True, line=line) for line in range(parts)]
    report = report_of(columns={"data_ms": 18, "host_ms": 2}, sites=[launching(2), *sites])
    assert (report.verdict, report.time["data"]) == ("healthy", 0)


def test_idle_time_that_no_rule_explains_is_not_healthy():
    report = report_of(gpu_ms=20, host_ms=20, columns={"other_ms": 12, "gap_ms": 12}, samples={"gpu_util_pct": 62})
    assert report.verdict == "inconclusive" and "62%" in report.summary


def test_a_rule_that_could_not_run_is_no_pass(monkeypatch, faults):
    settings = {"gpu_ms": 40, "host_ms": 50, "sites": [launching(40), launching(10, busy=False)]}
    assert report_of(**settings).verdict == "healthy"
    monkeypatch.setitem(RULES, lambda fit: 1 / 0, ("loop.host-code",))
    report = report_of(**settings)
    assert report.verdict == "inconclusive" and "ZeroDivisionError" in unchecked(report)["loop.host-code"]


def test_a_model_that_misses_the_measured_time_predicts_nothing():
    run = steady_run(data_ms=40, columns={"time_s": np.arange(1, 201) * 0.1}, samples={"gpu_util_pct": 33})
    report = report_on(run)
    assert (report.verdict, report.plan, report.findings[0].speedup) == ("data.io-bound", [], None)
    assert "no gain is predicted" in str(report)


def test_a_function_whose_lines_each_cost_little_is_one_cause():
    callers = [Line("train.py", 9, "step")]
    lines = [at(30 + n, 2, "numpy.sort", function="score", callers=callers) for n in range(5)]
    report = report_of(gpu_ms=15, host_ms=25, sites=[launching(3), waiting(12), *lines])
    assert problems(report) == ["loop.host-code"] and report.findings[0].location.function == "score"
    assert report.findings[0].speedup == pytest.approx(25 / 15, rel=0.03)


@pytest.mark.parametrize("call", [".tolist", "float", ".item", ".to(dtype)"])
def test_a_call_that_never_waits_for_a_busy_gpu_is_no_sync_and_no_copy(call):
    working = [at(3, 8, call, True, blocked_pct=0, loop_over="rows"), at(3, 30, call, blocked_pct=0, loop_over="rows")]
    report = report_of(gpu_ms=10, host_ms=40, sites=[launching(2), *working], loader=Loader(0, 32, batch_mib=100))
    assert problems(report) == ["loop.host-code"]


def launch_heavy(loader, copy, **facts):
    sites = [launching(12, busy=False), launching(10), waiting(20)]
    return report_of(gpu_ms=30, host_ms=42, sites=sites, loader=loader, copies=[at(7, 0, copy)], **facts)


def test_the_copy_that_would_wait_in_a_read_backs_place_is_part_of_the_fix():
    sync = finding(launch_heavy(Loader(0, 32, batch_mib=0.01, batch_pinned=False), ".to"), "loop.sync")
    assert sync.location.line == 2 and sync.speedup == pytest.approx(1.4, rel=0.03)
    assert all(part in sync.fix for part in ("train.py:7", "pin_memory=True", "non_blocking=True"))
    free = finding(launch_heavy(Loader(0, 32, batch_mib=0.01, batch_pinned=True), ".to(non_blocking)"), "loop.sync")
    assert "non_blocking" not in free.fix


def test_no_gain_is_promised_where_the_framework_itself_waits():
    assert "loop.sync" not in ids(launch_heavy(Loader(0, 32), ".to", source="fastai"))


@pytest.mark.parametrize(
    ("loader", "shm_free_mib", "said"),
    [
        (Loader(0, 32, holds_cuda=True), None, "would crash"),
        (Loader(0, 32, open_file="ZipFile"), None, "open ZipFile"),
        (Loader(0, 32, batch_mib=19), 64, "--shm-size"),
    ],
)
def test_no_workers_where_they_would_do_harm(loader, shm_free_mib, said):
    machine = Machine(cores=8, shm_free_mib=shm_free_mib)
    slow = report_of(data_ms=60, loader=loader, machine=machine, sites=[fetching(60), waiting(20)]).findings[0]
    assert slow.change == {} and said in slow.fix and "num_workers" not in slow.fix


def test_workers_stay_within_shared_memory():
    machine = Machine(cores=8, shm_free_mib=256)
    slow = report_of(data_ms=200, loader=Loader(0, 32, batch_mib=19), machine=machine).findings[0]
    assert slow.change == {"num_workers": 2}


def test_no_larger_batch_where_the_hosts_work_grows_with_it():
    def change(more):
        sites = [launching(9, busy=False), launching(1), more]
        return finding(report_of(steps=1000, gpu_ms=1, host_ms=14, sites=sites), "gpu.small-batches").change

    assert change(at(3, 4, "operator", loop_over="batch")) == {} != change(launching(4, busy=False))


def test_the_time_to_start_each_kernel_does_not_grow_with_the_batch():
    def advised(allocations):
        census = Census([(500.0, 10.0)], allocations, resting_mib=500)
        sites = [launching(80, busy=False), launching(20)]
        return finding(report_of(gpu_ms=20, host_ms=100, sites=sites, census=census), "gpu.small-batches")

    few, many = advised(100), advised(5000)  # 5,000 kernels take half of the GPU's 20 ms
    assert (few.change, many.change) == ({"batch_size": 256}, {"batch_size": 512})
    assert many.speedup == pytest.approx(16 * 100 / (10 + 16 * 10), rel=0.1)


def test_a_synchronize_is_a_wait_even_where_the_probe_missed_that_it_blocks():
    below = ["torch.cuda.streams.Event.synchronize"]
    run = steady_run(sites=[Site(below=below, call=".synchronize", gpu_busy=True, blocked_pct=20, seconds=4.0)])
    train = evidence_of(run, run.fits[0]).workload.train
    assert train.host_s < train.gpu_s / 2


def test_a_gpu_time_too_short_to_see_is_not_called_zero():
    report = report_of(steps=600, gpu_ms=0.05, host_ms=1.2, sites=[launching(1.2, busy=False)])
    small = finding(report, "gpu.small-batches")
    assert small.evidence["gpu_ms"] is None and " 0 ms" not in small.detail


def test_a_cure_that_gains_far_more_than_workers_comes_first():
    def fix(cores):
        sites = [fetching(100, below=["pandas.core.indexing._LocationIndexer.__getitem__"]), waiting(40)]
        return report_of(data_ms=100, gpu_ms=40, cores=cores, sites=sites, columns=COMPUTES).findings[0]

    few, many = fix(2), fix(32)
    assert "pandas row lookup" in few.title and few.change and many.change
    assert "num_workers" in few.fix.splitlines()[-1] and "num_workers" in many.fix.splitlines()[0]


def test_a_wait_that_the_workers_fetching_does_not_explain_is_only_slow():
    report = report_of(data_ms=40, loader=Loader(4, 32, worker_batch_ms=2, pin_memory=True))
    assert (report.verdict, report.findings[0].change) == ("data.slow", {})


def test_a_slow_validation_loader_is_told_whatever_the_share_of_validation():
    valid = np.arange(200) >= 190
    waits = np.where(valid, 100.0, 0)
    columns = {
        "stage": np.where(valid, "valid", "train"),
        "data_ms": waits,
        "gap_ms": waits,
        "batch": np.arange(200) % 190,
    }
    report = report_of(data_ms=5, columns=columns | {"time_s": (waits + 20).cumsum() / 1000})
    assert report.time["validation"] < 0.3 * report.wall_s
    assert report.verdict == "loop.validation" and "validation loader" in report.findings[0].title


def test_a_teardown_is_not_part_of_the_fit_and_untracked_training_is_not_healthy():
    torn_down = report_of(wall_s=9.0, trained_s=4.0)
    assert (torn_down.verdict, torn_down.wall_s) == ("healthy", 4.0) and torn_down.gpu_util_pct > 95
    went_on = report_of(wall_s=40.0)
    assert went_on.verdict == "inconclusive" and "itertools.cycle" in went_on.summary


def test_a_cost_that_is_paid_once_is_not_a_cause():
    once = replace(at(3, 10, "sorted"), steps=1, first_step=50, last_step=50)
    report = report_of(gpu_ms=15, host_ms=25, sites=[launching(15), once])
    assert (report.verdict, report.findings) == ("healthy", []) and "2.0s spent on what is done only once" in str(
        report
    )


def test_a_save_after_each_epoch_is_told_per_epoch_and_the_last_one_stays():
    step = np.arange(200)
    pauses = np.where(step == 100, 2000.0, 0)
    columns = {"epoch": step // 100, "batch": step % 100, "other_ms": pauses, "gap_ms": pauses, "data_ms": 0}
    columns["time_s"] = (pauses + 20).cumsum() / 1000
    saves = [
        at(4, 10, None, below=["torch.serialization.save"], phase=phase, steps=1, first_step=row, last_step=row)
        for phase, row in (("between", 100), ("end", 200))
    ]
    sites = [launching(20), replace(saves[0], between_epochs=True), saves[1]]
    saving = report_of(data_ms=10, columns=columns, sites=sites, wall_s=8.0).findings[0]
    assert saving.id == "loop.checkpoint" and "2.0 s an epoch" in saving.detail and "after the last" in saving.fix
    assert (saving.speedup, saving.speedup_limit) == (pytest.approx(8 / 6, rel=0.01), pytest.approx(2, rel=0.01))


@pytest.mark.parametrize(("used_mib", "noted"), [(3000, False), (14000, True)])
def test_the_cache_is_explained_only_where_the_card_looks_full(used_mib, noted):
    memory = {"mem_used_mib": used_mib}
    report = report_of(data_ms=100, columns={**memory, "mem_reserved_mib": used_mib - 400}, samples=memory)
    assert ("memory.cached" in ids(report)) == noted


@pytest.mark.parametrize(
    ("message", "on_the_gpu"),
    [
        ("CUDA out of memory. Tried to allocate 2.00 GiB", True),
        ("CUDA error: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate", True),
        ("Error tokenizing data. C error: out of memory", False),
    ],
)
def test_only_the_gpus_memory_is_the_gpus_fault(message, on_the_gpu):
    assert ("memory.oom" in ids(report_of(failure=Failure("RuntimeError", message)))) == on_the_gpu


@pytest.mark.parametrize(
    ("steps", "gpu_ms", "reason"), [(3, 2000, "3 steps ran"), (40, 20, "40 steps ran, in under 1.0s after start-up")]
)
def test_a_fit_too_short_to_judge_is_told_whether_it_lacks_steps_or_time(steps, gpu_ms, reason):
    report = report_of(steps=steps, gpu_ms=gpu_ms)
    assert (report.verdict, report.summary) == ("inconclusive", f"Too little to judge: {reason}")


@pytest.mark.parametrize(("first_step", "saved_at_first_s"), [(10, 0.3), (9, 0)])
def test_work_at_every_tenth_step_may_have_come_in_the_first_step_too(first_step, saved_at_first_s):
    """Start-up takes 0.32 s either way. Only in one fit does the rhythm of the saves lead back to it."""
    ms = np.where(np.arange(200) % 10 == first_step % 10, 320.0, 20.0)
    ms[0], saves = 320, int((ms[1:] > 20).sum())
    seen = {"seconds": 0.3 * saves, "steps": saves, "first_step": first_step, "last_step": first_step + 10 * saves - 10}
    saving = replace(at(4, 0, ".write_record", below=["torch.serialization.save"]), **seen)
    wall_s, util = ms.sum() / 1000, 2000 / ms[1:].mean()
    columns = {"host_ms": ms, "compute_ms": ms, "time_s": ms.cumsum() / 1000, "gpu_util_pct": util}
    sites = [launching(2), waiting(18), saving]
    report = report_of(host_ms=ms.mean(), sites=sites, columns=columns, samples={"gpu_util_pct": util})
    assert wall_s / report.findings[0].speedup == pytest.approx(wall_s - 0.3 * saves - saved_at_first_s, abs=0.1)


def test_work_that_was_seen_in_most_steps_came_in_the_first_step_too():
    """Samples first met it in step 4. The cured fit has 200 steps of 10 ms."""
    collecting = at(4, 300, "gc.collect", steps=150, first_step=4)
    report = report_of(gpu_ms=10, host_ms=310, sites=[launching(10), collecting])
    assert report.wall_s / report.findings[0].speedup == pytest.approx(2, abs=0.1)


def test_launching_that_waits_for_a_core_is_gained_with_the_loaders_work():
    """The last steps of the epoch, when the workers have finished, take 10 ms and not 30."""
    host_ms = np.where(np.arange(200) < 170, 30.0, 10.0)
    columns = {"host_ms": host_ms, "compute_ms": host_ms, "time_s": (host_ms + 30).cumsum() / 1000}
    columns |= {"cpu_pct": 100, "loader_cpu_pct": 50, "loader_runqueue_pct": 50}
    in_the_queue = at(20, 30, ".poll", phase="fetch", below=[IN_A_DATASET[0], "selectors.select"])
    crowded = {
        "loader": Loader(2, 32, worker_batch_ms=60),
        "cores": 1,
        "sites": [in_the_queue, launching(27, busy=False)],
    }
    report = report_of(data_ms=30, gpu_ms=8, host_ms=27, columns=columns, **crowded)
    assert problems(report) == ["data.no-cores"]
    assert finding(report, "data.no-cores").speedup == pytest.approx(57 / 10, rel=0.1)


@pytest.mark.parametrize("call", ["gc.collect", "sorted"])
def test_a_librarys_line_is_not_to_be_edited(call):
    in_a_library = replace(at(3, 30, call), file="/env/site-packages/yolo/engine/trainer.py")
    report = report_of(gpu_ms=10, host_ms=40, sites=[launching(10), in_a_library])
    assert report.findings[0].fix.startswith("See whether yolo has a setting")


@pytest.mark.parametrize(("growth_ms", "gets_slower"), [(0, False), (20, True)])
def test_batches_that_were_ready_beforehand_are_no_trend(growth_ms, gets_slower):
    """Two workers have four batches ready as each epoch of 20 begins, and then give two at a time."""
    place = np.arange(200) % 20
    waits = np.where(place < 4, 0, np.where(place % 2, 0, 2 * (300 + growth_ms * place)))
    columns = {"data_ms": waits, "gap_ms": waits, "time_s": (waits + 20).cumsum() / 1000, **COMPUTES}
    columns |= {"batch": place, "epoch": np.arange(200) // 20}
    report = report_of(data_ms=waits.mean(), loader=Loader(2, 32), columns=columns)
    assert ("get slower" in report.findings[0].detail) == gets_slower


def test_a_loop_takes_its_kernels_and_their_census_with_it():
    """Nine in ten of 5,000 operations are the loop's. Each kernel takes 2 µs to start, and the census 1 s in all."""
    looping = at(3, 90, "torch.relu", function="loss", loop_over="rows")
    census = Site(phase="between", below=["gpu_callbacks.record.census"], seconds=1, steps=1, between_epochs=False)
    run = steady_run(gpu_ms=20, host_ms=100, sites=[launching(10), looping, census], census=Census(allocations=5000))
    run.steps.loc[5, ["other_ms", "gap_ms"]] = 1000
    run.steps.loc[5:, "time_s"] += 1
    run.fits[0].wall_s += 1
    report = report_on(run)
    assert report.wall_s / report.findings[0].speedup == pytest.approx(200 * (0.020 - 0.009) + 0.1, rel=0.2)


def test_a_limit_does_not_count_on_a_stall_coming_again():
    stall = at(9, 5, "importlib.import_module", function="once", steps=1, first_step=5, last_step=5, held_pct=100)
    report = report_of(gpu_ms=10, host_ms=45, sites=[launching(10), at(3, 30, "sorted"), stall])
    assert (report.findings[0].speedup, report.findings[0].speedup_limit) == pytest.approx((3, 4.5), rel=0.05)


def test_a_long_call_that_was_sampled_a_moment_late_still_has_its_gain():
    """A quarter of the samples of gc.collect() found the next fetch, which takes 1 ms."""
    run = steady_run(data_ms=1, host_ms=200)
    run.fits[0].sites = [at(5, 135, "gc.collect", held_pct=100), fetching(46, held_pct=100), launching(5), waiting(15)]
    found = report_on(run).findings[0]
    assert found.id == "loop.cache-clearing" and found.speedup == pytest.approx(201 / 21, rel=0.1)


def test_work_that_the_census_did_not_count_is_not_taken_to_be_the_same_for_any_batch():
    """Its tiny operations explain 3 ms of the GPU's 32."""
    counted = CountedStep([Operations(count=1500, bytes=1e6)], batch_size=32)
    sites = [launching(9, busy=False), launching(11), waiting(21)]
    assert "gpu.small-batches" not in ids(report_of(gpu_ms=32, host_ms=41, sites=sites, counted_steps=[counted]))


@pytest.mark.parametrize(("cpu_pct", "worker_ms", "gains"), [(50, 20, True), (98, 84, False)])
def test_a_wait_is_no_cause_where_the_workers_only_just_keep_up(cpu_pct, worker_ms, gains):
    """Without the wait a step would take 40 ms and not 52, if two cores could make its batch in that time."""
    sites = [launching(12, busy=False), launching(10), waiting(30)]
    loader, columns = Loader(2, 32, worker_batch_ms=worker_ms), {**COMPUTES, "cpu_pct": cpu_pct}
    report = report_of(gpu_ms=40, host_ms=52, sites=sites, loader=loader, cores=2, columns=columns)
    assert ("loop.sync" in problems(report)) == gains


def test_a_healthy_fit_names_the_start_up_that_lowers_its_headline():
    """The first step takes 4 s with an idle GPU, and 199 busy steps of 20 ms follow."""
    ms, read_at = np.where(np.arange(200) == 0, 4000.0, 20.0), np.linspace(0.2, 7.8, 39)
    columns = {"host_ms": ms, "compute_ms": ms, "time_s": ms.cumsum() / 1000}
    samples = {"time_s": read_at, "gpu_util_pct": np.where(read_at > 4, 100, 0)}
    report = report_of(sites=[launching(2), waiting(18)], columns=columns, samples=samples, wall_s=7.98)
    assert (report.verdict, report.summary) == ("healthy", "The GPU is kept busy, but for 4.0s of start-up")

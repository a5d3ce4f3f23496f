import gzip
import json
import time
from importlib.metadata import version

import pytest
from built_traces import Recorder, rank_of_two, slow_loader, well_fed, with_a_metric
from helpers import SHARED_DATA, finding, ids, problems, unchecked
from hypothesis import given, settings
from hypothesis import strategies as st

import gpu_callbacks
from gpu_callbacks.cli import main
from gpu_callbacks.model.errors import InputError
from gpu_callbacks.readers.traces import file


@pytest.fixture
def judge(tmp_path):
    return lambda trace: gpu_callbacks.load(trace.write(tmp_path / "trace.json")).report


def test_a_slow_loader_in_every_form_of_the_file(tmp_path):
    new = gpu_callbacks.load(Recorder().steps(slow_loader).write(tmp_path / "new.json")).report
    old = gpu_callbacks.load(Recorder().steps(slow_loader).in_the_old_format().write(tmp_path / "old.json.gz")).report
    assert new.to_dict() == old.to_dict()
    assert (new.source, new.device, new.device_name, new.steps) == ("trace", "cuda:0", "Tesla T4", 6)
    assert new.gpu_util_pct == pytest.approx(25, abs=0.1) and new.time["data"] == pytest.approx(0.09)
    assert problems(new) == ["data.slow"] and "num_workers=4" in new.findings[0].fix
    assert new.findings[0].speedup == pytest.approx(4, abs=0.05)
    assert "6 steps in 120ms" in str(new)


def test_slow_workers_are_told_to_be_more(judge):
    report = judge(Recorder().steps(lambda trace, _: (trace.fetch(15_000, workers=True), trace.train(), trace.item())))
    assert problems(report) == ["data.slow"] and report.findings[0].fix.startswith("Raise the DataLoader's num_workers")
    assert report.findings[0].evidence["num_workers"] is None and report.plan[0].speedup > 3.5


def test_a_wait_that_the_queue_hides_costs_nothing(judge):
    report = judge(Recorder().steps(lambda trace, _: (trace.fetch(3_000), trace.item(), trace.train()), count=40))
    assert (report.verdict, ids(report)) == ("healthy", []) and report.gpu_util_pct > 97


def test_a_host_that_waits_for_a_busy_gpu_is_healthy(judge):
    assert judge(Recorder().steps(well_fed, count=2)).verdict == "healthy"


def test_a_host_that_launches_too_slowly(judge):
    report = judge(Recorder().steps(lambda trace, _: trace.train(gpu_us=20, host_us=100), count=3))
    assert problems(report) == ["gpu.small-batches"] and report.gpu_util_pct == pytest.approx(20)
    assert report.findings[0].evidence["step_ms"] == 1 and "profiler itself" in report.findings[0].detail


def test_a_read_back_that_keeps_launching_from_overlapping(judge):
    def step(trace, _):
        trace.launch(4_000)
        trace.item()
        for _ in range(40):
            trace.launch(5, host_us=100)

    report = judge(Recorder().steps(step))
    assert problems(report) == ["loop.sync"] and report.plan[0].speedup == pytest.approx(8 / 4.2, abs=0.1)


@pytest.mark.parametrize("blocking", [True, False])
def test_copies_that_keep_the_gpu_from_its_kernels(judge, blocking):
    report = judge(Recorder().steps(lambda trace, _: (trace.upload(64, 8_000, blocking), trace.train(), trace.item())))
    assert problems(report) == ["data.transfer"]
    assert report.findings[0].evidence == {
        "copy_ms": pytest.approx(8, abs=0.1),
        "batch_mib": 64,
        "pinned": not blocking,
    }


def test_dropping_a_workers_batch_is_not_the_users_code(judge):
    def step(trace, _, pause_us):
        trace.fetch(50, workers=True)
        trace.pause(pause_us)
        trace.upload(16, 100)
        trace.train()
        trace.item()

    assert "loop.host-code" not in ids(judge(Recorder().steps(lambda *at: step(*at, 4_000))))
    assert problems(judge(Recorder().steps(lambda *at: step(*at, 20_000)))) == ["loop.host-code"]


def test_python_stacks_give_the_users_line(judge):
    report = judge(Recorder().steps(with_a_metric))
    place = finding(report, "loop.host-code").location
    assert (place.file, place.line, place.function) == ("/home/ann/train.py", 5, "score")
    assert place.library == "sklearn.metrics._classification.f1_score"
    assert (report.idle_lines[0].line, report.idle_lines[0].idle_s) == (5, 0.06)


def test_the_dispatcher_of_an_older_numpy_is_not_the_users_line(judge):
    def with_a_histogram(trace, _):
        trace.train()
        trace.item()
        with (
            trace.python("/home/ann/train.py(3): score", CallFrom="/home/ann/train.py:14"),
            trace.python("<__array_function__ internals>(177): histogram"),
            trace.python("numpy/lib/histograms.py(678): histogram"),
        ):
            trace.pause(10_000)

    place = finding(judge(Recorder().steps(with_a_histogram)), "loop.host-code").location
    assert (place.file, place.function) == ("/home/ann/train.py", "score")
    assert place.library == "numpy.lib.histograms.histogram"


@pytest.mark.parametrize(
    "generated",
    [
        f"/tmp/torchinductor_ann/ab/cab{'x' * 49}.py(210): call",
        f"/scratch/my cache/7q/c7q{'2' * 49}.py(210): call",
        f"ab/cab{'x' * 49}.py(210): call",
        "<eval_with_key>.3(5): forward",
        "<eval_with_key>.12 from /home/ann/model.py:40 in forward(5): forward",
        "fx_generated__0123456789abcdef.py(5): forward",
    ],
)
def test_code_that_torch_generated_is_not_the_users(judge, generated):
    def compiled_step(trace, _):
        trace.train()
        trace.item()
        with trace.python("/home/ann/train.py(3): step", CallFrom="/home/ann/train.py:14"), trace.python(generated):
            trace.pause(10_000)

    report = judge(Recorder().steps(compiled_step))
    assert report.idle_lines[0].file == "/home/ann/train.py" and "loop.host-code" not in ids(report)


def test_the_stacks_of_older_releases_give_the_users_line(judge):
    trace = Recorder().steps(slow_loader).in_the_old_format()
    for event in trace.events:
        if "DataLoader" in event["name"]:
            torch = "C:\\env\\Lib\\site-packages\\torch\\utils\\data\\dataloader.py(518): __next__"
            event["args"]["Call stack"] = f"{torch};train.py(42): <module>"
    assert str(judge(trace).findings[0].location) == "train.py:42 in <module>"


def test_a_pause_is_named_only_by_evidence(judge):
    def paused(trace, _):
        trace.train()
        trace.item()
        trace.pause(10_000)

    def labelled(trace, _):
        trace.train()
        trace.item()
        with trace.within("decode boxes"):
            trace.pause(10_000)

    bare = judge(Recorder().steps(paused))
    assert ids(bare) == ["gpu.underused"] and "with_stack=True" in bare.findings[0].fix
    for trace in (Recorder().steps(labelled), Recorder().steps(labelled).in_the_old_format()):
        assert "It is in decode boxes" in finding(judge(trace), "loop.host-code").detail


def test_one_long_pause_is_no_cause(judge):
    def step(trace, number):
        trace.fetch(50)
        trace.train(gpu_us=2_000)
        trace.item()
        trace.pause(80_000 if number == 5 else 600)

    report = judge(Recorder().steps(step))
    assert report.verdict == "healthy" and "only once" in report.summary


def test_a_long_operator_on_the_cpu_is_host_work_and_one_of_many_views_is_not(judge):
    def computes(trace, number):
        well_fed(trace, number)
        with trace.within("aten::sort", "cpu_op"):
            trace.pause(10_000)

    def makes_views(trace, number):
        well_fed(trace, number)
        with trace.within("aten::unflatten_dense_tensors", "cpu_op"):
            for _ in range(100):
                with trace.within("aten::view", "cpu_op"):
                    trace.pause(100)

    assert problems(judge(Recorder().steps(computes))) == ["loop.host-code"]
    assert problems(judge(Recorder().steps(makes_views))) == ["gpu.small-batches"]


def test_freeing_memory_is_not_launching(judge):
    def empties_the_cache(trace, number):
        well_fed(trace, number)
        trace.call("cudaFree", until=trace.now + 10_000)

    def has_no_cache(trace, number):
        well_fed(trace, number)
        with trace.within("aten::empty", "cpu_op"):
            trace.call("cudaFree", until=trace.now + 10_000)

    assert problems(judge(Recorder().steps(empties_the_cache))) == ["loop.cache-clearing"]
    report = judge(Recorder().steps(has_no_cache))
    assert ids(report) == ["gpu.underused"] and "cudaMalloc and cudaFree" in report.findings[0].fix


def test_missing_kernels_of_a_graph_are_not_the_hosts_fault(judge):
    def step(trace, _):
        trace.launch(9_000, kernel=None, call="cudaGraphLaunch")
        trace.fetch(3_000)
        trace.launch(1_000)
        trace.item()

    report = judge(Recorder().steps(step))
    assert (report.verdict, ids(report), round(report.gpu_util_pct)) == ("inconclusive", [], 10)
    assert "CUDA graphs" in report.summary


def test_without_markers_batches_are_the_steps_and_the_first_is_start_up(tmp_path):
    def step(trace, number):
        if number == 0:
            trace.call("cudaFree", until=trace.now + 900_000)
        if number < 8:
            return well_fed(trace, number)
        trace.fetch(50, workers=True)
        trace.launch(1_000)
        trace.item()

    run = gpu_callbacks.load(Recorder().steps(step, count=10, marked=False).write(tmp_path / "trace.json"))
    assert run.steps.stage.tolist() == ["train"] * 8 + ["valid"] * 2
    assert (run.report.verdict, run.report.steps) == ("healthy", 8) and run.report.gpu_util_pct < 5
    assert run.report.time["startup"] == pytest.approx(0.905, abs=0.001)


def test_without_a_loader_updates_are_the_steps(judge):
    report = judge(Recorder().steps(lambda trace, _: trace.train(gpu_us=20, host_us=100), count=5, marked=False))
    assert (report.steps, report.verdict) == (5, "gpu.small-batches")


def test_a_marker_around_an_epoch_holds_many_steps(judge):
    report = judge(Recorder().steps(lambda trace, _: trace.steps(slow_loader, count=4, marked=False), count=2))
    assert (report.steps, report.verdict) == (8, "data.slow")


def test_an_empty_last_marker_is_no_validation(judge):
    def step(trace, number):
        return well_fed(trace, number) if number < 5 else trace.pause(60_000)

    report = judge(Recorder().steps(step))
    assert (report.verdict, report.steps, report.time["validation"]) == ("healthy", 5, 0)


def test_steps_keep_their_time_beside_a_kernel_that_outlasts_them(tmp_path):
    trace = Recorder().steps(well_fed)
    trace.add("kernel", "persistent", 999, 1e6, thread=20, device=0)
    run = gpu_callbacks.load(trace.write(tmp_path / "trace.json"))
    assert run.steps.compute_ms.tolist() == pytest.approx([5] * 6, abs=0.1) and run.report.verdict == "healthy"


def test_calls_of_cuda_under_other_thread_numbers(judge):
    trace = Recorder().steps(lambda trace, _: (trace.upload(64, 8_000), trace.train(), trace.item()))
    expected = judge(trace).to_dict()
    for event in trace.events:
        if event["cat"] == "cuda_runtime":
            event["tid"] -= 2**31
    assert judge(trace).to_dict() == expected


def test_a_trace_that_cannot_tell_says_how_to_record_one(judge):
    no_cpu = judge(Recorder().steps(slow_loader).only("kernel", "cuda_runtime"))
    assert ids(no_cpu) == ["gpu.underused"] and "ProfilerActivity.CPU" in no_cpu.findings[0].fix
    assert unchecked(no_cpu)["data.slow"] == "the trace has no CPU events" and no_cpu.steps is None
    no_gpu = judge(Recorder().steps(slow_loader).only("cpu_op", "user_annotation"))
    assert (no_gpu.verdict, no_gpu.gpu_util_pct, no_gpu.device) == ("inconclusive", None, None)
    assert "ProfilerActivity.CUDA" in no_gpu.summary
    no_steps = judge(Recorder().steps(slow_loader, count=1, marked=False))
    assert ids(no_steps) == ["gpu.underused"] and "prof.step()" in no_steps.findings[0].fix


def judge_folder(folder, *traces):
    for number, trace in enumerate(traces):
        trace.write(folder / f"{len(traces) - number}.pt.trace.json.gz")
    (folder / "config.json").write_text('{"lr": 0.1}')
    return gpu_callbacks.load(folder).report


def test_collectives_that_nothing_overlaps(judge, tmp_path):
    report = judge(rank_of_two(0, exchange_us=5_000))
    assert problems(report) == ["ranks.communication"] and report.gpu_util_pct > 98
    assert report.findings[0].evidence["collectives_ms"] == 5 and report.plan[0].speedup == pytest.approx(2, abs=0.05)
    assert "folder" in unchecked(report)["ranks.straggler"]
    both = judge_folder(tmp_path / "ranks", *(rank_of_two(rank, exchange_us=5_000) for rank in (0, 1)))
    assert problems(both) == ["ranks.communication"] and "ranks.straggler" not in unchecked(both)


def test_collectives_beside_other_kernels_cost_nothing(judge):
    trace = rank_of_two(0)
    for event in trace.events:
        if event["name"].startswith("nccl"):
            event.update(ts=event["ts"] - 4_000, dur=4_100, tid=20)
    assert judge(trace).verdict == "healthy"


@pytest.mark.parametrize(("slowed", "cause"), [({"gpu_us": 1_000}, None), ({"fetch_us": 5_050}, "data.slow")])
@pytest.mark.parametrize("slow", [0, 1])
def test_a_folder_shows_the_rank_that_the_others_wait_for(tmp_path, slow, slowed, cause):
    report = judge_folder(tmp_path, rank_of_two(slow, **slowed), rank_of_two(1 - slow, exchange_us=5_100))
    assert problems(report) == ["ranks.straggler"] and report.ranks == 2
    assert report.findings[0].evidence == {"rank": slow, "extra_ms": pytest.approx(5), "cause": cause}


def test_traces_of_one_rank_are_fits_in_order(tmp_path):
    judge_folder(tmp_path, Recorder().steps(well_fed), Recorder().steps(slow_loader))
    assert [report.verdict for report in gpu_callbacks.load(tmp_path).reports] == ["data.slow", "healthy"]


@pytest.mark.parametrize(
    "traces",
    [
        lambda: [Recorder().steps(with_a_metric)],
        lambda: [Recorder().steps(slow_loader).only("kernel")],
        lambda: [rank_of_two(0, exchange_us=5_100), rank_of_two(1, gpu_us=1_000)],
    ],
)
def test_a_saved_trace_gives_the_same_report(tmp_path, traces):
    report, run = judge_folder(tmp_path / "in", *traces()), gpu_callbacks.load(tmp_path / "in")
    run.save(tmp_path / "run")
    for path in (run.save(tmp_path / "run"), run.to_csv(tmp_path / "run.csv")):
        assert [one.to_dict() for one in gpu_callbacks.load(path).reports] == [report.to_dict()]


def test_the_commands_and_the_page(tmp_path, capsys):
    before = Recorder().steps(with_a_metric).write(tmp_path / "before.json")
    after = Recorder().steps(lambda *at: slow_loader(*at, us=25_000)).write(tmp_path / "after.json.gz")
    assert main(["report", str(before), "--html", str(tmp_path / "page.html")]) == 0
    page = (tmp_path / "page.html").read_text()
    assert "loop.host-code" in capsys.readouterr().out and "train.py" in page and "/ann" not in page
    assert main(["compare", str(before), str(after), "--json", "--fail-if-slower", "10"]) == 1
    comparison = json.loads(capsys.readouterr().out)
    assert (comparison["outcome"], comparison["moved"]) == ("slower", "data")
    assert comparison["total"]["after_ms"] == pytest.approx(30, abs=0.1)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("aten::mm", "aten::\tm\udcffm").encode(errors="surrogateescape"),
        lambda text: text.replace('"device": 0', '"device": 0, "blocks per SM": inf').encode(),
        lambda text: json.dumps(json.loads(text)["traceEvents"][::-1]).encode(),
    ],
)
def test_what_the_profiler_and_editors_do_to_the_json(tmp_path, change):
    (tmp_path / "trace").write_bytes(change(Recorder().steps(slow_loader).text()))
    report = gpu_callbacks.load(tmp_path / "trace").report
    assert (report.verdict, round(report.gpu_util_pct)) == ("data.slow", 25)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda whole: whole[:-40], "cut short"),
        (lambda whole: gzip.compress(whole)[:-40], "cut short"),
        (lambda whole: whole.replace(b'"dur": 500', b'"dur": [500]'), "damaged: .*dur"),
        (lambda whole: b'{"nodes": []}', "not a trace"),
        (lambda whole: b'[{"name": 5}]', "not a trace"),
        (lambda whole: b'{"traceEvents": [{"ph": "X", "cat": "v8", "ts": 1, "dur": 1}]}', "not a trace"),
        (lambda whole: b'{"a": ' * 100_000, "not a trace"),
        (lambda whole: whole + b" " * 2**20, "limit for a trace is 1 MiB"),
        (lambda whole: gzip.compress(whole + b" " * 2**21), "limit for a trace is 1 MiB"),
    ],
)
def test_other_files_get_one_line(tmp_path, monkeypatch, change, cause):
    monkeypatch.setattr(file, "LIMIT_MIB", 1)
    (tmp_path / "trace.json").write_bytes(change(Recorder().steps(slow_loader).text().encode()))
    with pytest.raises(InputError, match=f"trace.json: .*{cause}") as refusal:
        gpu_callbacks.load(tmp_path / "trace.json")
    assert "\n" not in str(refusal.value)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.randoms(use_true_random=True), st.sampled_from([0.05, 0.5, 0.9]), st.booleans())
def test_any_part_of_a_trace_is_judged_without_a_fault(tmp_path_factory, random, share, marked):
    trace = Recorder().steps(with_a_metric, count=3, marked=marked)
    trace.events = [event for event in trace.events if random.random() < share] + trace.events[:2]
    for event in random.sample(trace.events, 2):
        event[random.choice(["ts", "dur"])] = random.choice([0, 3_000, 50_000])
    report = gpu_callbacks.load(trace.write(tmp_path_factory.mktemp("part") / "trace.json")).report
    assert not [one for one in report.not_checked if one.id == "gpudiag" or "failed" in one.reason]
    assert report.steps is None or sum(report.time.values()) == pytest.approx(report.wall_s, abs=1e-5)


def test_a_trace_that_the_profiler_records_here(forked, tmp_path):
    def record():
        import torch

        class Slow(torch.utils.data.Dataset):
            def __len__(self):
                return 6

            def __getitem__(self, index):
                time.sleep(0.05)
                return torch.ones(4)

        torch.set_num_threads(1)
        net = torch.nn.Linear(4, 1)
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU],
            schedule=torch.profiler.schedule(wait=1, warmup=1, active=4, repeat=1),
            on_trace_ready=torch.profiler.tensorboard_trace_handler(str(tmp_path / "traces"), use_gzip=True),
            with_stack=True,
        ) as profiler:
            for x in torch.utils.data.DataLoader(Slow()):
                net(x).sum().backward()
                profiler.step()

    forked(record, CUDA_VISIBLE_DEVICES="", gpus=0)
    run = gpu_callbacks.load(tmp_path / "traces")
    steps = 3 if version("torch").startswith("2.5.") else 4  # with stacks, that release marks only the end of a step
    assert (run.report.steps, run.report.device, run.report.gpu_util_pct) == (steps, "cpu", None)
    assert (run.steps.data_ms >= 50).all()
    assert finding(run.report, "data.slow").location.function == "__getitem__"


@pytest.mark.parametrize(
    ("name", "util_pct", "steps", "found"),
    [
        ("resnet50_num_workers_0", 54.9, 6, ["data.slow"]),
        ("resnet50_num_workers_4", 70.1, 6, ["healthy"]),
        ("a100_ddp_launch_bound", 23.3, 3, ["gpu.small-batches"]),
        ("v100_resnet_gpu_bound", 96.5, 5, ["healthy"]),
        ("rtx2080ti_resnet_loader_bound", 25.4, 30, ["data.slow", "data.transfer"]),
        ("a100_compiled_graphs_16rank", 31.9, 5, ["inconclusive"]),
        ("a4000_cuda_only", 1.8, None, ["gpu.underused"]),
        ("v100_dlrm_8rank_syncs", 45.5, 1, ["gpu.small-batches", "ranks.communication", "data.slow"]),
    ],
)
def test_traces_of_real_cards(name, util_pct, steps, found):
    if not (path := SHARED_DATA / "traces" / f"{name}.pt.trace.json.gz").exists():
        pytest.skip("the shared recordings are absent")
    report = gpu_callbacks.load(path).report
    assert (problems(report) or [report.verdict]) == found and report.verdict == found[0]
    assert report.gpu_util_pct == pytest.approx(util_pct, abs=0.1) and report.steps == steps

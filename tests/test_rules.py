"""The rules on small runs, where the right answer can be worked out by hand."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import finding, ids, problems
from synthetic import report_of, steady_run

from gpu_callbacks.analysis.advice.wheels import has_kernels, install_command
from gpu_callbacks.analysis.rule import RULES
from gpu_callbacks.analysis.rules.cpu import why_no_gpu
from gpu_callbacks.model.facts import Cuda, Fit, Gpu, Loader, Machine, Site
from gpu_callbacks.model.ids import FINDING_IDS
from gpu_callbacks.model.tables import RunData
from gpu_callbacks.record.host.resources import Cores
from gpu_callbacks.record.machine import has_nvidia_card
from gpu_callbacks.render.report import report_on
from gpu_callbacks.storage.upgrade import upgraded

COMPUTES = {"loader_cpu_pct": 98}


def line(activity, seconds, steps=100, **more):
    return Site(activity=activity, file="train.py", line=7, function="step", seconds=seconds, steps=steps, **more)


def test_every_id_has_exactly_one_rule():
    assert sorted(name for names in RULES.values() for name in names) == sorted(FINDING_IDS)


def test_a_healthy_report_is_a_few_lines():
    report = report_of(data_ms=1)
    assert (report.verdict, report.findings, report.not_checked) == ("healthy", [], [])
    assert len(str(report).splitlines()) == 3


def test_the_fewest_workers_that_get_nearly_all_of_the_gain():
    slow = report_of(steps=2000, data_ms=100).findings[0]
    assert slow.id == "data.io-bound" and slow.change == {"num_workers": 5}
    assert slow.speedup == pytest.approx(120 / 20, rel=0.1)


@pytest.mark.parametrize(("cores", "local_ranks", "workers"), [(16, 1, 6), (4, 1, 3), (16, 4, 3)])
def test_computing_workers_fit_this_ranks_share_of_the_cores(cores, local_ranks, workers):
    """A fourth worker on four cores would only compete with the training thread."""
    slow = report_of(steps=2000, data_ms=120, columns=COMPUTES, cores=cores, local_ranks=local_ranks).findings[0]
    assert (slow.id, slow.change) == ("data.cpu-bound", {"num_workers": workers})


def test_cores_that_are_bound_to_a_rank_are_not_divided_again():
    assert report_of(data_ms=120, columns=COMPUTES, cores=8, local_ranks=8, own_cores=True).verdict == "data.cpu-bound"


def test_workers_fit_the_memory():
    machine = Machine(cores=64, ram_free_mib=4000)
    slow = report_of(data_ms=400, loader=Loader(0, 32, start_method="fork", batch_mib=150), machine=machine).findings[0]
    assert slow.change["num_workers"] == 3


def test_one_core_gets_no_more_workers():
    slow = report_of(data_ms=100, gpu_ms=5, columns=COMPUTES, cores=1).findings[0]
    assert (slow.id, slow.change) == ("data.no-cores", {})


def test_a_transform_outside_the_workers_is_not_blamed_on_their_cores():
    sites = [line("host_code", 10, phase="fetch"), line("sync", 4)]
    slow = report_of(data_ms=50, loader=Loader(8, 32), sites=sites, columns={"wait_cpu_pct": 99}).findings[0]
    assert (slow.id, slow.change, slow.location.line) == ("data.cpu-bound", {}, 7)


@pytest.mark.parametrize(("worker_batch_ms", "blames_the_handover"), [(100, False), (5, True)])
def test_the_handover_is_blamed_only_if_the_workers_could_deliver_sooner(worker_batch_ms, blames_the_handover):
    below = ["torch.utils.data.dataloader._BaseDataLoaderIter.__next__", "torch.multiprocessing.reductions.rebuild"]
    sites = [Site("train", "fetch", below=below, seconds=16, steps=200)]
    loader = Loader(1, 32, start_method="fork", worker_batch_ms=worker_batch_ms)
    slow = report_of(data_ms=80, loader=loader, sites=sites, columns=COMPUTES).findings[0]
    assert ("a few large tensors" in slow.fix) is blames_the_handover
    assert ("num_workers" in slow.change) is not blames_the_handover


def test_a_cgroup_quota_is_not_mistaken_for_slow_storage():
    columns = {"loader_cpu_pct": 24, "cpu_pct": 99}
    assert report_of(data_ms=50, loader=Loader(8, 32), cores=2, columns=columns).verdict == "data.no-cores"


def test_spawned_workers_are_not_advised_where_starting_them_costs_more():
    report = report_of(steps=50, data_ms=20, loader=Loader(0, 32, start_method="spawn"))
    assert report.verdict == "data.io-bound" and report.findings[0].change == {} and "up to" in str(report)


def test_a_cold_first_epoch_is_noted():
    epoch = np.arange(200) // 100
    waits = np.where(epoch, 20, 100)
    columns = {"epoch": epoch, "batch": np.arange(200) % 100, "data_ms": waits, "gap_ms": waits}
    assert report_of(data_ms=60, columns=columns).findings[0].evidence["cold_first_epoch"]


def test_a_wait_that_the_queue_hid_costs_nothing():
    report = report_of(columns={"data_ms": 18, "host_ms": 2})
    assert report.verdict == "healthy" and report.time["data"] == 0


def test_pinning_is_advised_only_with_workers():
    def advice(workers):
        loader = Loader(workers, 32, batch_mib=120, batch_pinned=False)
        return finding(
            report_of(gpu_ms=10, host_ms=31, loader=loader, sites=[line("copy", 21), line("sync", 10)]), "data.transfer"
        )

    assert (advice(0).change, advice(4).change) == ({}, {"pin_memory": True})


@pytest.mark.parametrize(
    ("site", "expected"),
    [
        (line("host_code", 30), ["loop.host-code"]),
        (line("host_code", 30, steps=1), []),
        (line("host_code", 30, callback="Plotter"), ["loop.callbacks"]),
        (line("cache", 30, callback="Plotter"), ["loop.cache-clearing"]),
    ],
)
def test_idle_time_goes_to_what_the_host_was_doing(site, expected):
    report = report_of(gpu_ms=10, host_ms=40, sites=[site, line("sync", 10)])
    assert problems(report) == expected
    assert not expected or report.findings[0].speedup == pytest.approx(4, rel=0.05)


@pytest.mark.parametrize(("gpu_ms", "expected"), [(10, ["loop.host-code"]), (38, [])])
def test_a_slow_operation_that_release_0_1_saw_is_blamed_unless_it_waits_for_a_busy_gpu(gpu_ms, expected):
    run = steady_run(gpu_ms=gpu_ms, host_ms=40, sites=[line("op", 7.6), Site(activity="torch", seconds=0.4)])
    [fit] = run.fits
    assert problems(report_on(replace(run, fits=[upgraded(fit)]))) == expected
    assert upgraded(upgraded(fit)) == upgraded(fit) != fit


def test_a_larger_batch_must_fit_in_memory():
    def advice(peak):
        return report_of(
            steps=2000, gpu_ms=1, host_ms=10, sites=[Site(activity="launch", seconds=20)], peak_allocated_mib=peak
        ).findings[0]

    assert [advice(peak).change for peak in (800.0, 4000.0, 12500.0)] == [{"batch_size": 512}, {"batch_size": 128}, {}]


@pytest.mark.parametrize(
    ("allocated", "grows"),
    [
        (lambda step: 500 + 10 * step, True),
        (lambda step: 500 + 10 * np.minimum(step, 120), False),
        (lambda step: 500 + 10 * (step % 50), False),
        (lambda step: 500 + 3000 * (step > 100), False),
        (lambda step: 500 + 0.001 * step, False),
    ],
    ids=["leak", "plateau", "sawtooth", "jump", "list-of-losses"],
)
def test_what_counts_as_growth(allocated, grows):
    report = report_of(columns={"mem_allocated_mib": allocated(np.arange(200))})
    assert ("memory.growth" in ids(report)) == grows
    assert not grows or report.findings[0].evidence["oom_step"] == pytest.approx((16000 - 400 - 500) / 10, abs=2)


def test_a_neighbour_that_arrives_in_mid_fit_is_measured():
    step_ms = np.where(np.arange(200) < 100, 20.0, 40.0)
    columns = {"compute_ms": step_ms, "host_ms": step_ms, "time_s": step_ms.cumsum() / 1000}
    report = report_of(
        gpu_ms=30, columns=columns, samples={"other_processes": (np.arange(0.1, 6, 0.1) > 2).astype(int)}
    )
    assert report.verdict == "gpu.shared" and report.findings[0].speedup == pytest.approx(1.5, rel=0.05)


def test_transforms_on_the_gpu_are_blamed_neither_on_the_loader_nor_on_an_idle_neighbour():
    busy = {"gpu_util_pct": 98}
    report = report_of(
        data_ms=15, source="fastai", util_before_pct=0, columns=busy, samples={**busy, "other_processes": 1}
    )
    assert problems(report) == []


def test_ranks_that_are_equally_slow_have_no_straggler():
    ranks = [steady_run(data_ms=40, rank=rank, world_size=3) for rank in range(2)]
    report = report_on(RunData.join(ranks))
    assert problems(report) == ["data.io-bound"] and "no record came from rank 2" in str(report)


def test_users_text_cannot_drive_the_terminal():
    site = Site(activity="host_code", file="a\x1b[2J.py", line=1, function="f", source="x\r\ny", seconds=30, steps=9)
    text = str(report_of(gpu_ms=10, host_ms=40, sites=[site]))
    assert "a\\x1b[2J.py:1 in f:  x\\r\\ny" in text


def machine(torch="2.14.1+cu130", driver_cuda="13.0", **more):
    return Machine(executable="/opt/my env/python", versions={"torch": torch, "driver_cuda": driver_cuda}, **more)


@pytest.mark.parametrize(
    ("torch", "driver_cuda", "capability", "expected"),
    [
        ("2.14.1+cu130", "12.2", "8.6", ("torch==2.14.1 ", "/cu126")),
        ("2.14.1+cpu", "13.0", "8.6", ("torch==2.14.1 ", "/cu130")),
        ("2.14.1+cu130", "13.0", "6.1", ("torch==2.14.1 ", "/cu126")),
        ("2.14.1+cu130", "11.4", "7.5", ('"torch==2.7.*"', "/cu118")),
        ("2.5.1+cu124", "12.8", "12.0", ('"torch==2.11.*"', "/cu128")),
    ],
)
def test_the_advised_build_suits_driver_and_card(torch, driver_cuda, capability, expected):
    command = install_command(machine(torch, driver_cuda), capability)
    assert command.startswith("'/opt/my env/python' -m pip install") and all(part in command for part in expected)


def test_a_notebook_gets_its_own_pip_and_a_card_beyond_help_no_command():
    assert install_command(machine(notebook=True), "8.6").startswith("%pip install")
    assert install_command(machine(), "3.5") is None


@pytest.mark.parametrize(
    ("arch_list", "capability", "runs"),
    [(["sm_86"], "8.9", True), (["sm_86"], "8.0", False), (["sm_90a"], "12.0", False), (["compute_90"], "12.0", True)],
)
def test_which_cards_a_build_runs_on(arch_list, capability, runs):
    assert has_kernels(arch_list, capability, "13.0") == runs


@pytest.mark.parametrize(
    ("where", "cuda", "name", "advice"),
    [
        ({"service": "Colab"}, Cuda(nvml_error="absent"), "cpu.no-gpu", "Change runtime type"),
        ({"container": True}, Cuda(nvml_error="absent", nvidia_hardware=True), "cpu.no-driver", "--gpus all"),
        ({}, Cuda(nvml_error="absent", emulated=True), "cpu.cpu-build", "arm64"),
        ({"gpus": [Gpu()]}, Cuda(other_gpu="mps"), "cpu.not-selected", '"mps"'),
    ],
)
def test_causes_that_the_simulator_cannot_produce(where, cuda, name, advice):
    found = why_no_gpu(Fit(device="cpu", machine=machine(**where), cuda=cuda))
    assert found.id == name and advice in found.fix


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "50000 100000", "cpu.stat": "usage_usec 5"},
        {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
    ],
)
def test_a_cgroup_limits_the_cores(tmp_path, files):
    assert Cores(tmp_path).count >= 1
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert Cores(tmp_path).count == 0.5


@pytest.mark.parametrize(
    ("vendor", "kind", "found"),
    [("0x10de", "0x030200", True), ("0x10de", "0x040300", False), ("0x8086", "0x030000", False)],
)
def test_a_card_without_a_driver_shows_on_the_bus(tmp_path, vendor, kind, found):
    (device := tmp_path / "0000:01:00.0").mkdir()
    (device / "vendor").write_text(vendor + "\n")
    (device / "class").write_text(kind + "\n")
    assert has_nvidia_card(tmp_path) == found

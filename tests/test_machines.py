"""What real cards and machines do, on small runs and on files like the kernel's."""

import numpy as np
import pytest
from helpers import finding, ids, problems
from synthetic import report_of

from gpu_callbacks.analysis.advice.wheels import has_kernels, install_command
from gpu_callbacks.analysis.rules.cpu import why_no_gpu
from gpu_callbacks.model.facts import Cuda, Failure, Fit, Gpu, Loader, Machine, Site
from gpu_callbacks.record import ranks
from gpu_callbacks.record.host import resources

VERSIONS = {"torch": "2.14.1", "torch_cuda": "13.0", "driver_cuda": "13.0"}
ON_THE_BUS = {"nvidia_hardware": True, "error": "No CUDA GPUs are available"}
RTX_4080 = Machine(cores=8, gpus=[Gpu(0, "RTX 4080 Super", 16000, "8.9", max_clock_mhz=3165)])
HEAT = 0x20
STEPS = np.arange(400)


def cause(cuda, **machine):
    return why_no_gpu(Fit(device="cpu", machine=Machine(versions=VERSIONS, **machine), cuda=cuda))


def test_packages_that_torchs_index_may_lack_are_named_after_the_command():
    versions = {**VERSIONS, "torchaudio": "2.11.1", "xformers": "0.0.35"}
    command, rest = install_command(Machine(versions=versions), "8.6").splitlines()
    assert " torch==2.14.1 torchaudio --index-url" in command and "xformers" in rest


@pytest.mark.parametrize(
    ("cuda", "machine"),
    [
        (Cuda(**ON_THE_BUS), {"slurm_job": True}),
        (Cuda(**ON_THE_BUS, visible_devices="NoDevFiles"), {"slurm_job": True, "gpus": [Gpu()]}),
        (Cuda(nvml_error="no-driver"), {"slurm_job": True}),
        (Cuda(**ON_THE_BUS), {}),
    ],
    ids=["denied-by-a-cgroup", "hidden-by-slurm", "a-node-without-cards", "another-scheduler"],
)
def test_a_job_that_was_given_no_gpu_is_told_to_ask_for_one(cuda, machine):
    found = cause(cuda, **machine)
    assert found.id == "cpu.no-gpu" and "--gres=gpu:1" in found.fix
    assert not any(word in found.fix for word in ("rmmod", "modprobe", "reboot", "unset"))


def test_choosing_the_cpu_in_a_job_without_gpus_is_no_fault():
    assert cause(Cuda(**ON_THE_BUS, chose_cpu=True), slurm_job=True) is None


def test_a_slurm_job_with_gpus_is_not_told_to_take_other_cards_or_to_reboot_the_node():
    job = {"slurm_job": True, "slurm_gave_gpus": True, "gpus": [Gpu()]}
    hidden = cause(Cuda(**ON_THE_BUS, visible_devices="3"), **job)
    assert hidden.id == "cpu.hidden" and "unset" not in hidden.fix
    assert "administrators" in cause(Cuda(nvidia_hardware=True, error="Error 999: unknown error"), **job).fix


@pytest.mark.parametrize(
    ("code", "nvml_error", "container", "said", "not_said"),
    [
        (802, None, False, "nvidia-fabricmanager", "reboot"),
        (802, None, True, "container, install nvidia-fabricmanager", "rmmod"),
        (804, None, True, "/usr/local/cuda/compat", "reboot"),
        (804, "mismatch", True, "container, reboot", "compat"),
        (803, None, True, "/usr/local/cuda/compat", "rmmod"),
        (803, None, False, "sudo reboot", "compat"),
        (999, None, False, "rmmod nvidia_uvm", "compat"),
    ],
)
def test_each_failure_to_start_has_its_own_fix(code, nvml_error, container, said, not_said):
    found = cause(Cuda(error=f"Error {code}: text", nvml_error=nvml_error, nvidia_hardware=True), container=container)
    assert found.id == "cpu.broken-driver" and said in found.fix and not_said not in found.fix


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("allowed", "siblings", "physical"),
    [([0, 1], ["0-1", "0-1"], 1), ([0, 1], ["0,2", "1,3"], 2), ([0, 1, 2], ["0,2", "1,3", "0,2"], 2), ([0], [], None)],
)
def test_threads_of_one_core_are_recognised(tmp_path, monkeypatch, allowed, siblings, physical):
    monkeypatch.setattr("psutil.Process.cpu_affinity", lambda _: allowed, raising=False)
    write(tmp_path, {f"cpu{cpu}/topology/thread_siblings_list": text for cpu, text in enumerate(siblings)})
    assert resources.Cores(tmp_path).physical(tmp_path) == physical


def computing_loader(cores, physical_cores, **settings):
    machine = Machine(cores=cores, physical_cores=physical_cores)
    columns = {"loader_cpu_pct": 98, **settings.pop("columns", {})}
    return report_of(steps=2000, data_ms=200, gpu_ms=5, machine=machine, columns=columns, **settings).findings[0]


def test_two_vcpus_of_one_core_gain_less_from_workers_than_two_cores():
    assert computing_loader(2, 2).speedup == pytest.approx(1.7, abs=0.1)
    assert computing_loader(2, 1).speedup == pytest.approx(1.3, abs=0.1)


def test_full_vcpus_are_named_with_their_cores():
    found = computing_loader(2, 1, loader=Loader(2, 32), columns={"cpu_pct": 99})
    assert found.id == "data.no-cores" and "1 core (2 vCPUs)" in found.detail


def test_workers_that_share_one_of_many_cores_are_told_to_leave_it():
    loader = Loader(4, 32, worker_batch_ms=820, worker_cores=1)
    found = computing_loader(16, 16, loader=loader, columns={"loader_cpu_pct": 25, "loader_runqueue_pct": 75})
    assert (found.id, found.change) == ("data.no-cores", {}) and "4 workers confines them to 1 core" in found.detail
    assert "sched_setaffinity" in found.fix.splitlines()[0] and 3 < found.speedup <= 4


@pytest.mark.parametrize(("worker_cores", "is_warned"), [(1, True), (16, False), (None, False)])
def test_more_workers_come_with_a_warning_if_the_first_is_confined(worker_cores, is_warned):
    found = computing_loader(16, 16, loader=Loader(1, 32, worker_batch_ms=205, worker_cores=worker_cores))
    assert found.change["num_workers"] > 1 and ("CPU affinity" in found.fix) == is_warned


@pytest.mark.parametrize(
    "variable", ["LOCAL_WORLD_SIZE", "LOCAL_SIZE", "SLURM_NTASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE"]
)
def test_each_launcher_tells_how_many_ranks_share_the_machine(monkeypatch, variable):
    monkeypatch.setattr("os.environ", {variable: "4"})
    assert ranks._local_ranks(world_size=16) == 4


@pytest.mark.parametrize(
    ("own", "folder", "limit", "in_use"),
    [
        ("0::/job/step", "job", "memory.max", "anon"),
        ("4:memory:/job/step\n0::/", "memory/job", "memory.limit_in_bytes", "total_rss"),
        ("4:memory:/docker/on-the-host", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
    ids=["version-2", "version-1-on-a-cluster", "version-1-in-a-container"],
)
def test_a_cgroup_limits_the_memory(tmp_path, monkeypatch, own, folder, limit, in_use):
    monkeypatch.setattr(resources, "OWN_CGROUPS", tmp_path / "own")
    stat = f"cache {2**30}\n{in_use} {20 * 2**20}"
    write(tmp_path, {"own": own, f"{folder}/{limit}": 100 * 2**20, f"{folder}/memory.stat": stat})
    assert resources.free_ram_mib(tmp_path) == 80


def test_a_quota_of_version_1_is_found_in_the_jobs_own_cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "OWN_CGROUPS", tmp_path / "own")
    quota = {"cpu/cpu.cfs_quota_us": -1, "cpu/job/cpu.cfs_quota_us": 50000, "cpu/job/cpu.cfs_period_us": 100000}
    write(tmp_path, {"own": "2:cpu,cpuacct:/job", **quota})
    assert resources.Cores(tmp_path).count == 0.5


@pytest.mark.parametrize(
    ("before_pct", "clock_mhz", "verdict"),
    [(40, 210, "healthy"), (40, None, "healthy"), (40, 2805, "gpu.shared"), (90, None, "gpu.shared")],
)
def test_a_desktop_on_an_idle_card_is_no_neighbour(before_pct, clock_mhz, verdict):
    before = {"util_before_pct": before_pct, "clock_before_mhz": clock_mhz}
    assert report_of(data_ms=0.4, machine=RTX_4080, samples={"other_processes": 3}, **before).verdict == verdict


def with_a_change_of_company(step_ms, first, then, **facts):
    """The number of other processes changes half-way through the steps."""
    ends = step_ms.cumsum() / 1000
    listed = np.where(np.arange(0.1, 60, 0.1) < ends[len(ends) // 2], first, then)
    samples = {"time_s": np.arange(0.1, 60, 0.1), "other_processes": listed}
    samples = {name: values[samples["time_s"] < ends[-1]] for name, values in samples.items()}
    columns = {"compute_ms": step_ms, "host_ms": step_ms, "time_s": ends}
    return report_of(steps=len(ends), columns=columns, samples=samples, wall_s=ends[-1], **facts)


UNEVEN_MS = np.random.default_rng(0).lognormal(3, 0.6, len(STEPS))
RARE_LONG_MS = np.where(np.isin(STEPS, [30, 31, 150]), 900.0, 20.0)


@pytest.mark.parametrize(
    ("step_ms", "before_pct"),
    [(UNEVEN_MS, None), (RARE_LONG_MS, None), (60 - STEPS / 8, None), (np.where(STEPS < 200, 40.0, 20.0), 3)],
    ids=["uneven", "a-few-long-ones", "sorted-by-length", "two-lengths-beside-idle-windows"],
)
def test_a_window_that_closes_during_uneven_steps_is_no_neighbour(step_ms, before_pct):
    assert problems(with_a_change_of_company(step_ms, 3, 2, util_before_pct=before_pct)) == []


def test_a_neighbour_that_arrives_during_uneven_steps_is_measured_by_their_means():
    step_ms = UNEVEN_MS * np.where(STEPS < 200, 1, 2)
    lost_s = (step_ms[200:].sum() - step_ms[:200].sum()) / 1000
    found = finding(with_a_change_of_company(step_ms, 2, 3, util_before_pct=3), "gpu.shared")
    assert found.cost_s == pytest.approx(lost_s, rel=0.05)


@pytest.mark.parametrize(
    ("hot_mhz", "hot_from_s", "gain"),
    [(2805, 0, None), (2790, 2, None), (1400, 2, 1 / (1 - 0.5 * 0.5))],
    ids=["always-flagged-at-its-usual-clock", "as-fast-as-when-cool", "half-as-fast-for-half-of-the-fit"],
)
def test_a_clock_is_held_against_what_the_card_runs_at(hot_mhz, hot_from_s, gain):
    hot = np.arange(0.1, 4, 0.1) > hot_from_s
    report = report_of(
        machine=RTX_4080, samples={"throttle_bits": hot * HEAT, "clock_mhz": np.where(hot, hot_mhz, 2805)}
    )
    if gain is None:
        assert report.verdict == "healthy"
    else:
        found = finding(report, "gpu.throttled")
        assert found.speedup == pytest.approx(gain, rel=0.03) and found.speedup < found.speedup_limit


@pytest.mark.parametrize(
    ("util_pct", "other_processes", "verdict"), [(90, 0, "healthy"), (80, 2, "inconclusive"), (80, 0, "data.cpu-bound")]
)
def test_fastais_transforms_count_as_waiting_only_where_the_gpu_is_seen_idle(util_pct, other_processes, verdict):
    """Transforms take a fifth of each step, and the GPU's queue cannot be read, as on Windows."""
    transform = Site(phase="fetch", below=["torch.nn.functional.grid_sample"], seconds=1)
    samples = {"gpu_util_pct": util_pct, "other_processes": other_processes}
    settings = {"sites": [transform, Site(activity="sync", seconds=4)], "columns": {"loader_cpu_pct": 99}}
    report = report_of(data_ms=5, source="fastai", samples=samples, **settings)
    assert report.verdict == verdict and ids(report) == ([verdict] if verdict.startswith("data") else [])


def test_a_faster_link_gains_more_from_pinning():
    def found(generation):
        machine = Machine(cores=8, gpus=[Gpu(0, "card", 16000, pcie_generation=generation, pcie_lanes=16)])
        sites = [Site(activity="copy", seconds=21), Site(activity="sync", seconds=10)]
        loader = Loader(4, 32, batch_mib=120, batch_pinned=False)
        return finding(report_of(gpu_ms=10, host_ms=31, loader=loader, sites=sites, machine=machine), "data.transfer")

    # Pinned, 120 MiB take 10.4, 5.2 and 2.6 ms, beside the GPU's own 10.
    gains = [found(generation).speedup for generation in (3, 4, 5)]
    assert gains == pytest.approx([31 / 20.4, 31 / 15.2, 31 / 12.6], rel=0.05)


def test_a_peak_that_the_cache_never_held_again_is_not_near_the_limit():
    assert ids(report_of(peak_allocated_mib=15500.0)) == []


@pytest.mark.parametrize(
    ("workers", "batch_ms", "verdict"),
    [(4, 40, "data.slow"), (1, 20, "data.slow"), (4, None, "data.slow"), (4, 200, "data.io-bound")],
)
def test_workers_that_wait_for_the_pinning_thread_do_not_wait_for_a_disk(workers, batch_ms, verdict):
    in_a_worker = Site(phase="worker", file="data.py", line=3, function="read", seconds=5)
    loader = Loader(workers, 32, pin_memory=True, worker_batch_ms=batch_ms)
    found = report_of(data_ms=30, loader=loader, sites=[in_a_worker, Site(activity="sync", seconds=4)]).findings[0]
    assert found.id == verdict and ("pin_memory" in found.fix) == (verdict == "data.slow")
    assert (found.location is None) == (verdict == "data.slow" and batch_ms is not None)


@pytest.mark.parametrize(("cpu_pct", "verdict"), [(24, "data.slow"), (3, "data.io-bound")])
def test_where_queueing_for_a_core_is_not_counted_crowded_workers_do_not_wait_for_a_disk(cpu_pct, verdict):
    columns = {"loader_cpu_pct": cpu_pct, "loader_runqueue_pct": np.nan, "cpu_pct": np.nan}
    assert report_of(data_ms=50, loader=Loader(8, 32), cores=2, columns=columns).verdict == verdict


@pytest.mark.parametrize("source", ["lightning", "fastai", "transformers"])
def test_several_gpus_in_a_notebook_need_a_fresh_kernel(source):
    samples = {"time_s": np.repeat(np.arange(0.1, 4, 0.1), 2), "gpu": [0, 1] * 39, "gpu_util_pct": [100, 0] * 39}
    fix = finding(report_of(source=source, machine=Machine(notebook=True), samples=samples), "gpu.unused").fix
    assert "Restart the kernel" in fix and ("ddp_notebook" in fix) == (source == "lightning")


@pytest.mark.parametrize("epochs", [1, 2])
def test_persistent_workers_come_with_their_catch(epochs):
    columns = {"epoch": np.arange(200) * epochs // 200, "batch": np.arange(200) % (200 // epochs)}
    found = report_of(data_ms=100, columns=columns).findings[0]
    assert ("persistent_workers" in found.change) == ("between epochs" in found.fix) == (epochs > 1)


def test_keeping_workers_that_restart_comes_with_its_catch():
    wait_ms = np.where(np.arange(200) % 20, 0, 500)
    ends = (wait_ms + 20).cumsum() / 1000
    columns = {"epoch": np.arange(200) // 20, "batch": np.arange(200) % 20, "time_s": ends}
    columns |= {"data_ms": wait_ms, "gap_ms": wait_ms}
    report = report_of(data_ms=25, columns=columns, loader=Loader(2, 32, worker_start_ms=500))
    assert "between epochs" in finding(report, "data.worker-restart").fix


@pytest.mark.parametrize(("version", "kept"), [("4.53.3", False), ("4.54.1", False), ("4.55.0", True)])
def test_workers_are_not_kept_where_transformers_leaks_them(version, kept):
    trainer = {"source": "transformers", "machine": Machine(cores=8, versions={"transformers": version})}
    columns = {"epoch": np.arange(200) // 20, "batch": np.arange(200) % 20}
    none_yet = report_of(data_ms=100, columns=columns, **trainer).findings[0]
    wait_ms = np.where(np.arange(200) % 20, 0, 500)
    columns |= {"time_s": (wait_ms + 20).cumsum() / 1000, "data_ms": wait_ms, "gap_ms": wait_ms}
    restarts = report_of(data_ms=25, columns=columns, loader=Loader(2, 32, worker_start_ms=500), **trainer)
    assert none_yet.change["num_workers"] > 0
    for found in (none_yet, finding(restarts, "data.worker-restart")):
        assert ("persistent_workers" in found.change) == ("persistent_workers=True" in found.fix) == kept


@pytest.mark.parametrize(
    ("machine", "setting"),
    [
        (Machine(system="Linux"), "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"),
        (Machine(system="Linux", wsl=True), "export PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128"),
        (Machine(system="Windows"), '$env:PYTORCH_CUDA_ALLOC_CONF="max_split_size_mb:128"'),
    ],
)
def test_expandable_segments_are_advised_only_where_they_work(machine, setting):
    message = "CUDA out of memory. Tried to allocate 2.00 GiB. 3.00 GiB is reserved by PyTorch but unallocated"
    report = report_of(machine=machine, failure=Failure("OutOfMemoryError", message))
    assert finding(report, "memory.oom").fix.endswith(setting)


@pytest.mark.parametrize(
    ("arch", "capability", "torch_cuda", "runs"),
    [
        ("sm_80", "8.7", "13.0", False),
        ("sm_80", "8.7", "13.2", True),
        ("sm_87", "8.7", "12.6", True),
        ("sm_87", "8.9", "13.2", False),
        ("compute_80", "8.7", "12.6", True),
        ("sm_50", "5.3", "10.2", False),
        ("sm_100", "10.1", "12.8", False),
        ("sm_110", "10.1", "13.0", True),
    ],
)
def test_a_jetson_runs_only_its_own_code_and_is_sent_to_its_own_build(arch, capability, torch_cuda, runs):
    assert has_kernels([arch], capability, torch_cuda) == runs
    assert ("JetPack" in install_command(Machine(), capability)) == (capability in ("8.7", "5.3"))

"""The check before the first batch, in real fits."""

import json
import os
import sys
import warnings

import pytest
from helpers import FRAMEWORKS, GPUDIAG, diagnosed, ids

import gpu_callbacks
from gpu_callbacks import CPUFallbackError, CPUFallbackWarning, GPUDiag

CAUSES = {
    "cpu.no-gpu": {"gpus": 0},
    "cpu.no-driver": {"nvml_fail": "Init=9", "init_error": 100},
    "cpu.cpu-build": {},
    "cpu.old-driver": {"cuda": 12.2, "driver": "535.104.05"},
    "cpu.broken-driver": {"init_error": 803},
    "cpu.hidden": {"CUDA_VISIBLE_DEVICES": ""},
    "cpu.unsupported-gpu": {"cc": 6.1},
    "cpu.not-selected": {},
}


def fit_as_users_do(framework, cause=None, **arguments):
    """On the GPU if torch says that there is one. Gives the events in order, the error and the verdict."""
    import jobs
    import torch

    if framework == "lightning":
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # as importing it does
    if cause == "cpu.cpu-build":
        torch.version.cuda, torch.cuda.is_available, torch.cuda.device_count = None, lambda: False, lambda: 0
    events, error, diag = [], None, GPUDiag(**arguments)
    warnings.showwarning = lambda message, kind, *_: events.append(str(message)) if kind is CPUFallbackWarning else None
    jobs.read_remote = lambda ms: events.append("loaded")
    on_gpu = cause != "cpu.not-selected" and (framework == "lightning" or torch.cuda.is_available())
    try:
        jobs.run(
            jobs.Job(framework, "tabular", 0, samples=32, epochs=1, io_ms=1, device="cuda" if on_gpu else "cpu"), diag
        )
    except Exception as raised:
        error = type(raised)
    return events, error, diag.report.verdict


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("cause", CAUSES)
def test_each_cause_is_named_before_any_data_is_loaded(gpu, framework, cause):
    events, error, verdict = gpu(lambda: fit_as_users_do(framework, cause), **CAUSES[cause])
    assert cause in events[0] and "Fix: " in events[0]
    assert set(events[1:]) <= {"loaded"}
    assert verdict == cause
    crashes_by_itself = cause == "cpu.unsupported-gpu" or (
        framework == "lightning" and cause in ("cpu.old-driver", "cpu.broken-driver")
    )
    assert (error is not None) == crashes_by_itself


@pytest.mark.any_gpu
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_working_gpu_gives_no_warning(gpu, framework):
    events, error, _ = gpu(lambda: fit_as_users_do(framework))
    assert set(events) == {"loaded"} and error is None
    assert "GPUDiag: training on cuda:0 (" in gpu.output


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_raise_stops_the_fit_before_any_data_is_loaded(gpu, framework):
    assert gpu(lambda: fit_as_users_do(framework, on_cpu="raise"), gpus=0) == ([], CPUFallbackError, "cpu.no-gpu")


def test_ignore_drops_the_warning_and_the_finding(gpu):
    events, _, verdict = gpu(lambda: fit_as_users_do("loop", on_cpu="ignore"), gpus=0)
    assert set(events) == {"loaded"} and verdict == "inconclusive"


def test_choosing_the_cpu_where_there_is_no_gpu_is_no_fault(gpu):
    assert ids(gpu(diagnosed("lightning", "tabular", samples=32, device="cpu"), gpus=0)) == []
    assert "CPUFallbackWarning" not in gpu.output


def test_every_fit_warns_even_when_quiet(gpu):
    gpu(
        lambda: (
            [diagnosed("loop", "tabular", samples=16, device="cpu", diag={"verbose": False})() for _ in range(2)]
            and None
        ),
        gpus=0,
    )
    assert gpu.output.count("CPUFallbackWarning: [cpu.no-gpu]") == 2
    assert "GPUDiag  " not in gpu.output


def test_an_old_driver_gets_both_versions_and_both_ways_out(gpu):
    found = gpu(gpu_callbacks.check, **CAUSES["cpu.old-driver"]).findings[0]
    assert "CUDA 13.0" in found.detail and "535.104.05" in found.detail and "12.2" in found.detail
    assert "580.65.06" in found.fix and f"{sys.executable} -m pip install" in found.fix and found.fix.endswith("/cu126")


def test_a_crash_before_the_first_track_is_explained(gpu):
    def job():
        import torch

        with pytest.raises(RuntimeError, match="too old"), GPUDiag() as diag:
            torch.zeros(1, device="cuda")
        return diag.report.verdict

    assert gpu(job, **CAUSES["cpu.old-driver"]) == "cpu.old-driver"
    assert "CPUFallbackWarning" in gpu.output


def test_checking_and_cpu_fits_leave_cuda_unstarted(gpu):
    def job():
        import gpusim
        import torch

        verdicts = gpu_callbacks.check().verdict, diagnosed("loop", "tabular", samples=32, device="cpu")().verdict
        return verdicts, torch.cuda.is_initialized(), gpusim.counters()["contexts"]

    assert gpu(job) == (("healthy", "cpu.not-selected"), False, 0)


@pytest.mark.parametrize(
    ("settings", "status", "verdict"),
    [({}, 0, "healthy"), ({"nvml_fail": "Init=18", "init_error": 803}, 1, "cpu.broken-driver")],
)
def test_the_check_command(shell, on_gpu, settings, status, verdict):
    done = shell(*on_gpu, *GPUDIAG, "check", "--json", **settings)
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (status, verdict)

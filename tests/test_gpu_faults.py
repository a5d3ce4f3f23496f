"""NVML at its worst."""

import sys
import xml.etree.ElementTree as ElementTree

import pytest
from helpers import SHARED_DATA, diagnosed, finding, ids, problems, unchecked

import gpu_callbacks
from gpu_callbacks import GPUDiag

SLOW_LOADER = {"gpu_ms": 10, "io_ms": 40, "samples": 320}


@pytest.mark.parametrize(
    "settings",
    [
        {"nvml_fail": "Init=12"},
        {"nvml_fail": "UtilizationRates=3,Processes=4"},
        {"nvml_fail": "ByUUID=6"},
        {"nvml_delay_ms": 3000},
    ],
    ids=["absent", "mig", "mig-uuid", "slow"],
)
def test_without_utilisation_it_is_unknown_and_the_loader_is_still_diagnosed(gpu, settings):
    def job():
        import gpusim
        from jobs import repeats_per_ms

        repeats_per_ms("conv")  # torch asks NVML too, when it starts
        gpusim.configure(**settings)
        return diagnosed(**SLOW_LOADER)()

    report = gpu(job)
    assert (report.verdict, report.gpu_util_pct, report.device_name) == ("data.io-bound", None, "Simulated GPU")
    assert "NVML" in unchecked(report)["gpu.underused"]


def test_a_gpu_lost_midway_is_not_read_as_idle(gpu):
    def job():
        import gpusim
        import torch

        net = torch.nn.Linear(1, 1).cuda()
        with GPUDiag() as diag:
            for step in diag.track(range(100), model=net):
                torch.cuda._sleep(4 * 10**7)
                net.weight.item()
                if step == 60:
                    gpusim.configure(nvml_fail="Device=15")
        return diag.report, diag.samples

    report, samples = gpu(job)
    assert report.steps == 100 and report.gpu_util_pct > 80 and problems(report) == []
    assert samples.gpu_util_pct.tail(5).isna().all() and "NVML" in unchecked(report)["gpudiag"]


def test_a_hung_query_holds_up_neither_a_step_nor_the_end_nor_exit(shell, on_gpu):
    code = """
import gpusim, torch, gpu_callbacks
net = torch.nn.Linear(1, 1).cuda()
with gpu_callbacks.GPUDiag() as diag:
    for step in diag.track(range(60), model=net):
        gpusim.configure(nvml_delay_ms=3_600_000 * (step > 5))
        torch.cuda._sleep(10**7)
        net.weight.item()
"""
    done = shell(*on_gpu, sys.executable, "-c", code)
    assert done.returncode == 0 and "60 steps in" in done.stdout and "NVML was slow" in done.stdout


def test_in_a_container_with_reordered_cards_we_find_ourselves_and_our_card(gpu):
    def job():
        diagnosed(gpu_ms=40, samples=400)()
        return gpu_callbacks.last().report, gpu_callbacks.last().samples

    report, samples = gpu(job, gpus=3, pid_offset=7000, CUDA_VISIBLE_DEVICES="2,0")
    assert report.gpu_util_pct > 70 and "gpu.shared" not in ids(report)
    assert finding(report, "gpu.unused").evidence["idle_gpus"] == [0] and set(samples.gpu) == {0, 2}


@pytest.mark.parametrize("card", ["gtx-1070-ti", "tesla-t4", "a100-sxm4-v12", "rtx-3060-v12", "rtx-3090-v12"])
def test_the_queries_that_real_cards_refuse(gpu, card):
    if not (path := SHARED_DATA / f"devices/{card}.xml").exists():
        pytest.skip("the shared recordings are absent")
    elements = {
        "gpu_util": "UtilizationRates",
        "power_draw": "PowerUsage",
        "gpu_temp": "Temperature",
        "sm_clock": "ClockInfo",
    }
    device = ElementTree.parse(path).find("gpu")
    refused = [query for tag, query in elements.items() if device.findtext(f".//{tag}", "N/A") == "N/A"]

    def job():
        diagnosed(gpu_ms=30, samples=320)()
        return gpu_callbacks.last().report, gpu_callbacks.last().samples

    report, samples = gpu(
        job, name=device.findtext("product_name"), nvml_fail=",".join(f"{query}=3" for query in refused)
    )
    assert report.verdict == "healthy" and report.device_name == device.findtext("product_name")
    assert (report.gpu_util_pct is None) == ("UtilizationRates" in refused)
    assert samples.power_w.isna().all() == ("PowerUsage" in refused) and samples.mem_used_mib.notna().any()

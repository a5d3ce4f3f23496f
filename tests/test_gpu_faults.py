"""NVML at its worst: what is recorded. `test_replayed_findings.py` has what the rules make of it."""

import sys
import xml.etree.ElementTree as ElementTree

import pytest
from helpers import SHARED_DATA, diagnosed, unchecked

import gpu_callbacks
from gpu_callbacks import GPUDiag


def brief_fit():
    diagnosed(gpu_ms=0, samples=96)()
    return gpu_callbacks.last().report, gpu_callbacks.last().samples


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
def test_without_utilisation_it_is_unknown_and_the_report_says_why(gpu, settings):
    def job():
        import gpusim
        import torch

        torch.zeros(1, device="cuda")  # torch asks NVML too, when it starts
        gpusim.configure(**settings)
        return brief_fit()

    report, _ = gpu(job)
    assert (report.steps, report.gpu_util_pct, report.device_name) == (12, None, "Simulated GPU")
    assert "NVML" in unchecked(report)["gpu.underused"]


def test_a_gpu_that_is_lost_gives_no_further_readings(gpu):
    def job():
        import gpusim
        import torch

        with GPUDiag() as diag:
            for step in diag.track(range(10), model=torch.nn.Linear(1, 1).cuda()):
                while step == 5 and diag.samples.gpu_util_pct.isna().all():
                    pass
            gpusim.configure(nvml_fail="Device=15")
        return diag.report, diag.samples

    report, samples = gpu(job)
    assert report.steps == 10 and "NVML refused" in unchecked(report)["gpu.underused"]
    assert samples.gpu_util_pct.tail(1).isna().all()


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
    report, samples = gpu(brief_fit, gpus=3, pid_offset=7000, CUDA_VISIBLE_DEVICES="2,0")
    assert set(samples.gpu) == {0, 2} and set(samples.other_processes.dropna()) == {0}
    assert [card.gpu for card in report.gpus if card.mem_used_mib == report.mem_used_mib] == [2]


def test_throttling_and_another_processs_memory_are_recorded(gpu):
    def job():
        from jobs import neighbour

        with neighbour(mib=8000):
            return brief_fit()

    _, samples = gpu(job, throttle=0x20, pid_offset=5000)
    last = samples.iloc[-1]
    assert (last.throttle_bits, last.other_processes) == (0x20, 1) and last.other_mem_mib >= 8000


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
    name, failures = device.findtext("product_name"), ",".join(f"{query}=3" for query in refused)
    report, samples = gpu(brief_fit, name=name, nvml_fail=failures)
    assert report.device_name == name
    assert samples.gpu_util_pct.isna().all() == ("UtilizationRates" in refused)
    assert samples.power_w.isna().all() == ("PowerUsage" in refused) and samples.mem_used_mib.notna().any()

"""The instruments, from a running fit to its report. What only the rules decide is in `test_replayed_findings.py`."""

import linecache
import threading
import time

import pytest
from fits import Points, fit, network, quiet
from helpers import FRAMEWORKS, diagnosed, finding, problems
from torch.utils.data import DataLoader

import gpu_callbacks
from gpu_callbacks import GPUDiag

pytestmark = pytest.mark.timed
SHORT = {"samples": 400, "epochs": 2}


def assert_leads(report, verdict, function):
    found = report.findings[0]
    assert (report.verdict, found.severity, found.location.function) == (verdict, "problem", function)
    assert found.location.source == linecache.getline(found.location.file, found.location.line).strip()
    assert 1.2 < found.speedup <= found.speedup_limit and report.plan[0].id == verdict


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_utilisation_is_within_five_points_of_the_truth_and_both_files_keep_the_cause(gpu, framework, tmp_path):
    def job():
        import gpusim
        from jobs import repeats_per_ms

        repeats_per_ms("conv")
        before = gpusim.counters()["busy_ns"]
        settings = {"gpu_ms": 25, "io_ms": 25, "reads_loss": True, "samples": 688, "valid_samples": 64}
        report = diagnosed(framework, diag={"out": "run"}, **settings)()
        gpu_callbacks.last().to_csv("flat.csv")
        return report, (gpusim.counters()["busy_ns"] - before) / 1e7 / report.wall_s

    report, truth = gpu(job)
    assert report.wall_s > 3 and report.gpu_util_pct == pytest.approx(truth, abs=5)
    assert_leads(report, "data.io-bound", "read_remote")
    assert gpu_callbacks.load(tmp_path / "run").report == report
    flat = gpu_callbacks.load(tmp_path / "flat.csv").report
    assert (flat.findings, flat.plan) == (report.findings, report.plan) and flat.findings[0].change


@pytest.mark.any_gpu
def test_calls_that_wait_for_the_gpu_are_found(gpu):
    assert_leads(gpu(diagnosed("fastai", gpu_ms=10, syncs=5000, **SHORT)), "loop.sync", "read_back")


@pytest.mark.any_gpu
def test_a_hook_on_autograds_thread_is_found_and_numpys_tolist_is_no_sync(gpu):
    def job():
        import time

        import numpy as np
        import torch

        from gpu_callbacks.record.stacks.gil import GilWait

        # On a slow machine the sampler loses the GIL during its bookkeeping, and the hook returns meanwhile.
        note = GilWait.note
        GilWait.note = lambda *arguments: (time.sleep(0.001), note(*arguments))
        net, values = torch.nn.Linear(1, 1).cuda(), np.zeros(1_500_000)

        def watch(gradient):
            torch.cuda._sleep(10**7)
            values.tolist()

        net.weight.register_hook(watch)
        with GPUDiag() as diag:
            for x in diag.track([torch.zeros(4, 1, device="cuda")] * 40, model=net):
                net(x).sum().backward()
        return diag.report

    report = gpu(job)
    assert problems(report) == ["loop.host-code"] and report.findings[0].location.function == "watch"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_line_is_found_inside_workers(method, tmp_path):
    data = Points(200, delay_s=0.012 if method == "spawn" else 0.006)
    fit("loop", tmp_path, diag := quiet(), data, epochs=1, num_workers=1, multiprocessing_context=method)
    slow = finding(diag.report, "data.io-bound")
    assert (slow.location.source, slow.title.split()[0]) == ("time.sleep(self.delay_s)", "Training")


def test_a_call_that_lets_go_of_the_gil_is_not_blamed_for_the_line_before_it():
    import pandas as pd
    import torch

    class Rows:
        frame = pd.DataFrame({"x": 0.5, "y": 1, "name": "a"}, index=range(40_000))

        def __len__(self):
            return len(self.frame)

        def __getitem__(self, index):
            row = self.frame.iloc[index]
            return torch.tensor([row["x"]] * 4, dtype=torch.float32), index % 2

    with quiet() as diag:
        list(diag.track(DataLoader(Rows(), 256), model=network()))
    assert finding(diag.report, "data.cpu-bound").location.source == "row = self.frame.iloc[index]"


def test_workers_older_than_the_fit_are_measured_from_outside():
    loader = DataLoader(Points(240, delay_s=0.005), 8, num_workers=1, persistent_workers=True)
    next(iter(loader))
    with quiet() as diag:
        list(diag.track(loader, model=network()))
    assert finding(diag.report, "data.io-bound").location is None


def test_another_process_that_takes_the_cards_time_is_measured_before_the_fit(gpu):
    def job():
        from jobs import neighbour

        with neighbour(share=0.95):
            return diagnosed(gpu_ms=30, reads_loss=True, samples=240)()

    report = gpu(job)
    assert problems(report) == ["gpu.shared"] and report.findings[0].title.endswith("time")


def test_a_long_fit_hears_the_diagnosis_once_and_again_when_it_changes(gpu):
    def job():
        import torch

        from gpu_callbacks.live import alerts

        alerts.FIRST_ADVICE_S, alerts.STUCK_S, alerts.CHECK_EVERY_S, alerts.RECENT_STEPS = 0.7, 0.3, 0.1, 60

        def download(step):
            time.sleep(0.7 if step == 1 else 0.03 if step < 70 else 0)

        def batches():
            for step in range(180):
                yield download(step)

        net = torch.nn.Linear(1, 1).cuda()
        with GPUDiag() as diag:
            for step, _ in enumerate(diag.track(batches(), model=net)):
                torch.cuda._sleep(2 * 10**7 if step >= 70 else 1000)
                net.weight.item()

    gpu(job)
    early = gpu.output.partition("GPUDiag  ")[0]
    assert early.count("has given no batch") == 1 and "in download" in early.partition("so far")[0]
    assert early.count("data.io-bound") == 1 and early.count("healthy") == 1


def fit_with_a_slow_import_of_ours():
    import torch

    from gpu_callbacks.live import alerts

    alerts.FIRST_ADVICE_S, alerts.CHECK_EVERY_S = 0.3, 0.1
    alerts.import_module = lambda name: threading.Event().wait(0.5)
    net = torch.nn.Linear(1, 1).cuda()
    with GPUDiag() as diag:
        for _ in diag.track(range(100), model=net):
            torch.cuda._sleep(2 * 10**7)
            net.weight.item()
    return gpu_callbacks.last()._data.fits[-1].sites


def test_our_import_in_mid_fit_is_on_no_line_of_the_users(gpu):
    sites = gpu(fit_with_a_slow_import_of_ours)
    assert {site.file for site in sites if site.below and site.below[-1].endswith("import_analysis")} == {None}
    assert not [site for site in sites if site.file and site.below and site.below[-1].startswith("threading.")]


def test_our_import_in_mid_fit_is_no_problem(replayed):
    assert not problems(replayed(fit_with_a_slow_import_of_ours).report)

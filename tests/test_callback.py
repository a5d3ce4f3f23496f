"""The public surface, in real fits on the CPU."""

import copy
import gc
import io
import json
import pickle
import sys
import weakref

import pandas as pd
import pytest
from fits import EVERY_FRAMEWORK, Points, fit, network, quiet
from synthetic import report_of

import gpu_callbacks
from gpu_callbacks import GPUDiag
from gpu_callbacks.live import console

CONTRACT_COLUMNS = """fit epoch step stage timestamp time_s data_ms compute_ms other_ms batch_size device trainable_pct
gpu_util_pct mem_allocated_mib mem_reserved_mib mem_used_mib mem_total_mib cpu_pct num_workers loader_cpu_pct
loader_runqueue_pct"""


@pytest.mark.parametrize(
    "wrong",
    [
        {"out": 3},
        {"out": ""},
        {"on_cpu": "stop"},
        {"verbose": "no"},
        {"log": None},
        {"ignore": ["gpu.unsued"]},
        {"ignore": 1},
        {"interval": 0},
        {"interval": "1"},
        {"interval": float("nan")},
        {"outt": "run"},
    ],
)
def test_a_wrong_argument_is_named_at_construction(wrong):
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        GPUDiag(**wrong)


def test_importing_and_constructing_load_nothing_heavy(shell):
    heavy = "{'torch', 'fastai', 'lightning', 'pandas', 'numpy', 'pynvml', 'psutil'}"
    code = f"import sys, gpu_callbacks as g; print(g.GPUDiag().report, g.last(), {heavy} & set(sys.modules))"
    assert shell(sys.executable, "-c", code).stdout == "None None set()\n"


@pytest.mark.parametrize("framework", EVERY_FRAMEWORK)
def test_the_tables_and_the_report(framework, tmp_path):
    fit(framework, tmp_path, diag := quiet())
    steps, report = diag.steps, json.loads(json.dumps(diag.report.to_dict(), allow_nan=False))
    assert set(CONTRACT_COLUMNS.split()) <= set(steps)
    assert steps.groupby(["epoch", "stage"]).size().tolist() == [8, 2, 8, 2]
    assert set(steps.batch_size) == {8} and set(steps.trainable_pct) == {100} and set(steps.device) == {"cpu"}
    assert steps.gpu_util_pct.isna().all() and report["gpu_util_pct"] is None
    assert str(pd.to_datetime(steps.timestamp).dt.tz) == "UTC"
    assert diag.epochs.epoch.tolist() == [0, 1] and len(diag.samples)
    assert (report["steps"], report["verdict"]) == (16, "inconclusive")
    assert report["time"]["startup"] == steps.time_s[0] and report["time"]["validation"] > 0
    assert gpu_callbacks.last().report == diag.report


@pytest.mark.parametrize("framework", EVERY_FRAMEWORK)
def test_a_folder_and_a_csv_give_what_the_live_run_gave(framework, tmp_path):
    diag = quiet(out=tmp_path / "run")
    fit(framework, tmp_path, diag, epochs=1)
    fit(framework, tmp_path, diag, epochs=2)
    for folder in (tmp_path / "run", diag.save(tmp_path / "saved"), diag.save(tmp_path / "run")):
        loaded = gpu_callbacks.load(folder)
        assert loaded.reports == diag.reports and len(loaded.reports) == 2
        pd.testing.assert_frame_equal(loaded.steps, diag.steps)
    flat = gpu_callbacks.load(diag.to_csv(tmp_path / "flat.csv"))
    assert [(report.steps, report.time) for report in flat.reports] == [(one.steps, one.time) for one in diag.reports]


def test_validation_in_mid_epoch_and_leaving_a_pass_early():
    with quiet() as diag:
        for index, _ in enumerate(batches := diag.track(range(10))):
            if index == 2:
                assert list(diag.track(range(3), stage="valid")) == [0, 1, 2]
                assert diag.report.steps == 3
            if index == 5:
                break
    assert (len(batches), batches.stop) == (10, 10) and "".join(stage[0] for stage in diag.steps.stage) == "tttvvvttt"


@pytest.mark.parametrize("framework", EVERY_FRAMEWORK)
@pytest.mark.parametrize(("epochs", "steps"), [(0, 0), (1, 1)])
def test_a_fit_of_zero_or_one_step(framework, epochs, steps, tmp_path):
    fit(framework, tmp_path, diag := quiet(out=tmp_path / "run"), Points(8), epochs=epochs)
    assert (diag.report.steps, diag.report.verdict) == (steps, "inconclusive")
    assert gpu_callbacks.load(tmp_path / "run").report == diag.report


@pytest.mark.parametrize("framework", EVERY_FRAMEWORK)
def test_no_model_is_kept_alive(framework, tmp_path):
    net = weakref.ref(fit(framework, tmp_path, diag := quiet(), num_workers=1))
    gc.collect()
    gc.collect()
    assert net() is None and gpu_callbacks.last().report.steps == diag.report.steps == 16


@pytest.mark.parametrize("framework", EVERY_FRAMEWORK)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda diag: pickle.loads(pickle.dumps(diag))])
def test_a_copy_has_the_arguments_and_works(framework, duplicate, tmp_path):
    fit(framework, tmp_path, diag := quiet(out=tmp_path / "run.csv"))
    fit(framework, tmp_path, twin := duplicate(diag), epochs=1)
    assert (diag.report.steps, twin.report.steps) == (16, 8)
    assert [report.steps for report in gpu_callbacks.load(tmp_path / "run.csv").reports] == [16, 8]


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_the_report_reads_well_in_a_log_that_is_not_utf8(encoding, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(log := io.BytesIO(), encoding))
    console.show(report_of(data_ms=40), None)
    fit("loop", tmp_path, quiet())
    text = log.getvalue().decode("ascii")
    assert "x The GPU is waiting" in text and "data ####" in text and "\\u" not in text
    assert "gpu_callbacks.last()" in text.splitlines()[-1]


def test_a_report_reads_only_the_fits_that_it_needs_and_lists_them_all(monkeypatch):
    from gpu_callbacks.render import report as module

    def counting(data, report_on=module.report_on):
        fits_read.append(data.numbers)
        return report_on(data)

    fits_read, diag, net = [], quiet(), network()
    monkeypatch.setattr(module, "report_on", counting)
    for steps, frozen in ((3, False), (0, False), (5, False), (2, False), (4, True), (6, True)):
        net[0].requires_grad_(not frozen)
        with diag:
            list(diag.track(range(steps), model=net))
    report = diag.report
    monkeypatch.undo()
    assert fits_read == [[0], [1], [1, 2], [3], [3, 4], [3, 5]] and report == diag.reports[-1]
    assert [stretch.fit for stretch in report.stretches] == list(range(6))


@pytest.mark.any_gpu
def test_a_sound_fit_starts_without_pandas_and_only_the_training_thread_imports(shell, on_gpu):
    code = """
import sys, threading, torch, gpu_callbacks
from gpu_callbacks.live import alerts
importers = set()
sys.addaudithook(lambda event, _: event == "import" and importers.add(threading.current_thread().name))
alerts.FIRST_ADVICE_S, alerts.CHECK_EVERY_S, alerts.Alerts._advise = 0, 0.01, lambda self, due: advised.set()
advised = threading.Event()
with gpu_callbacks.GPUDiag() as diag:
    for step in diag.track(range(10**6), model=torch.nn.Linear(1, 1).cuda()):
        if step == 3:
            print("pandas" in sys.modules)
        if advised.wait(0.001):
            break
print(importers)
"""
    lines = shell(*on_gpu, sys.executable, "-c", code).stdout.splitlines()
    assert (lines[1], lines[-1]) == ("False", "{'MainThread'}")

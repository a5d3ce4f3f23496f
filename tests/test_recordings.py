"""The rules on fits that were recorded once on the simulator. `keep_recordings.py` renews them."""

from dataclasses import replace

import pytest
from conftest import TESTS
from helpers import finding, problems

import gpu_callbacks
from gpu_callbacks.readers.load import read
from gpu_callbacks.render.report import report_on

RECORDINGS = TESTS / "fixtures/recordings"
# The problems, a function and a part of the line of the first, and the gain that the plan was measured to give.
EXPECTED = {
    "per-anchor-loss": (["loop.host-code"], "one_by_one", "max(others)", None),
    "histogram-hooks": (["loop.host-code"], "hook", "np.histogram", 1.53),
    "balanced-sampler": (["data.cpu-bound"], "__iter__", "np.array(labels)", 1.99),
    "gpu-rows": (["data.cpu-bound"], "fit", "diag.track(", 4.82),
    "pandas-rows": (["data.cpu-bound"], "__getitem__", "table.iloc", None),
    "growing-metric": (["loop.callbacks"], "after_batch", "torch.cat", 1.87),
    "three-small-causes": (
        ["data.cpu-bound", "loop.host-code", "loop.checkpoint"],
        "__getitem__",
        "Image.open",
        1.3,
    ),
    "item-and-blocking-copy": (["loop.sync"], "fit", "loss.item()", 1.27),
    "grad-scaler": (["loop.sync"], "fit", "scaler.step", 1.31),
    "recompiles": (["loop.recompiles"], "fit", "compiled(", 1.8),
    "slow-validation-loader": (["loop.validation"], "__getitem__", "Image.open", 1.21),
    "nan-filter": (["loop.sync"], None, None, 1.27),
    "remote-shards-accumulated": (["data.io-bound"], "__getitem__", "time.sleep", 2.07),
    "frequent-saves": (["loop.checkpoint"], None, None, 2.29),
    "19-data.io-bound-fastai-conv": (["data.io-bound"], "read_remote", "time.sleep", 2.33),
    "34-loop.host-code-lightning-transformer": (["loop.host-code"], "score_on_host", "sum(", 2.55),
    "42-loop.callbacks-fastai-tabular": (["loop.callbacks"], "upload_metrics", "time.sleep", 1.89),
    "44-loop.checkpoint-fastai-conv": (["loop.checkpoint"], "save_weights", "torch.save", 1.67),
    "46-loop.validation-loop-tabular": (["loop.validation"], None, None, 3.34),
    "47-loop.anomaly-mode-loop-transformer": (["loop.anomaly-mode"], None, None, 3.61),
}


def report_of(name):
    return gpu_callbacks.load(RECORDINGS / name).report


@pytest.mark.parametrize("name", EXPECTED)
def test_the_causes_the_line_and_the_gain(name, tmp_path):
    causes, function, source, measured = EXPECTED[name]
    run = gpu_callbacks.load(RECORDINGS / name)
    report, place = run.report, run.report.findings[0].location
    assert problems(report) == [step.id for step in report.plan] == causes
    assert function is None or (place.function == function and source in place.source)
    assert measured is None or report.plan[-1].speedup == pytest.approx(measured, rel=0.2)
    flat = gpu_callbacks.load(run.to_csv(tmp_path / "flat.csv")).report
    assert (flat.findings, flat.plan) == (report.findings, report.plan)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("gpu-rows", "Do not add workers"),
        ("growing-metric", "Steps get slower"),
        ("grad-scaler", "fused=True"),
        ("item-and-blocking-copy", "non_blocking=True"),
        ("balanced-sampler", "an epoch"),
        ("pandas-rows", "to_numpy()"),
        ("nan-filter", "logging_nan_inf_filter=False"),
        ("nan-filter", 'accelerator_config={"non_blocking": True}'),
        ("remote-shards-accumulated", "dataloader_prefetch_factor=6"),
        ("frequent-saves", 'save_strategy="epoch"'),
    ],
)
def test_what_the_report_says(name, said):
    assert said in str(report_of(name))


@pytest.mark.parametrize("name", ["per-anchor-loss", "gpu-rows", "balanced-sampler"])
def test_no_setting_is_advised_that_would_harm_or_gain_nothing(name):
    assert [one.change for one in report_of(name).findings if one.severity == "problem"] == [{}]


def test_full_cores_are_not_taken_for_a_slow_disk():
    report = report_of("small-jpegs")
    assert report.verdict == "data.no-cores" and "JPEGs" in finding(report, "data.no-cores").title


def test_the_limit_of_restarts_counts_the_workers_that_a_sanity_check_starts():
    restarts = finding(report_of("29-data.worker-restart-lightning-tabular"), "data.worker-restart")
    assert restarts.speedup_limit == pytest.approx(2.24, rel=0.15)  # as measured with workers that start at once


def test_lightnings_teardown_is_not_idle_training():
    report = report_of("ok-long-teardown")
    assert report.verdict == "healthy" and report.gpu_util_pct > 80


def test_a_trainers_own_work_and_its_one_save_are_no_findings():
    assert [one.id for one in report_of("ok-language-model").findings] == ["gpu.fp32"]


def test_a_stray_sample_beside_a_trainers_wait_does_not_hide_its_cure():
    run = read(RECORDINGS / "nan-filter")
    wait = max(run.fits[0].sites, key=lambda site: site.seconds * (site.call == "if"))
    run.fits[0].sites.append(replace(wait, call="torch.isfinite", seconds=wait.seconds / 100))
    assert report_on(run).verdict == "loop.sync"

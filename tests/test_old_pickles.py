"""The fixtures were pickled by earlier releases, whose modules may since have moved."""

import pickle
import sys

import pytest
from conftest import TESTS

import gpu_callbacks


@pytest.fixture(params=["0.1", "67c0152"])
def pickles(request):
    return TESTS / f"fixtures/pickles-{request.param}"


@pytest.fixture
def loaded(pickles):
    return lambda name: pickle.loads((pickles / f"{name}.pickle").read_bytes())


def test_a_callback_keeps_its_arguments_and_works(loaded, capsys):
    with loaded("callback") as diag:
        list(diag.track(range(4)))
    assert isinstance(diag, gpu_callbacks.GPUDiag) and diag.report.steps == 4 and capsys.readouterr().out == ""
    assert (diag._settings.ignore, diag._settings.interval) == (("memory",), 0.3)


@pytest.mark.parametrize(
    ("pickles", "place", "setting"),
    [("0.1", "train.py:7", "num_workers=4"), ("67c0152", "jobs.py:60", "num_workers=3")],
    indirect=["pickles"],
)
def test_a_report_gains_the_newer_fields(loaded, place, setting):
    report = loaded("report")
    assert isinstance(report, gpu_callbacks.Report) and isinstance(report.findings[0], gpu_callbacks.Finding)
    assert report.to_dict().keys() == gpu_callbacks.Report("healthy").to_dict().keys()
    assert place in str(report) and setting in report._repr_html_()


@pytest.mark.parametrize("pickles", ["0.1"], indirect=True)
def test_a_tracked_loader_still_gives_its_batches(loaded):
    loader = loaded("tracked")
    assert (list(loader), len(loader), loader.stop) == ([0, 1, 2, 3], 4, 4)


@pytest.mark.parametrize("pickles", ["67c0152"], indirect=True)
def test_a_tuning_keeps_its_trials(loaded):
    tuning = loaded("tuning")
    assert isinstance(tuning, gpu_callbacks.Tuning) and {"present", "ceiling"} <= set(tuning.trials.kind)
    assert tuning.summary == tuning.to_dict()["summary"] and "samples/s" in str(tuning)


def test_errors(loaded):
    kinds = [gpu_callbacks.CPUFallbackError, gpu_callbacks.CPUFallbackWarning, gpu_callbacks.InputError]
    assert [type(error) for error in loaded("errors")] == kinds


def test_they_load_before_the_package_is_imported(pickles, shell):
    code = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')), 'pandas' in sys.modules)"
    assert shell(sys.executable, "-c", code, pickles / "callback.pickle").stdout == "GPUDiag False\n"

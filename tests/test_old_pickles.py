"""The fixtures were pickled by release 0.1, whose modules have since moved."""

import pickle
import sys

from conftest import TESTS

import gpu_callbacks

PICKLES = TESTS / "fixtures/pickles-0.1"


def loaded(name):
    return pickle.loads((PICKLES / f"{name}.pickle").read_bytes())


def test_a_callback_keeps_its_arguments_and_works(capsys):
    with loaded("callback") as diag:
        list(diag.track(range(4)))
    assert isinstance(diag, gpu_callbacks.GPUDiag) and diag.report.steps == 4 and capsys.readouterr().out == ""
    assert (diag._settings.ignore, diag._settings.interval) == (("memory",), 0.3)


def test_a_report_gains_the_newer_fields():
    report = loaded("report")
    assert isinstance(report, gpu_callbacks.Report) and isinstance(report.findings[0], gpu_callbacks.Finding)
    assert report.to_dict().keys() == gpu_callbacks.Report("healthy").to_dict().keys()
    assert "train.py:7" in str(report) and "num_workers=4" in report._repr_html_()


def test_errors():
    kinds = [gpu_callbacks.CPUFallbackError, gpu_callbacks.CPUFallbackWarning, gpu_callbacks.InputError]
    assert [type(error) for error in loaded("errors")] == kinds


def test_they_load_before_the_package_is_imported(shell):
    code = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')), 'pandas' in sys.modules)"
    assert shell(sys.executable, "-c", code, PICKLES / "callback.pickle").stdout == "GPUDiag False\n"

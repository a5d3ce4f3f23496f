import multiprocessing
import sys
from pathlib import Path

FRAMEWORKS = ("loop", "fastai", "lightning")
GPUDIAG = (sys.executable, "-m", "gpu_callbacks")
SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


def diagnosed(*job, diag=None, **settings):
    """A function that fits a job and gives its report, for the `gpu` fixture."""

    def fit():
        from jobs import Job, run

        from gpu_callbacks import GPUDiag

        return run(Job(*job, **settings), GPUDiag(**diag or {})).report

    return fit


def forget_imports(*packages):
    """For a forked job, so that the next import of these runs as in a new interpreter."""
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]


def end_loader_workers():
    """A loader that the garbage collector finds has lost its queues, and waits 5 s for each worker that is left."""
    for child in multiprocessing.active_children():
        if child.daemon:
            child.terminate()
            child.join()


def finding(report, name):
    found = [one for one in report.findings if one.id == name]
    assert found, f"no {name} in\n{report}"
    return found[0]


def ids(report):
    return [one.id for one in report.findings]


def problems(report):
    return [one.id for one in report.findings if one.severity == "problem"]


def unchecked(report):
    return {one.id: one.reason for one in report.not_checked}

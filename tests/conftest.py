import contextlib
import gc
import importlib.util
import logging
import os
import pickle
import platform
import re
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest
from helpers import end_loader_workers
from keep_recordings import RECORDINGS, copy_run

TESTS = Path(__file__).parent
ROOT = TESTS.parent
JOB_TIMEOUT_S = 150
os.environ.setdefault("OMP_NUM_THREADS", "1")  # idle OpenMP threads spin, on the core that another test needs


def pytest_addoption(parser):
    parser.addoption("--real-gpu", action="store_true", help="use this machine's card instead of the simulator")
    parser.addoption("--record", action="store_true", help="run the fits that tests replay, and renew their recordings")
    parser.addoption("--renew-golden", action="store_true", help="rewrite tests/golden with what is said now")


def pytest_configure(config):
    config.addinivalue_line("markers", "any_gpu: needs no setting of the simulator, so it also runs on a real card")
    config.addinivalue_line("markers", "timed: it judges a live fit's times, in a way that holds on a busy machine")
    config.addinivalue_line("markers", "gpu: set on every test that uses the simulator")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # collections would be a quarter of the time that importing the frameworks takes
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "on_gpu" in item.fixturenames:
            item.add_marker("gpu")


def runs_recorded_jobs(config):
    return config.getoption("--record") or config.getoption("--real-gpu")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    try:
        return (yield)
    finally:
        end_loader_workers()
        gc.collect()
        gc.freeze()  # otherwise each full collection walks every framework that was imported, for half a second


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and "the shared recordings are absent" not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"a skip is a failure in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def contained_faults_fail_the_test(request, caplog):
    yield
    told = [record.getMessage() for record in caplog.get_records("call") if record.name == "gpu_callbacks"]
    assert "faults" in request.fixturenames or not told


@pytest.fixture
def faults(caplog):
    """For tests that provoke a fault: gives what has been told so far."""
    return lambda: [
        r.getMessage() for r in caplog.records if r.name == "gpu_callbacks" and r.levelno >= logging.WARNING
    ]


def why_no_simulator():
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "the simulator needs Linux on x86-64"
    if not shutil.which("g++"):
        return "the simulator needs g++"
    torch = importlib.util.find_spec("torch")
    if not (torch and (Path(torch.origin).parent.parent / "nvidia/cu13/include").is_dir()):
        return "the simulator needs PyPI's CUDA 13 build of PyTorch"
    return None


@pytest.fixture(scope="session")
def on_gpu(request):
    """The words that put a command on the GPU."""
    if request.config.getoption("--real-gpu"):
        return []
    if reason := why_no_simulator():
        pytest.skip(reason)
    return [sys.executable, str(TESTS / "gpusim/run")]


def environment_for(settings):
    """`gpus=2` is GPUSIM_GPUS; a name in capitals stays as it is."""
    return {name if name.isupper() else f"GPUSIM_{name.upper()}": str(value) for name, value in settings.items()}


def child_environment(**settings):
    paths = [str(TESTS), str(ROOT / "benchmarks"), *filter(None, [os.environ.get("PYTHONPATH")])]
    inherited = {name: value for name, value in os.environ.items() if name != "PYTORCH_NVML_BASED_CUDA_CHECK"}
    return {**inherited, "PYTHONPATH": os.pathsep.join(paths), **environment_for(settings)}


@pytest.fixture(scope="session")
def gpu_server(request):
    """On the simulator where that can run, so that one server does for the jobs that need a GPU and for the rest."""
    simulated = not (request.config.getoption("--real-gpu") or why_no_simulator())
    command = [*(request.getfixturevalue("on_gpu") if simulated else ()), sys.executable, str(TESTS / "gpu_server.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=child_environment()) as server:
        yield server


@dataclass
class Gpu:
    """Call it with a function, and settings of the simulator, to get the function's result from a fresh process."""

    server: subprocess.Popen
    folder: Path
    output: str = ""
    faults: tuple = ()
    runs: int = 0

    def __call__(self, job, expect_faults=False, **settings):
        import cloudpickle

        self.runs += 1
        environment = environment_for({"state": self.folder / f"gpusim-{self.runs}", **settings})
        (self.folder / "result.pickle").unlink(missing_ok=True)
        pickle.dump((cloudpickle.dumps(job), self.folder, environment), self.server.stdin)
        self.server.stdin.flush()
        pid = int(self.server.stdout.readline())

        def end_job():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)

        timeout = threading.Timer(JOB_TIMEOUT_S, end_job)
        timeout.start()
        try:
            self.server.stdout.readline()
        finally:
            timeout.cancel()
            end_job()
        self.output = (self.folder / "output.txt").read_text(errors="replace")
        print(self.output[-4000:])
        value, error, self.faults = pickle.loads((self.folder / "result.pickle").read_bytes())
        assert error is None, error
        assert expect_faults or not self.faults
        return value


@pytest.fixture
def gpu(on_gpu, gpu_server, tmp_path):
    return Gpu(gpu_server, tmp_path)


@pytest.fixture
def forked(gpu_server, tmp_path):
    """Like `gpu`, for a job that only needs a process of its own."""
    return Gpu(gpu_server, tmp_path)


@pytest.fixture
def replayed(request, tmp_path):
    """Like `gpu`, but it gives the run of the job's callback, loaded from a recording for the present rules to judge.

    The job itself runs only with --record, which renews the recording, and on a real card.
    """
    from gpu_callbacks import last, load

    recording = RECORDINGS / re.sub(r"\W+", "-", request.node.name.removeprefix("test_")).strip("-")

    def run_of(job, **settings):
        if not runs_recorded_jobs(request.config):
            return load(recording)
        request.getfixturevalue("gpu")(lambda: (job(), last().save("run")), **settings)
        if request.config.getoption("--record"):
            copy_run(tmp_path / "run", recording)
        return load(tmp_path / "run")

    return run_of


@pytest.fixture
def shell(tmp_path):
    """Run a command in the test's folder."""

    def run(*command, timeout=JOB_TIMEOUT_S, **settings):
        done = subprocess.run(
            list(map(str, command)),
            cwd=tmp_path,
            env=child_environment(**settings),
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        print(done.stdout[-3000:], done.stderr[-3000:])
        assert not [line[:300] for line in done.stderr.splitlines() if "training is not affected" in line]
        return done

    return run

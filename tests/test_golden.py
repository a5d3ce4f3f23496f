"""What we say of every recording, trace and stored format, word for word. `pytest --renew-golden` rewrites the files.

A change that only moves code leaves them as they are. Any other shows in their diff, to be read before it is committed.
"""

import json
import re

import pytest
from built_traces import Recorder, rank_of_two, slow_loader, well_fed, with_a_metric
from conftest import TESTS
from helpers import SHARED_DATA

import gpu_callbacks

FIXTURES, GOLDEN = TESTS / "fixtures", TESTS / "golden"
STORED = [*sorted((FIXTURES / "recordings").iterdir()), *sorted(FIXTURES.glob("format-*"))]
# The recordings of real cards are not ours to commit, so their golden files name them.
SHARED = [
    f"{folder}/{path.stem}" for folder in ("traces", "nvidia-smi") for path in sorted(GOLDEN.glob(f"{folder}/*.txt"))
]


def copies_a_large_batch(trace, _):
    trace.upload(64, 8_000)
    trace.train()
    trace.item()


def replays_a_graph(trace, _):
    trace.launch(9_000, kernel=None, call="cudaGraphLaunch")
    trace.launch(1_000)
    trace.item()


BUILT_TRACES = {
    "slow-loader": lambda: [Recorder().steps(slow_loader)],
    "well-fed": lambda: [Recorder().steps(well_fed)],
    "slow-launches": lambda: [Recorder().steps(lambda trace, _: trace.train(gpu_us=20, host_us=100))],
    "large-copies": lambda: [Recorder().steps(copies_a_large_batch)],
    "metric": lambda: [Recorder().steps(with_a_metric)],
    "missing-kernels": lambda: [Recorder().steps(replays_a_graph)],
    "no-cpu-events": lambda: [Recorder().steps(slow_loader).only("kernel", "cuda_runtime")],
    "no-gpu-events": lambda: [Recorder().steps(slow_loader).only("cpu_op", "user_annotation")],
    "no-steps": lambda: [Recorder().steps(slow_loader, count=1, marked=False)],
    "long-exchanges": lambda: [rank_of_two(rank, exchange_us=5_000) for rank in (0, 1)],
    "slow-rank": lambda: [rank_of_two(0, exchange_us=5_100), rank_of_two(1, fetch_us=5_050)],
}


@pytest.fixture
def compare_with_golden(request):
    def compare(path, name):
        reports = gpu_callbacks.load(path).reports
        text = "\n\n".join(map(str, reports)) + "\n"
        values = json.dumps([report.to_dict() for report in reports], indent=1, ensure_ascii=False) + "\n"
        for file, said in ((GOLDEN / f"{name}.txt", text), (GOLDEN / f"{name}.json", values)):
            if request.config.getoption("--renew-golden"):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(said, "utf-8")
            assert said == file.read_text("utf-8")

    return compare


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.name)
def test_a_stored_run(path, compare_with_golden):
    compare_with_golden(path, path.relative_to(FIXTURES))


@pytest.mark.parametrize("name", BUILT_TRACES)
def test_a_built_trace(name, tmp_path, compare_with_golden):
    for number, trace in enumerate(BUILT_TRACES[name]()):
        trace.write(tmp_path / f"{number}.pt.trace.json")
    compare_with_golden(tmp_path, f"built-traces/{name}")


@pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="the shared recordings are absent")
@pytest.mark.parametrize("name", SHARED)
def test_a_recording_of_a_real_card(name, compare_with_golden):
    compare_with_golden(SHARED_DATA / name, name)


def test_no_message_assumes_a_profilers_words():
    jargon = re.compile(r"\b(host|launch\w*|queue\w*)\b(?![-(])(?<!accelerate launch)", re.IGNORECASE)
    said = set()
    for file in GOLDEN.rglob("*.json"):
        for report in json.loads(file.read_text("utf-8")):
            said |= {finding[part] for finding in report["findings"] for part in ("title", "detail", "fix")}
            said |= {report["summary"], *(one["reason"] for one in report["not_checked"])}
    assert len(said) > 100 and [text for text in said if jargon.search(text)] == []

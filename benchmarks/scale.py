"""Import time, background work, a million steps and 256 ranks: python benchmarks/scale.py [PART ...]"""

import copy
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import torch
from jobs import Job, run

import gpu_callbacks
from gpu_callbacks import GPUDiag

LONG_FIT_S = 240
PEAK = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]))\n"


def in_new_python(code):
    """Seconds, and the peak of resident MiB."""
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", PEAK + code], capture_output=True, text=True, check=True)
    return time.perf_counter() - began, int(done.stdout.split()[-1]) / 1024


def importing():
    def seconds(package):
        code = f"import time; began = time.perf_counter(); import {package}; print(time.perf_counter() - began)"
        return statistics.median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(15))

    print(f"import: {1000 * (ours := seconds('gpu_callbacks')):.0f} ms, {ours / seconds('pandas'):.2f} of pandas's")


def background():
    """CPU time of every thread but the training one. The steps leave the host idle, so nothing else runs."""
    net = torch.nn.Linear(1, 1).cuda()
    for out in (False, True):
        marks = []
        with tempfile.TemporaryDirectory() as folder, GPUDiag(out=folder if out else None) as diag:
            for step in diag.track(range(LONG_FIT_S * 20 + 1), model=net):
                if step % (LONG_FIT_S * 10) == 0:
                    marks.append((time.perf_counter(), time.process_time() - time.thread_time()))
                torch.cuda._sleep(5 * 10**7)
                time.sleep(0.05)
        whole, late = (100 * (marks[2][1] - mark[1]) / (marks[2][0] - mark[0]) for mark in marks[:2])
        print(
            f"background{' with out=' * out}: {whole:.2f}% of a core over {LONG_FIT_S} s, "
            f"{late:.2f}% in its second half"
        )


def empty_steps(count):
    """The callback, and when each thousandth step began."""
    net, batch, marks = torch.nn.Linear(1, 1).cuda(), [torch.zeros(4)], []
    with GPUDiag(verbose=False) as diag:
        for _ in range(count // 1000):
            marks.append(time.perf_counter())
            for _ in diag.track(batch * 1000, model=net):
                pass
    return diag, marks


def million():
    empty_steps(1000)
    tracemalloc.start()
    kept = empty_steps(100_000)
    print(f"record: {tracemalloc.get_traced_memory()[0] / len(kept[1]) / 1000:.0f} bytes a step")
    tracemalloc.stop()
    diag, marks = empty_steps(1_000_000)
    early, late = (
        statistics.median(b - a for a, b in itertools.pairwise(part)) * 1000 for part in (marks[1:21], marks[-20:])
    )
    print(f"a step's cost: {early:.1f} µs at first, {late:.1f} µs at a million ({late / early:.2f}×)")
    with tempfile.TemporaryDirectory() as folder:
        usual = run(Job(io_ms=10, samples=8000, gpu_ms=5), GPUDiag(verbose=False)).save(f"{folder}/usual")
        for name, path in (("1,000 steps", usual), ("a million steps", diag.save(f"{folder}/million"))):
            seconds, mib = in_new_python(f"from gpu_callbacks.cli import main; main(['report', {str(path)!r}])")
            floor, _ = in_new_python(f"import pandas; pandas.read_csv({str(path / 'steps.csv')!r})")
            print(
                f"gpudiag report, {name}: {seconds:.1f} s and {mib:.0f} MiB, "
                f"{seconds / floor:.1f}× the time of pandas.read_csv"
            )
        print(f"page for a million steps: {os.path.getsize(diag.to_html(Path(folder, 'page.html'))) / 1000:.0f} kB")


def ranks(world_size=256):
    """One real fit's record stands for every rank's, and goes through a real store."""
    from gpu_callbacks.record.ranks import Exchange

    diag = run(Job(samples=8000, gpu_ms=5), GPUDiag(verbose=False))
    own, store = diag._history.recordings[0], torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
    own.fit.world_size = world_size
    for rank in range(1, world_size):
        (other := copy.deepcopy(own)).fit.rank = rank
        (exchange := Exchange(store, other.fit, "fit")).announce()
        exchange.finish(other, failed=False)
    began = time.perf_counter()
    Exchange(store, own.fit, "fit").finish(own, failed=False)
    assert gpu_callbacks.last().report.ranks == len(own.other_ranks) + 1 == world_size
    print(
        f"{world_size} ranks of {own.step_count:,} steps: gathered and diagnosed in {time.perf_counter() - began:.1f} s"
    )


if __name__ == "__main__":
    for part in sys.argv[1:] or ["importing", "million", "ranks", "background"]:
        globals()[part]()

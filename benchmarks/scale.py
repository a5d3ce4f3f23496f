"""Costs that must stay flat, each as a ratio: python benchmarks/scale.py [--seconds N] [PART ...]"""

import argparse
import contextlib
import copy
import functools
import gc
import io
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
from pathlib import Path

import torch
from jobs import Job, run

import gpu_callbacks
from gpu_callbacks import GPUDiag

STEP_S = 0.05  # in the fit that measures background work
FIRST_FITS = """
import time, torch
net = torch.nn.Linear(1, 1).cuda()
began = time.perf_counter()
from gpu_callbacks import GPUDiag
for _ in range(2):
    with GPUDiag(out={out!r}, verbose=False) as diag:
        for _ in diag.track([0], model=net):
            print(time.perf_counter() - began)
    began = time.perf_counter()
"""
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


def first_fit():
    """From the import of the package to the first batch, in a new process that has torch and CUDA up."""

    def seconds(code):
        runs = [subprocess.check_output([sys.executable, "-c", code]).split() for _ in range(3)]
        return [statistics.median(map(float, column)) for column in zip(*runs, strict=True)]

    (pandas_s,) = seconds("import time, numpy; t = time.perf_counter(); import pandas; print(time.perf_counter() - t)")
    with tempfile.TemporaryDirectory() as folder:
        for name, out in (("", None), (" with out=", folder)):
            first, second = seconds(FIRST_FITS.format(out=out))
            print(
                f"first fit{name}: {1000 * first:.0f} ms late, {first / pandas_s:.2f} of importing pandas; "
                f"the second {1000 * second:.0f} ms"
            )


def batches():
    """Our work in a step, by what the batch holds. The batch is made once, so the loader costs the same."""
    kinds = {
        "a tensor": {"input_ids": torch.zeros(64, 512, dtype=torch.long)},
        "64×512 Python integers": {"input_ids": [[0] * 512 for _ in range(64)]},
        "64 images and 64 dicts": ([torch.zeros(3, 8, 8)] * 64, [{"boxes": torch.zeros(2, 4)}] * 64),
    }
    net, steps, added = torch.nn.Linear(1, 1).cuda(), 1000, {name: [] for name in kinds}
    with GPUDiag(verbose=False) as diag:
        for _, (name, batch) in itertools.product(range(15), kinds.items()):
            loader = torch.utils.data.DataLoader(range(64 * steps), 64, collate_fn=lambda _, batch=batch: batch)
            added[name].append((draining(diag.track(loader, model=net)) - draining(loader)) / steps)
    medians = {name: statistics.median(times) for name, times in added.items()}
    for name, seconds in medians.items():
        print(f"a batch of {name}: {1e6 * seconds:.1f} µs a step, {seconds / medians['a tensor']:.2f}× a tensor's")


def draining(loader):
    began = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - began


def reuse():
    """Closing a callback's 200th fit, in turns with closing the first fit of a new one."""
    net = torch.nn.Linear(1, 1).cuda()

    def closing_s(diag):
        with contextlib.redirect_stdout(io.StringIO()), diag:
            draining(diag.track([torch.zeros(4)] * 100, model=net))
            began = time.perf_counter()
        return time.perf_counter() - began

    reused = GPUDiag()
    gc.freeze()  # a full collection would strike at random
    for _ in range(199):
        closing_s(reused)
    first, late = map(
        statistics.median, zip(*[(closing_s(GPUDiag()), closing_s(reused)) for _ in range(15)], strict=True)
    )
    print(
        f"closing a fit: {1000 * first:.0f} ms for the first, {1000 * late:.0f} ms from the 200th ({late / first:.2f}×)"
    )


def our_cpu_seconds(samplers):
    """Here, of all threads but the training one and the loader's. In the workers, of our samplers."""
    feeders = [thread.native_id for thread in threading.enumerate() if thread.name == "QueueFeederThread"]
    here = time.process_time() - time.thread_time() - sum(thread_cpu_s("self", thread) for thread in feeders)
    return here, sum(thread_cpu_s(pid, thread) for pid, thread in samplers)


def thread_cpu_s(pid, thread):
    return int(Path(f"/proc/{pid}/task/{thread}/schedstat").read_text().split()[0]) / 1e9


def samplers_thread(samples):
    """Runs in a worker."""
    return os.getpid(), next(thread.native_id for thread in threading.enumerate() if thread.name == "gpudiag")


def background(seconds):
    net, steps = torch.nn.Linear(1, 1).cuda(), round(seconds / STEP_S)
    for name, saves in (("", False), (" with out=", True)):
        loader = torch.utils.data.DataLoader(range(steps + 10), num_workers=2, collate_fn=samplers_thread)
        marks, samplers = [], set()
        with tempfile.TemporaryDirectory() as folder, GPUDiag(out=folder if saves else None) as diag:
            for step, sampler in enumerate(diag.track(loader, model=net)):
                samplers.add(tuple(sampler))
                if step in (0, steps // 2, steps):
                    marks.append((time.perf_counter(), *our_cpu_seconds(samplers if step else ())))
                torch.cuda._sleep(round(STEP_S * 1e9))
                time.sleep(STEP_S)
        for span, start in ((f"over {seconds} s", marks[0]), ("in its second half", marks[1])):
            wall, here, in_workers = (end - begin for begin, end in zip(start, marks[2], strict=True))
            print(
                f"background{name} {span}: {100 * (here + in_workers) / wall:.2f}% of a core, "
                f"of which {100 * in_workers / wall:.2f} in two workers"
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default all")
    parser.add_argument("--seconds", type=int, default=240, help="the length of each of the two fits of `background`")
    options = parser.parse_args()
    parts = {part.__name__: part for part in (importing, first_fit, batches, reuse, million, ranks)}
    parts["background"] = functools.partial(background, options.seconds)
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no part {min(unknown)}: the parts are {', '.join(parts)}")
    for name in options.parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()

"""Set `tune` against a full grid search, and its advice against real fits.

The grid runs a third of a fit with each of its settings. Then whole fits are timed with the grid's best settings, with
those that `tune` advised, and with the present ones. Each job runs in a fresh process.
"""

import argparse
import contextlib
import gc
import io
import json
import logging
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean, median
from unittest import mock

import torch
from tuning_jobs import JOBS, fastai

WORKERS, PREFETCH_FACTORS = (0, 1, 2, 4, 8, 16), (2, 4)
QUICK = ("network-reads", "too-many-workers", "already-fast", "hugging-face")
REPEATS = 2  # of each whole fit that is compared with the grid's best
NEARLY_THE_BEST, SHARE_OF_THE_TIME, SPEEDUP_ERROR = 0.95, 0.25, 0.1


def grid_of(job):
    for workers, pin_memory in product(WORKERS, (False, True)):
        settings = {"num_workers": workers, "pin_memory": pin_memory}
        if job.framework is fastai:  # it has no other settings
            yield settings
        elif not workers:
            yield settings | {"persistent_workers": False}
        else:
            yield from (settings | {"persistent_workers": True, "prefetch_factor": one} for one in PREFETCH_FACTORS)


def time_a_fit(name, change, epochs):
    fit, _ = JOBS[name].build(change, epochs)
    began = time.perf_counter()
    try:
        fit()
        torch.cuda.synchronize()
    except RuntimeError as error:  # as workers raise for a dataset on the GPU
        return {"seconds": time.perf_counter() - began, "error": str(error).strip().splitlines()[-1]}
    return {"seconds": time.perf_counter() - began}


def time_tune(name):
    _, tune = JOBS[name].build({}, JOBS[name].epochs)
    began = time.perf_counter()
    tuning = tune(verbose=False)
    return {**tuning.to_dict(), "seconds": time.perf_counter() - began, "text": str(tuning)}


def in_a_fresh_process(name, function, *arguments):
    import_frameworks()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(warmed_up, name, function, *arguments).result()


def warmed_up(name, function, *arguments):
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.manual_seed(0)
    with contextlib.redirect_stdout(io.StringIO()):
        JOBS[name].warm_up()
        return function(*arguments)


class Results:
    """Those of one job, in a file. What the file holds is not measured again."""

    def __init__(self, folder, name):
        self.name, self.path = name, folder / f"{name}.json"
        self.known = json.loads(self.path.read_text()) if self.path.exists() else {}

    def measure(self, key, function, *arguments):
        if key not in self.known:
            self.known[key] = function(self.name, *arguments)
            self.path.write_text(json.dumps(self.known, indent=1))
            gc.collect()  # which ends a fit's persistent workers
        return self.known[key]

    def fit(self, change, epochs, turn=0):
        return self.measure(f"fit {turn} of {epochs} epochs with {sorted(change.items())}", time_a_fit, change, epochs)

    def fit_s(self, change, repeats):
        return fmean(self.fit(change, JOBS[self.name].epochs, turn)["seconds"] for turn in range(repeats))


def import_frameworks():
    if "transformers.trainer" not in sys.modules:
        with mock.patch("torch.cuda.is_available", lambda: False):  # importing fastai would start CUDA
            for name in (
                "fastai.basics",
                "fastai.callback.all",
                "lightning",
                "pytorch_lightning",
                "transformers.trainer",
            ):
                __import__(name)
        os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)  # set by importing Lightning
        gc.freeze()  # in a fork, a full collection copies the whole heap


def search_the_grid(results):
    """Gives the best settings, and the time that the search took. It ends where workers crash."""
    job, timed = JOBS[results.name], []
    for settings in grid_of(job):
        fit = results.fit(settings, job.epochs // 3)
        if "error" not in fit:
            timed.append((fit["seconds"], settings))
        elif settings["num_workers"]:
            break
    return min(timed, key=lambda one: one[0])[1], sum(seconds for seconds, _ in timed)


def score(results, with_grid):
    tuning = results.measure("tune", time_tune)
    advised_s = results.fit_s(tuning["change"], REPEATS if with_grid else 1)
    row = {
        "name": results.name,
        "change": tuning["change"],
        "speedup": tuning["speedup"],
        "real_speedup": results.fit_s({}, 1) / advised_s if tuning["change"] else 1.0,
        "tune_s": tuning["seconds"],
    }
    if with_grid:
        best, grid_s = search_the_grid(results)
        row |= {"grid_s": grid_s, "of_the_best": results.fit_s(best, REPEATS) / advised_s}
    return row


def line_of(row):
    text = f"{row['name']:22}{row['speedup']:8.2f}×{row['real_speedup']:7.2f}×{row['tune_s']:7.1f}s"
    if "grid_s" in row:
        text += f"{row['grid_s']:7.1f}s{row['of_the_best']:10.0%}"
    return f"{text}  {', '.join(f'{name}={value}' for name, value in row['change'].items()) or 'no change'}"


def targets(rows):
    """What was measured, and whether it meets the target."""
    advised = [row for row in rows if row["change"]]
    slower = [row["name"] for row in advised if row["real_speedup"] < 1]
    yield f"Advice that was slower: {', '.join(slower) or 'none'}, of {len(advised)}", not slower
    if errors := [abs(row["speedup"] / row["real_speedup"] - 1) for row in advised]:
        yield f"Error of speedup: median {median(errors):.1%}, worst {max(errors):.1%}", median(errors) <= SPEEDUP_ERROR
    if all("grid_s" in row for row in rows):
        shares = [row["of_the_best"] for row in rows]
        yield (
            f"Of the grid's best speed: median {median(shares):.1%}, worst {min(shares):.1%}",
            min(shares) >= NEARLY_THE_BEST,
        )
        share = sum(row["tune_s"] for row in rows) / sum(row["grid_s"] for row in rows)
        yield f"Of the grid's time, over all jobs: {share:.1%}", share <= SHARE_OF_THE_TIME


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--quick", action="store_true", help="four jobs, against real fits but no grid")
    parser.add_argument("--out", type=Path, help="keep the results here, and measure only what it lacks")
    parser.add_argument("--retune", action="store_true", help="run tune again, and keep the fits that --out holds")
    arguments = parser.parse_args()
    print(f"{'':22}{'speedup':>9}{'real':>8}{'tune':>8}" + ("" if arguments.quick else f"{'grid':>8}{'of best':>10}"))
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.out or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in arguments.only or (QUICK if arguments.quick else JOBS):
            results = Results(folder, name)
            if arguments.retune:
                results.known.pop("tune", None)
            rows.append(in_a_fresh_process(name, score, results, not arguments.quick))
            print(line_of(rows[-1]), flush=True)
    verdicts = list(targets(rows))
    for text, is_met in verdicts:
        print(f"{'met   ' if is_met else 'MISSED'} {text}")
    return 0 if all(is_met for _, is_met in verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())

"""What we say of memory, against what happens when each job is run at other batch sizes. On the simulated GPU.

For each job: its true limit is found by bisection, `largest_batch` is tried, the peak at half the limit is
predicted, and the advice is followed after running out of memory at twice and at ten times the limit.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from unittest import mock

import memory_jobs
import memory_jobs_unseen
import torch

from gpu_callbacks import GPUDiag, last
from gpu_callbacks.analysis.predict.memory import measured_demand
from gpu_callbacks.analysis.sources import evidence_of
from gpu_callbacks.readers.load import read

JOBS = {"seen": memory_jobs.JOBS, "unseen": memory_jobs_unseen.JOBS}
PRECISION = 0.03  # of the limit


def fit_here(job, folder):
    os.environ |= {"GPUSIM_MEMORY_MB": str(job.card_mib), "GPUSIM_TFLOPS": "10000", "GPUSIM_STATE": f"{folder}/gpu"}
    os.environ |= {"GPUSIM_PCIE_GENERATION": "6"}
    for stream in (1, 2):  # the frameworks and the allocator say much
        os.dup2(os.open(f"{folder}/output", os.O_WRONLY | os.O_CREAT), stream)
    with contextlib.suppress(torch.OutOfMemoryError):
        memory_jobs.train(job, GPUDiag(verbose=False))
    last().save(f"{folder}/run")
    run = read(f"{folder}/run")
    return last().report, measured_demand(evidence_of(run, run.fits[-1])), torch.cuda.max_memory_allocated() / 2**20


def fit(job, **changes):
    """The report, the demand and the true peak, from a process of its own."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(fit_here, replace(job, **changes), folder).result()


def fits(job, **changes):
    return fit(job, **changes)[0].ended_by is None


def true_limit(job, guess):
    low, high = job.batch_size, max(guess + 1, int(guess * 1.25))
    if guess_fits := fits(job, batch_size=guess):
        low = guess
        while fits(job, batch_size=high):
            low, high = high, 2 * high
    else:
        high = guess
    while high - low > max(1, PRECISION * low):
        middle = (low + high) // 2
        low, high = (middle, high) if fits(job, batch_size=middle) else (low, middle)
    return low, guess_fits


def after_running_out(job, size, limit):
    """The cause, whether the advice fits, and its share of the limit."""
    found = fit(job, batch_size=size)[0].findings[0]
    advised = found.change.get("batch_size", 0)
    return found.evidence.get("cause"), bool(advised) and fits(job, batch_size=advised, accumulation=2), advised / limit


def savings(jobs, **cure):
    """The share of the activations that a cure saves, in each job."""
    return [1 - fit(job, **cure)[0].memory["activations"] / fit(job)[0].memory["activations"] for job in jobs]


def print_savings(jobs):
    reads_tokens = [job for job in jobs if isinstance(memory_jobs.MODELS[job.model][1], int)]
    for name, shares in (
        ("Mixed precision", savings([job for job in jobs if not job.half], half=True)),
        ("Checkpointing", savings([job for job in reads_tokens if job.model != "checkpointed"], checkpointing=True)),
    ):
        low, middle, high = min(shares), statistics.median(shares), max(shares)
        print(f"{name} saves {middle:.0%} of the activations in the median, {low:.0%} to {high:.0%} in {len(shares)}.")


def score(job):
    report, demand, _ = fit(job)
    if not report.largest_batch:
        sys.exit(f"{job} has no largest_batch:\n{report}")
    limit, has_fitted = true_limit(job, report.largest_batch)
    error = demand.peak_mib(limit // 2) / fit(job, batch_size=limit // 2)[2] - 1
    failures = [after_running_out(job, factor * limit, limit) for factor in (2, 10)]
    advice = "  ".join(f"{cause}: {share:.0%}{'' if fitted else ' FAILS'}" for cause, fitted, share in failures)
    largest = f"{report.largest_batch:6} of {limit:6}{'      ' if has_fitted else ' FAILS'}"
    print(f"{job!s:44} {largest}  peak {error:+6.1%}  {advice}", flush=True)
    return report.largest_batch / limit, has_fitted, abs(error), failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="the jobs whose name holds one of these")
    parser.add_argument("--sets", nargs="+", default=list(JOBS), choices=list(JOBS))
    arguments = parser.parse_args()
    with mock.patch.object(torch.cuda, "is_available", lambda: False):  # importing fastai would start CUDA
        for name in ("fastai.callback.all", "lightning", "transformers.trainer", "gpu_callbacks.live.monitor"):
            __import__(name)
    jobs = [job for name in arguments.sets for job in JOBS[name] if any(word in str(job) for word in arguments.only)]
    scores = list(map(score, jobs))
    shares, fitted, errors, failures = zip(*scores, strict=True)
    causes, cured, advised = zip(*(one for pair in failures for one in pair), strict=True)
    print(f"largest_batch fits for {sum(fitted)} of {len(fitted)} jobs.", end=" ")
    print(f"It is {statistics.median(shares):.0%} of the limit in the median, and {min(shares):.0%} at least.")
    print(f"The peak is within 5% for {sum(error <= 0.05 for error in errors)}, and {max(errors):.1%} off at worst.")
    print(
        f"Of {len(causes)} failures, {causes.count('batch')} got their cause and {sum(cured)} a batch that fits,",
        end=" ",
    )
    print(f"at {statistics.median(advised):.0%} of the limit in the median.")
    if jobs[: len(JOBS["seen"])] == JOBS["seen"]:
        print_savings(JOBS["seen"])
    return int(not (all(fitted) and all(cured)))


if __name__ == "__main__":
    sys.exit(main())

"""Hold our utilisation and idle time against the kernels that torch.profiler records in the same fit."""

import argparse
import json
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from jobs import SHAPES, Net, repeats_per_ms
from torch.profiler import ProfilerActivity, profile, record_function

from gpu_callbacks import GPUDiag
from gpu_callbacks.analysis.ledger import idle_s
from gpu_callbacks.analysis.sources import evidence_of
from gpu_callbacks.readers.load import read

MARGIN_PCT = 10  # in points of utilisation, and of the fit's time for the idle time
SPAN = "steps after the first"
FITS = {  # the GPU's work and the loader's wait, in ms a step
    "busy": (30, 0),
    "loader-bound": (15, 30),
    "launch-bound": (0, 0),
}


@dataclass(frozen=True)
class Figures:
    """Of the steps after the first. None where it is not known."""

    seconds: float
    util_pct: float | None
    idle_s: float | None


def covered(intervals, begin, end):
    """How much of the time from `begin` to `end` lies in any interval. Kernels of several streams may overlap."""
    total, reached = 0.0, begin
    for start, stop in sorted(intervals):
        total += max(0.0, min(stop, end) - max(start, reached))
        reached = max(reached, stop)
    return total


def profilers_figures(events):
    """This does not use the package's reader of traces, so that a mistake cannot be on both sides."""
    span = next(event for event in events if (event.get("cat"), event.get("name")) == ("user_annotation", SPAN))
    kernels = [(event["ts"], event["ts"] + event["dur"]) for event in events if event.get("cat") == "kernel"]
    seconds = span["dur"] / 1e6
    if not kernels:
        return Figures(seconds, None, None)
    busy_s = covered(kernels, span["ts"], span["ts"] + span["dur"]) / 1e6
    return Figures(seconds, 100 * busy_s / seconds, seconds - busy_s)


def our_figures(folder):
    """The idle time is the sum of what the rules share out among causes."""
    run = read(folder)
    fit = evidence_of(run, run.fits[0])
    idle = idle_s(fit.ledger.entries) + sum(fit.ledger.unblocked_copy_s.values())
    return Figures(fit.steady_s, fit.steady_util_pct, idle if fit.ledger.steps_are_known else None)


def judge(ours, profilers):
    if profilers.util_pct is None:
        return "not compared"
    if ours.util_pct is None or ours.idle_s is None:
        return "UNKNOWN TO US"
    util_points = abs(ours.util_pct - profilers.util_pct)
    idle_points = 100 * abs(ours.idle_s - profilers.idle_s) / profilers.seconds
    return "agree" if max(util_points, idle_points) <= MARGIN_PCT else "DIFFER"


def measure(gpu_ms, wait_ms, seconds, folder):
    if gpu_ms:
        net = Net("tabular", max(1, round(gpu_ms * repeats_per_ms("tabular")))).cuda()
    else:
        net = torch.nn.Linear(*SHAPES["tabular"], 2).cuda()
    optimizer, x = torch.optim.SGD(net.parameters(), 0.0), torch.zeros(16, *SHAPES["tabular"], device="cuda")

    def batches():
        while True:
            if wait_ms:
                time.sleep(wait_ms / 1000)
            yield x

    def train_on(batch):
        optimizer.zero_grad()
        (loss := net(batch).sum()).backward()
        optimizer.step()
        loss.item()  # the host and the GPU then end each step together, so both sides measure the same span

    train_on(x)
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler, GPUDiag(verbose=False) as diag:
        tracked = iter(diag.track(batches(), model=net))
        train_on(next(tracked))
        with record_function(SPAN):
            end = time.perf_counter() + seconds
            while time.perf_counter() < end:
                train_on(next(tracked))
    profiler.export_chrome_trace(str(folder / "trace.json"))
    events = json.loads((folder / "trace.json").read_bytes())["traceEvents"]
    return our_figures(diag.save(folder / "run")), profilers_figures(events)


def summary(results):
    """The text and the exit status, from our figures and the profiler's for each fit."""

    def cell(value, form):
        return f"{'-' if value is None else form.format(value):>10}"

    lines = [f"{'':14}{'GPU busy':>20}{'idle time':>20}", f"{'fit':14}" + f"{'GPUDiag':>10}{'profiler':>10}" * 2]
    outcomes = {name: judge(*sides) for name, sides in results.items()}
    for name, sides in results.items():
        cells = [cell(side.util_pct, "{:.0f}%") for side in sides] + [cell(side.idle_s, "{:.2f} s") for side in sides]
        lines.append(f"{name:14}{''.join(cells)}  {outcomes[name]}")
    if "not compared" in outcomes.values():
        lines.append("Not compared: the profiler recorded no kernels, so nothing is shown about our figures.")
    if set(outcomes.values()) != {"not compared"}:
        lines.append(f"The margin is {MARGIN_PCT} points of utilisation, and {MARGIN_PCT}% of the fit for idle time.")
    return "\n".join(lines), 0 if set(outcomes.values()) <= {"agree", "not compared"} else 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4, help="the length of each fit; NVML needs 2 or more")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no NVIDIA GPU; gpudiag check says why")
    results = {}
    for name, (gpu_ms, wait_ms) in FITS.items():
        with tempfile.TemporaryDirectory() as folder:
            results[name] = measure(gpu_ms, wait_ms, options.seconds, Path(folder))
    text, status = summary(results)
    print(f"Against torch.profiler, on {torch.cuda.get_device_name()}\n{text}")
    return status


if __name__ == "__main__":
    sys.exit(main())

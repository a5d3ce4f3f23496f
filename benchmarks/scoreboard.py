"""Diagnose fits with planted faults, apply the advice, and measure what it gains.

python benchmarks/scoreboard.py [--only TEXT] [--quick] [--out FOLDER]
"""

import argparse
import contextlib
import gc
import io
import json
import logging
import statistics
import sys
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from jobs import Job, run

from gpu_callbacks import GPUDiag


@dataclass
class Case:
    verdict: str
    job: Job
    function: str | None = None  # the planted one
    cure: dict = field(default_factory=dict)  # removes the fault, for advice that is not a setting


def healthy(framework, model, **settings):
    return Case("healthy", Job(framework, model, **{"gpu_ms": 30, "samples": 640, **settings}))


def io_bound(framework, model, **settings):
    return Case("data.io-bound", Job(framework, model, **settings), "read_remote", {"io_ms": 0})


def cpu_bound(verdict, framework, model, **settings):
    return Case(verdict, Job(framework, model, **settings), "decode", {"cpu_ms": 0})


def planted(verdict, function, framework, model, fault, **settings):
    return Case(verdict, Job(framework, model, **fault, **settings), function, dict.fromkeys(fault, 0))


SMALL = {"gpu_ms": 0, "samples": 8000, "batch_size": 8}
CASES = [
    healthy("loop", "conv"),
    healthy("loop", "transformer", io_ms=15),  # the queue hides the wait
    healthy("loop", "tabular", reads_loss=True, accumulate=4),
    healthy("loop", "conv", io_ms=40, num_workers=3, persistent_workers=True, valid_samples=160),
    healthy("loop", "tabular", host_ms=10),  # and this work
    healthy("lightning", "conv", reads_loss=True, valid_samples=160),
    healthy("lightning", "transformer", cpu_ms=15, num_workers=1, iterable=True),
    healthy("lightning", "tabular", gpu_ms=90, frozen_epochs=2),
    healthy("pytorch_lightning", "conv", accumulate=2, num_workers=2, io_ms=20),
    healthy("fastai", "conv", valid_samples=160),
    healthy("fastai", "transformer", num_workers=2, io_ms=30, accumulate=2),
    healthy("fastai", "tabular", reads_loss=True),
    healthy("fastai", "conv", gpu_ms=90, frozen_epochs=2),
    io_bound("loop", "conv", io_ms=60, samples=640),
    io_bound("loop", "tabular", io_ms=12, reads_loss=True),
    io_bound("loop", "transformer", io_ms=100, num_workers=2, iterable=True, samples=640),
    io_bound("lightning", "conv", io_ms=40, valid_samples=80, samples=640),
    io_bound("lightning", "tabular", io_ms=50, num_workers=1, accumulate=4, samples=640),
    io_bound("pytorch_lightning", "transformer", io_ms=45, iterable=True, samples=640),
    io_bound("fastai", "conv", io_ms=50, valid_samples=160, samples=640),
    io_bound("fastai", "tabular", io_ms=90, num_workers=2, samples=640),
    cpu_bound("data.cpu-bound", "loop", "conv", cpu_ms=40, gpu_ms=15),
    cpu_bound("data.cpu-bound", "loop", "tabular", cpu_ms=40, gpu_ms=8, num_workers=1),
    cpu_bound("data.cpu-bound", "lightning", "transformer", cpu_ms=30, reads_loss=True, samples=640),
    cpu_bound("data.cpu-bound", "fastai", "conv", cpu_ms=20, accumulate=2),
    cpu_bound("data.no-cores", "loop", "conv", cpu_ms=35, gpu_ms=10, num_workers=4, cores=1),
    cpu_bound("data.no-cores", "lightning", "tabular", cpu_ms=60, gpu_ms=10, num_workers=2, cores=2),
    cpu_bound("data.no-cores", "fastai", "conv", cpu_ms=30, gpu_ms=12, num_workers=3, cores=1),
    planted(
        "data.worker-restart", None, "loop", "conv", {"worker_start_ms": 400}, num_workers=2, samples=240, epochs=6
    ),
    planted(
        "data.worker-restart",
        None,
        "lightning",
        "tabular",
        {"worker_start_ms": 250},
        num_workers=2,
        samples=240,
        valid_samples=48,
        epochs=5,
    ),
    planted(
        "data.worker-restart", None, "fastai", "conv", {"worker_start_ms": 400}, num_workers=1, samples=240, epochs=6
    ),
    planted("data.transfer", "copy_batch", "loop", "conv", {"wide_mib": 192}, gpu_ms=12, reads_loss=True),
    planted("data.transfer", None, "lightning", "tabular", {"wide_mib": 192}, gpu_ms=12),
    planted("loop.host-code", "score_on_host", "loop", "conv", {"host_ms": 45}, samples=640),
    planted("loop.host-code", "score_on_host", "lightning", "transformer", {"host_ms": 30}, gpu_ms=15, accumulate=2),
    planted("loop.host-code", "score_on_host", "fastai", "tabular", {"host_ms": 25}),
    planted("loop.sync", "read_back", "loop", "tabular", {"syncs": 3000}),
    planted("loop.sync", "read_back", "lightning", "conv", {"syncs": 4000}),
    planted("loop.sync", "read_back", "fastai", "conv", {"syncs": 4000}),
    planted("loop.cache-clearing", "free_memory", "loop", "conv", {"collects": True}, samples=640),
    planted("loop.cache-clearing", "free_memory", "lightning", "tabular", {"collects": True}, samples=640),
    planted("loop.callbacks", "upload_metrics", "lightning", "conv", {"callback_ms": 40}, samples=640),
    planted("loop.callbacks", "upload_metrics", "fastai", "tabular", {"callback_ms": 35}, samples=640),
    planted("loop.checkpoint", "save_weights", "loop", "transformer", {"checkpoint_ms": 20}),
    planted("loop.checkpoint", "save_weights", "fastai", "conv", {"checkpoint_ms": 15}),
    planted("loop.validation", None, "lightning", "conv", {"valid_samples": 2400}, samples=480),
    planted("loop.validation", None, "loop", "tabular", {"valid_samples": 3200}, samples=480),
    planted("loop.anomaly-mode", None, "loop", "transformer", {"anomaly": True}, gpu_ms=8, samples=640),
    planted("loop.anomaly-mode", None, "lightning", "conv", {"anomaly": True}, gpu_ms=6),
    Case("gpu.small-batches", Job("loop", "tabular", **{**SMALL, "samples": 16000})),
    Case("gpu.small-batches", Job("lightning", "tabular", **{**SMALL, "samples": 4000})),
    Case("gpu.small-batches", Job("fastai", "tabular", **{**SMALL, "samples": 4000})),
    planted("gpu.shared", None, "loop", "conv", {"neighbour_share": 0.95}, reads_loss=True),
    planted("memory.growth", None, "lightning", "conv", {"leak_mib": 16}, epochs=2),
    Case(
        "gpu.frozen-layers",
        Job("lightning", "conv", gpu_ms=36, frozen_epochs=2, io_ms=30, num_workers=1),
        "read_remote",
    ),
    Case(
        "gpu.frozen-layers",
        Job("fastai", "tabular", gpu_ms=36, frozen_epochs=2, io_ms=60, num_workers=2),
        "read_remote",
    ),
    # Two faults: the costlier is the verdict.
    io_bound("loop", "conv", io_ms=50, host_ms=15, reads_loss=True, samples=480),
    planted("loop.host-code", "score_on_host", "fastai", "conv", {"host_ms": 50}, io_ms=15, samples=480),
    cpu_bound("data.cpu-bound", "lightning", "tabular", cpu_ms=40, checkpoint_ms=15, gpu_ms=10, samples=480),
]


def diagnose(job, out=None):
    gc.collect()
    torch.cuda.empty_cache()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return run(job, GPUDiag(out=out)).report


def score(case, out):
    report = diagnose(case.job, out)
    finding = next((finding for finding in report.findings if finding.id == report.verdict), None)
    row = {
        "job": name_of(case),
        "expected": case.verdict,
        "verdict": report.verdict,
        "problems": [finding.id for finding in report.findings if finding.severity == "problem"],
        "planted": case.function,
        "function": finding.location.function if finding and finding.location else None,
        "change": finding.change if finding else {},
        "predicted": finding.speedup if finding else None,
        "measured": None,
    }
    if row["predicted"] and (remedy := row["change"] or case.cure):
        row["measured"] = round(report.wall_s / diagnose(replace(case.job, **remedy)).wall_s, 2)
    return row


def name_of(case):
    return f"{CASES.index(case):02}-{case.verdict}-{case.job.framework}-{case.job.model}"


def summarise(rows):
    faulty, sound = ([row for row in rows if (row["expected"] == "healthy") is wanted] for wanted in (False, True))
    lines = [row for row in faulty if row["function"] and row["planted"]]
    errors = [abs(row["predicted"] / row["measured"] - 1) for row in rows if row["measured"]]
    return {
        "faulty jobs": len(faulty),
        "with the exact verdict": sum(row["verdict"] == row["expected"] for row in faulty),
        "healthy jobs": len(sound),
        "with a problem": sum(bool(row["problems"]) for row in sound),
        "lines given": len(lines),
        "in the planted function": sum(row["function"] == row["planted"] for row in lines),
        "predictions": len(errors),
        "median error, %": round(100 * statistics.median(errors), 1) if errors else None,
        "within 25%": sum(error <= 0.25 for error in errors),
        "advised changes": sum(bool(row["change"] and row["measured"]) for row in rows),
        "that made a job slower": sum(bool(row["change"]) and (row["measured"] or 1) < 1 for row in rows),
    }


def meets_targets(total):
    return (
        total["with the exact verdict"] >= 0.95 * total["faulty jobs"]
        and total["in the planted function"] >= 0.9 * total["lines given"]
        and (total["median error, %"] or 0) <= 10
        and total["within 25%"] >= 0.8 * total["predictions"]
        and not (total["with a problem"] or total["that made a job slower"])
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="run the jobs whose name holds one of these")
    parser.add_argument("--quick", action="store_true", help="run every third job")
    parser.add_argument("--out", type=Path, help="a folder for the results and each job's run folder")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "pytorch_lightning"):
        __import__(name)
        logging.getLogger(name).setLevel(logging.ERROR)
    print(f"On {torch.cuda.get_device_name()}, torch {torch.__version__}")
    for framework in ("loop", "lightning", "fastai"):  # so that no job pays for imports
        diagnose(Job(framework, samples=64, epochs=1))
    rows = []
    for case in CASES[:: 3 if options.quick else 1]:
        if any(text in name_of(case) for text in options.only):
            rows.append(row := score(case, options.out and options.out / name_of(case)))
            wrong = row["verdict"] != row["expected"] or (row["expected"] == "healthy" and row["problems"])
            gains = f"predicted {row['predicted']}, measured {row['measured']}" if row["predicted"] else ""
            print(
                f"{row['job']:50} {'WRONG ' * bool(wrong)}{row['verdict']:20} "
                f"{row['function'] or '':15} {gains} {row['change'] or ''}",
                flush=True,
            )
    total = summarise(rows)
    print("\n".join(f"{name:26}{value}" for name, value in total.items()))
    if options.out:
        results = {"gpu": torch.cuda.get_device_name(), "total": total, "jobs": rows}
        (options.out / "scoreboard.json").write_text(json.dumps(results, indent=1))
    return 0 if meets_targets(total) else 1


if __name__ == "__main__":
    sys.exit(main())

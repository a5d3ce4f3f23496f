"""Small runs written down by hand, for tests of the rules."""

from dataclasses import replace

import numpy as np

from gpu_callbacks.model.facts import Cuda, Fit, Gpu, Loader, Machine, Model, Site
from gpu_callbacks.model.tables import SAMPLE_COLUMNS, STEP_COLUMNS, RunData, table
from gpu_callbacks.render.report import report_on


def steady_run(
    steps=200,
    data_ms=0.0,
    gpu_ms=20.0,
    host_ms=None,
    loader=None,
    cores=8,
    sites=(),
    columns=None,
    samples=None,
    **facts,
):
    """Every step waits for its batch, then runs on the GPU, and nothing overlaps."""
    loader, host_ms = loader or Loader(0, 32, start_method="fork"), host_ms or gpu_ms
    ends, util = np.arange(1, steps + 1) * (data_ms + host_ms) / 1000, 100 * gpu_ms / (data_ms + host_ms)
    times = {"data_ms": data_ms, "gap_ms": data_ms, "compute_ms": host_ms, "host_ms": host_ms, "other_ms": 0}
    memory = {"mem_allocated_mib": 500, "mem_reserved_mib": 900, "mem_used_mib": 1300, "mem_total_mib": 16000}
    rows = {
        "step": np.arange(steps),
        "batch": np.arange(steps),
        "time_s": ends,
        "stage": "train",
        "batch_size": loader.batch_size,
    }
    rows |= {
        **times,
        **memory,
        "gpu_util_pct": util,
        "trainable_pct": 100,
        "num_workers": loader.num_workers,
        "cpu_pct": 20,
    }
    rows |= {"loader_cpu_pct": 5, "loader_runqueue_pct": 0, "rank": facts.get("rank", 0), **(columns or {})}
    readings = {"time_s": np.arange(0.1, ends[-1], 0.1), "gpu": 0, "gpu_util_pct": util, "rank": facts.get("rank", 0)}
    readings |= {
        "mem_used_mib": 1300,
        "mem_total_mib": 16000,
        "throttle_bits": 0,
        "other_processes": 0,
        **(samples or {}),
    }
    defaults = {
        "device": "cuda:0",
        "gpu": 0,
        "callback": "a",
        "started": 1.7e9,
        "finished": True,
        "wall_s": float(ends[-1]),
        "peak_allocated_mib": 800.0,
        "machine": Machine(cores=cores, ram_free_mib=64000, gpus=[Gpu(0, "Tesla T4", 16000, "7.5", 1590)]),
        "cuda": Cuda(device_count=1),
        "model": Model(1000, "float32", 100.0, reduced_precision=True),
        "loaders": {"train": loader},
    }
    steps_table = table(STEP_COLUMNS, rows)
    sites = list(sites) or [Site(activity="launch", seconds=ends[-1] / 10), Site(activity="sync", seconds=ends[-1])]
    defaults["sites"] = sampled_throughout(sites, steps_table)
    return RunData([Fit(**{**defaults, **facts})], steps_table, table(SAMPLE_COLUMNS, readings))


def sampled_throughout(sites, steps):
    """As from a real sampler: every phase has samples, and no more of them than it lasted."""
    sites = list(sites)
    for stage, rows in steps.groupby("stage"):
        for phase, column in (("fetch", "data_ms"), ("between", "other_ms"), ("step", "host_ms")):
            measured_s = float(rows[column].sum()) / 1000
            sampled_s = sum(site.seconds for site in sites if (site.stage, site.phase) == (stage, phase))
            if measured_s and not sampled_s:
                fetching = "workers" if rows.num_workers.max() else "dataset"
                sites.append(Site(stage, phase, fetching if phase == "fetch" else "unknown", seconds=measured_s))
            elif sampled_s > measured_s > 0:
                sites = [
                    replace(site, seconds=site.seconds * measured_s / sampled_s)
                    if (site.stage, site.phase) == (stage, phase)
                    else site
                    for site in sites
                ]
    return sites


def report_of(**settings):
    return report_on(steady_run(**settings))

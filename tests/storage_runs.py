"""Small runs for the tests of storage."""

from dataclasses import replace

import numpy as np
import pandas as pd

from gpu_callbacks.model.facts import Cuda, Fit, Gpu, Loader, Machine, Site
from gpu_callbacks.model.tables import FLOAT, MAYBE_INT, SAMPLE_COLUMNS, STEP_COLUMNS, RunData, table


def make_run(steps=12, *, fit=0, rank=0, started=1.7e9, finished=True, per_epoch=4, seed=0):
    """Every column is filled, and the last step of each epoch validates."""
    random = np.random.default_rng(seed)

    def measurements(columns, rows):
        floats = {name: random.uniform(0, 100, rows).round(4) for name, kind in columns.items() if kind == FLOAT}
        whole = {name: random.integers(0, 64, rows) for name, kind in columns.items() if kind == MAYBE_INT}
        return floats | whole | {"fit": fit, "rank": rank, "time_s": ((np.arange(rows) + 1) * 0.125).round(4)}

    number = np.arange(steps)
    rows = measurements(STEP_COLUMNS, steps) | {
        "epoch": number // per_epoch,
        "step": number,
        "stage": np.where(number % per_epoch == per_epoch - 1, "valid", "train"),
        "timestamp": np.datetime_as_string(np.datetime64("2025-06-13T00:00:00.000") + number * 125, timezone="UTC"),
        "device": f"cuda:{rank}",
        "cores": 16.0,
    }
    rows["gap_ms"][::5] = np.nan
    facts = Fit(
        fit=fit,
        rank=rank,
        callback="abc",
        started=started,
        wall_s=steps * 0.125,
        finished=finished,
        device=f"cuda:{rank}",
        machine=Machine(cores=16.0, versions={"torch": "2.5.0"}, gpus=[Gpu(0, "Tesla T4", 15360.0)]),
        cuda=Cuda(device_count=1, arch_list=["sm_75"]),
        loaders={"train": Loader(num_workers=2)},
        sites=[Site(file="données.py", line=3, source='x = "a,b"\n', seconds=0.1 + 0.2)],
    )
    return RunData([facts], table(STEP_COLUMNS, rows), table(SAMPLE_COLUMNS, measurements(SAMPLE_COLUMNS, steps)))


def piece(run, start, stop=None):
    """What the callback hands its writer. The piece that reaches the end is the finished one."""
    fits = [replace(fit, finished=stop is None) for fit in run.fits]
    return RunData(fits, *(rows.iloc[start:stop].reset_index(drop=True) for rows in (run.steps, run.samples)))


def renumbered(run, number):
    fits = [replace(fit, fit=number) for fit in run.fits]
    return RunData(fits, run.steps.assign(fit=number), run.samples.assign(fit=number))


def assert_same_rows(actual, expected):
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)


def assert_same(actual, expected):
    assert actual.fits == expected.fits
    assert_same_rows(actual.steps, expected.steps)
    assert_same_rows(actual.samples, expected.samples)

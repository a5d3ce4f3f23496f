"""Tells whether a fit is one that a file already holds. Its number cannot: each file numbers its own fits."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import pandas as pd

from gpu_callbacks.model.facts import Fit
from gpu_callbacks.model.tables import RAM_COLUMNS, RunData

DIGEST_CHARS = 16  # 64 bits, which no two fits share by chance. Run folders store it, so it cannot change


class Identity(NamedTuple):
    """Of a fit on one rank. It has either the callback that recorded it, or a digest of its rows."""

    rank: int
    started: float | None
    callback: str | None
    digest: str | None

    @classmethod
    def of(cls, fit: Fit, digest: str | None = None) -> Identity:
        return cls(fit.rank, fit.started, None if digest else fit.callback, digest)


def identity_in(data: RunData, fit: Fit) -> Identity:
    """A log, a trace or a flat CSV without its details may have no start time of its own, so its rows identify it."""
    if fit.started is not None and fit.source != "nvidia-smi":
        return Identity.of(fit)
    steps, samples = data.rows(fit)
    samples = samples.drop(columns=list(RAM_COLUMNS))  # they are newer than digests that folders have stored
    hashes = (pd.util.hash_pandas_object(rows.drop(columns="fit"), index=False) for rows in (steps, samples))
    digest = hashlib.sha256(b"".join(rows.to_numpy().tobytes() for rows in hashes)).hexdigest()
    return Identity.of(fit, digest[:DIGEST_CHARS])

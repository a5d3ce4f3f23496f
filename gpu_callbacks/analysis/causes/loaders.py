"""What the rules about the training loader and the validation loader share."""

from __future__ import annotations

from gpu_callbacks.analysis.activity import Activity
from gpu_callbacks.analysis.causes.culprits import Culprit, culprits
from gpu_callbacks.analysis.evidence import Evidence
from gpu_callbacks.analysis.ledger import idle_s
from gpu_callbacks.analysis.rule import noticeable, worth_offering
from gpu_callbacks.analysis.timeline import STAGES

FETCHING = (Activity.DATASET, Activity.WORKERS)  # the dataset's work, wherever it runs


def slow_for_training(fit: Evidence) -> bool:
    """Whether the dataset's work is a cause in training, alone or with a like share in validation."""
    if not fit.loader().num_workers:
        return worth_offering(fit, fit.ledger.of(*FETCHING, stage="train"))
    train_s, valid_s = (idle_s(fit.ledger.of(*FETCHING, stage=stage)) for stage in STAGES)
    return noticeable(fit, train_s + (valid_s if train_s >= valid_s / 2 else 0))


def slow_stages(fit: Evidence) -> tuple[str, ...]:
    """The training loader, and the validation loader if the same fix has to reach it."""
    too = fit.framework.one_call_makes_both_loaders or noticeable(fit, idle_s(fit.ledger.of(*FETCHING, stage="valid")))
    return ("train", "valid") if too and len(fit.valid) and fit.loader("valid").num_workers is not None else ("train",)


def loader_culprits(fit: Evidence, causes: tuple[Activity, ...], stage: str) -> list[Culprit]:
    if Activity.WORKERS in causes and fit.loader(stage).num_workers:
        return culprits(fit, fit.in_workers(stage), "loader")
    # By host time: the part of a fetch that overlapped the GPU is only the part that came first.
    sites = [(one.site, one.idle_s if one.waiting else one.host_s) for one in fit.ledger.of(*causes, stage=stage)]
    return culprits(fit, sites, "sampler" if causes == (Activity.SAMPLER,) else "loader")

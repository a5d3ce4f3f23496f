"""What keeps the tensors that fill a card, in which stage they pile up, and how to make it let go."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpu_callbacks.analysis.causes.growth import Growth
from gpu_callbacks.analysis.evidence import Evidence
from gpu_callbacks.analysis.timeline import known
from gpu_callbacks.model.facts import Keeper
from gpu_callbacks.model.units import memory

KEEP_NO_GRAPH = "Look for tensors that outlive their step. Keep loss.item() or output.detach().cpu(), not the tensor"
MOST_NAMES = 4  # in a sentence. The cure and the evidence have all
STAGE_SHARE = 0.25  # of the growth: a smaller rise within a stage may be only that of its batches' sizes
SAME_RATE = 3  # times: where memory rises once an epoch, a few steps more or less change its rate by much
SEEN_SHARE = 0.25  # of the growth: it has at most doubled since the last search, and a name explains half of it
_IN_STAGE = {"train": " in training", "valid": " in validation", "both": " in training and validation", None: ""}
_ALL_LOGITS = ("all_preds", "evaluation_loop")  # the variable of Hugging Face's Trainer, and its function


@dataclass(frozen=True)
class Keepers:
    """Empty where no holder is certain."""

    found: list[Keeper] = field(default_factory=list)
    cures: list[str] = field(default_factory=list)

    @property
    def sentence(self) -> str:
        """With a space before it."""
        if not (names := [_called(one) for one in self.found]):
            return ""
        if len(names) > MOST_NAMES:
            names[MOST_NAMES - 1 :] = [f"{len(names) - MOST_NAMES + 1} more"]
        return f" The tensors are held by {_listed(names)}."

    @property
    def evidence(self) -> dict[str, Any]:
        return {"held_by": [one.name for one in self.found]} if self.found else {}


@dataclass(frozen=True)
class Leak:
    stage: str | None  # train, valid or both
    pace: str  # as in "30 MiB a step in training"
    keepers: Keepers

    @property
    def fix(self) -> list[str]:
        return self.keepers.cures or [KEEP_NO_GRAPH]

    @property
    def evidence(self) -> dict[str, Any]:
        return {"grows_in": self.stage, **self.keepers.evidence}


def leak_of(fit: Evidence, growth: Growth) -> Leak:
    training, validation = _rises_within_passes(fit)
    in_training = sum(training) >= STAGE_SHARE * growth.grown_mib
    # What validation frees again as it ends is no leak.
    in_validation = min(sum(validation), growth.grown_mib - sum(training)) >= STAGE_SHARE * growth.grown_mib
    stage = "both" if in_training and in_validation else "train" if in_training else "valid" if in_validation else None
    found = _found_in(fit, "train")
    if not 1 / SAME_RATE <= sum(one.mib_per_step or 0 for one in found) / growth.mib_per_step <= SAME_RATE:
        found = []  # they explain an earlier rise, such as that of a cache which has filled since
    if stage != "valid":
        return Leak(stage, f"{memory(growth.mib_per_step)} a step{_IN_STAGE[stage]}", _growing(fit, found))
    # After few epochs, only the searches within validation have a name.
    found = found or _holding(_found_in(fit, "valid"), growth.grown_mib)
    found = [one for one in found if one.kind != "library"]
    return Leak(stage, f"about {memory(_mib_per_validation(fit))} in each validation", _growing(fit, found))


def kept_in_validation(fit: Evidence, least_mib: float) -> Keepers:
    """For a fit that ran out there, if at least this much more rested between its steps than between training's."""
    allocated = fit.steps.mem_allocated_mib
    if not len(allocated) or fit.steps.stage.iloc[-1] != "valid":
        return Keepers()
    in_training = allocated[fit.steps.stage == "train"]
    grown_mib = known(allocated.iloc[-1] - (in_training if len(in_training) else allocated).min()) or 0
    return _growing(fit, _holding(_found_in(fit, "valid"), grown_mib)) if grown_mib >= least_mib else Keepers()


def left_over(fit: Evidence) -> Keepers:
    if not (found := _found_in(fit, "before")):
        return Keepers()
    cures = ["Before the next fit, let go of those that you no longer need:"]
    if any(one.kind == "traceback" for one in found):
        cures.append("1 / 0  # on its own: Python keeps only the latest error, with all its variables")
    variables = [one for one in found if one.kind not in ("output", "traceback")]
    for place in dict.fromkeys(one.place for one in variables):
        names = ", ".join(one.name for one in variables if one.place == place)
        cures.append(f"del {names}" + (f"  # in {place}" if place else ""))
    # %reset out would not do: IPython also keeps the latest results in a hidden place.
    cures += [f"%xdel _{one.name.strip('Out[]')}" for one in found if one.kind == "output"]
    return Keepers(found, [*cures, "import gc; gc.collect()"])


def _found_in(fit: Evidence, stage: str) -> list[Keeper]:
    return [one for one in fit.facts.keepers if one.stage == stage]


def _holding(found: list[Keeper], grown_mib: float) -> list[Keeper]:
    return found if sum(one.mib for one in found) >= SEEN_SHARE * grown_mib else []


def _growing(fit: Evidence, found: list[Keeper]) -> Keepers:
    cures = []
    for one in found:
        if one.kind == "metric":
            cures.append(f"Call reset() on {one.name} at the end of each epoch, after compute()")
            cures.append("If one epoch's inputs are already too many, build the metric with compute_on_cpu=True")
        elif one.kind == "graph":
            cures.append(f"Put only loss.item() or tensor.detach() into {one.name}: a tensor keeps its step's graph")
            if one.stage == "valid":
                cures.append("Validate under torch.no_grad(), which builds no graph")
        elif one.kind == "tensors":
            cures.append(f"Put only loss.item() or tensor.detach().cpu() into {one.name}, or empty it after each use")
        elif (one.name.partition(".")[0], one.place) == _ALL_LOGITS:
            cures += fit.framework.validation_memory.splitlines()[:2]
    return Keepers(found, list(dict.fromkeys(cures)))


def _called(keeper: Keeper) -> str:
    if (keeper.name.partition(".")[0], keeper.place) == _ALL_LOGITS:
        return "the predictions that Trainer gathers"
    name = keeper.name + (f" in {keeper.place}" if keeper.place else "")
    before = {"metric": "the metric ", "graph": "the autograd graph behind ", "output": "the notebook's "}
    return before.get(keeper.kind, "") + name + (f" ({memory(keeper.mib)})" if keeper.stage == "before" else "")


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _passes(fit: Evidence) -> list[tuple[str, Any]]:
    """The stage and the readings of each unbroken run of its steps, from the first that trains."""
    steps = fit.steps[(fit.steps.stage == "train").cummax()].dropna(subset="mem_allocated_mib")
    stages, allocated = steps.stage.to_numpy(), steps.mem_allocated_mib.to_numpy(float)
    starts = np.flatnonzero(stages[1:] != stages[:-1]) + 1
    return list(zip(stages[[0, *starts]], np.split(allocated, starts), strict=True))


def _rises_within_passes(fit: Evidence) -> tuple[list[float], list[float]]:
    """Twice the rise of the lowest reading from one half of a pass to the other, which a sawtooth does not change."""
    rises: dict[str, list[float]] = {"train": [], "valid": []}
    for stage, allocated in _passes(fit):
        if stage in rises and (half := len(allocated) // 2):
            rises[stage].append(len(allocated) / half * float(allocated[half:].min() - allocated[:half].min()))
    return rises["train"], rises["valid"]


def _mib_per_validation(fit: Evidence) -> float:
    floors = [allocated.min() for stage, allocated in _passes(fit) if stage == "train"]
    return float(floors[-1] - floors[0]) / max(1, len(floors) - 1)

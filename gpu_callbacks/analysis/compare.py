"""Which part of the time per sample moved between two fits, and whether that is more than noise."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd

from gpu_callbacks.analysis.diagnose import diagnose
from gpu_callbacks.analysis.timeline import ENOUGH_STEPS, Timeline, known
from gpu_callbacks.model.errors import InputError
from gpu_callbacks.model.report import TIME_PARTS
from gpu_callbacks.model.tables import FLOAT, RunData

BLOCKS = 10  # neighbouring steps are alike, so the spread is taken between long blocks of them
STANDARD_ERRORS = 3
NOISE_FLOOR_PCT = 3.0  # two runs differ by more than either shows within itself
COMMAND_NOISE_PCT, COMMAND_NOISE_S = 5.0, 0.5  # one wall time has no spread to judge by
WARM_UP_STEPS = 10
ONCE_AN_EPOCH = ("validation", "checkpoint")
LOADER_SETTINGS = ("persistent_workers", "pin_memory", "prefetch_factor", "start_method", "batch_dtype")

Unit = Literal["sample", "step", "command"]
Outcome = Literal["slower", "faster", "same", "unknown"]


@dataclass(frozen=True)
class Side:
    fit: int
    source: str
    verdict: str
    steps: int | None
    wall_s: float | None
    startup_s: float | None  # with the steps that were still warming up
    gpu_util_pct: float | None
    mem_used_mib: float | None
    ended_by: str | None


@dataclass(frozen=True)
class Change:
    """Milliseconds per unit. `change_pct` is a share of the whole time before, so the parts add up to the total."""

    before_ms: float
    after_ms: float
    change_pct: float


@dataclass(frozen=True)
class Difference:
    name: str
    before: Any
    after: Any


@dataclass(frozen=True)
class Comparison:
    before: Side
    after: Side
    outcome: Outcome = "unknown"
    unit: Unit | None = None
    total: Change | None = None
    noise_pct: float | None = None
    moved: str | None = None  # the part that explains most of a change beyond the noise
    parts: dict[str, Change] = field(default_factory=dict)
    differences: list[Difference] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # without a total, the first says why

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def regressed(self, limit_pct: float) -> bool:
        """Slower by more than both the limit and the noise."""
        if self.total is None:
            raise InputError(self.notes[0])
        return self.outcome == "slower" and self.total.change_pct > limit_pct


@dataclass(frozen=True)
class _Pace:
    """Milliseconds per unit."""

    parts: dict[str, float]
    standard_error: float

    @property
    def total(self) -> float:
        return sum(self.parts.values())


def compare(before: RunData, after: RunData, fit: int | None = None) -> Comparison:
    """Compare the same fit of two runs, by default the latest of each."""
    old, new = _timeline(before, fit, "before"), _timeline(after, fit, "after")
    warm = [_warmed_up(old), _warmed_up(new)]
    sides, differences = (_side(old, warm[0]), _side(new, warm[1])), _differences(old, new)
    if reason := _why_no_speed(old, new, "before") or _why_no_speed(new, old, "after"):
        return Comparison(*sides, differences=differences, notes=[f"speed cannot be compared: {reason}"])

    unit: Unit
    if old.fit.source == "watch":
        unit, notes = "command", ["a watched command has one wall time, which includes its start-up"]
        was, now = (_Pace({"wall": 1000 * (one.wall_s or 0)}, 0) for one in (old, new))
        noise_pct = max(COMMAND_NOISE_PCT, 100 * 1000 * COMMAND_NOISE_S / was.total)
    else:
        unit = "sample" if all(_batch_sizes(one).notna().all() for one in (old, new)) else "step"
        restarts = all(one.train["first"].any() for one in warm)
        was, now = _pace(old, warm[0], unit, restarts), _pace(new, warm[1], unit, restarts)
        error_pct = 100 * math.hypot(was.standard_error, now.standard_error) / was.total
        noise_pct, notes = max(NOISE_FLOOR_PCT, STANDARD_ERRORS * error_pct), _caveats(warm, unit)

    def change(before_ms: float, after_ms: float) -> Change:
        return Change(round(before_ms, 9), round(after_ms, 9), round(100 * (after_ms - before_ms) / was.total, 2))

    total = change(was.total, now.total)
    parts = {} if unit == "command" else {name: change(ms, now.parts[name]) for name, ms in was.parts.items()}
    outcome: Outcome = "same" if abs(total.change_pct) <= noise_pct else "slower" if total.change_pct > 0 else "faster"
    moved = max(parts, key=lambda name: parts[name].change_pct * total.change_pct, default=None)
    return Comparison(
        *sides,
        outcome,
        unit,
        total,
        round(noise_pct, 2),
        None if outcome == "same" else moved,
        parts,
        differences,
        notes,
    )


def _timeline(run: RunData, number: int | None, name: str) -> Timeline:
    try:
        return Timeline(run, run.ranks(number)[0])
    except InputError as error:
        raise InputError(f"in the run {name}, {error}") from None


def _warmed_up(fit: Timeline) -> Timeline:
    """Autotuning and compiling can outlast the first step. Early steps far slower than any later one are start-up."""
    seconds = fit.train.seconds
    count = min(WARM_UP_STEPS, len(seconds) // 4)
    early, later = seconds.iloc[:count], seconds.iloc[count:]
    slow = early.index[early > 2 * later[~fit.train["first"].iloc[count:]].quantile(0.99)]
    return Timeline(RunData([fit.fit], fit.steps.iloc[slow[-1] :], fit.all_samples), fit.fit) if len(slow) else fit


def _side(fit: Timeline, warm: Timeline) -> Side:
    report = diagnose(fit.run, fit.fit.fit)
    return Side(
        report.fit,
        report.source,
        report.verdict,
        report.steps,
        report.wall_s,
        known(warm.startup_s, 4) if len(fit.steps) else None,
        report.gpu_util_pct,
        report.mem_used_mib,
        report.ended_by,
    )


def _why_no_speed(fit: Timeline, other: Timeline, name: str) -> str | None:
    if fit.fit.source == other.fit.source == "watch":
        ran = fit.wall_s and fit.fit.finished and not fit.fit.failure
        return None if ran else f"the command {name} failed or did not finish"
    if fit.from_outside:
        kind = "a watched command" if fit.fit.source == "watch" else "an nvidia-smi log"
        both_outside = fit.fit.source == "watch" and other.from_outside
        return None if both_outside else f"the run {name} is {kind}, which has no steps"
    if not fit.has_steps or fit.steady_s <= 0:
        return f"the run {name} has fewer than {ENOUGH_STEPS} timed training steps"
    return None


def _batch_sizes(fit: Timeline) -> pd.Series[float]:
    sizes = fit.steps.batch_size[fit.steps.stage == "train"].astype(FLOAT)
    return sizes.where(sizes > 0).fillna(fit.loader().batch_size or np.nan)


def _pace(fit: Timeline, warm: Timeline, unit: Unit, with_restarts: bool) -> _Pace:
    """What happens once an epoch is shared among all of the epoch's samples, so a short run equals a long one."""
    sizes = _batch_sizes(fit) * fit.fit.world_size
    work = sizes if unit == "sample" else pd.Series(1.0, sizes.index)
    train, valid = warm.train, warm.valid
    warm_work = pd.Series(work.to_numpy()[-len(train) :], train.index)
    seconds = {name: warm.budget.time[name] or 0.0 for name in TIME_PARTS if name != "startup"}
    firsts, usual = train[train["first"]], train[~train["first"]]
    if len(usual) < ENOUGH_STEPS - 1:  # epochs of one step
        firsts, usual = train.iloc[:0], train

    # The first epoch's wait for its workers is in the start-up, so the later epochs' stands in for it.
    restarts_s = float(np.clip((firsts.waited - usual.waited.mean()).sum(), 0, seconds["data"]))
    seconds["data"] -= restarts_s
    parts = {name: part / (work if name in ONCE_AN_EPOCH else warm_work).sum() for name, part in seconds.items()}
    if with_restarts and len(firsts):
        parts["data"] += restarts_s * (1 + 1 / len(firsts)) / work.sum()

    # Costs that recur each epoch are judged against their own kind: in blocks of steps they would look like noise.
    passes = valid["first"].cumsum()
    tail_s = warm.pause_s - warm.rows.paused.sum()
    errors_s = (
        _error_of_sum(usual.seconds, warm_work[usual.index], _blocks(usual)),
        _error_of_sum(valid.seconds, 1.0, passes if passes.nunique() > 2 else _blocks(valid)),
        _error_of_sum(firsts.seconds - firsts.paused) if with_restarts and len(firsts) > 1 else 0.0,
        _error_of_sum(pd.Series([*firsts.paused, tail_s])),
    )
    return _Pace(
        {name: float(1000 * part) for name, part in parts.items()},
        float(1000 * math.hypot(*errors_s) / warm_work.sum()),
    )


def _blocks(rows: pd.DataFrame) -> pd.Series[int]:
    return pd.Series(np.arange(len(rows)) * BLOCKS // max(len(rows), 1), rows.index)


def _error_of_sum(
    seconds: pd.Series[float], work: pd.Series[float] | float = 1.0, groups: pd.Series[int] | None = None
) -> float:
    """The standard error, from how far each group is off the mean pace. A lone value may be off by half."""
    rows = pd.DataFrame({"seconds": seconds, "work": work})
    sums = rows if groups is None else rows.groupby(groups).sum()
    if len(sums) < 2:
        return float(seconds.sum()) / 2
    off_pace = sums.seconds - sums.work * sums.seconds.sum() / sums.work.sum()
    return float(off_pace.std() * math.sqrt(len(sums)))


def _caveats(fits: list[Timeline], unit: Unit) -> list[str]:
    notes = ["batch sizes are unknown, so times are per step: fair only if the size is the same"] * (unit == "step")
    if len({bool(fit.train["first"].any()) for fit in fits}) > 1:
        notes.append("one run has a single epoch, so the wait at the start of an epoch is left out of both")
    if len({fit.valid.empty for fit in fits}) > 1:
        notes.append("only one of the runs validates")
    if len({fit.fit.source == "csv" for fit in fits}) > 1:
        notes.append("a flat CSV counts callbacks and checkpoints under compute or other")
    return notes


def _settings(fit: Timeline) -> dict[str, Any]:
    facts, machine = fit.fit, fit.fit.machine
    cards = [facts.card] if facts.gpu is not None else machine.gpus if fit.from_outside else []
    settings = {
        **machine.versions,
        "framework": facts.source if facts.source in ("fastai", "lightning", "loop") else None,
        "device": facts.device,
        "gpu": ", ".join(sorted({card.name for card in cards if card.name})) or machine.versions.get("gpu"),
        "gpu_memory_mib": fit.total_mib,
        "ranks": None if fit.from_outside else facts.world_size,
        "system": machine.system,
        "architecture": machine.architecture,
        "cores": machine.cores,
        "trainable_pct": known(fit.steps.trainable_pct.max(), 2),
        **{
            f"model.{name}": getattr(facts.model, name)
            for name in ("parameters", "dtype", "reduced_precision", "threads")
        },
        "model.anomaly_mode": facts.model.anomaly_mode if facts.loaders else None,
    }
    for stage in ("train", "valid"):
        names = ("batch_size", "num_workers", *(LOADER_SETTINGS if stage in facts.loaders else ()))
        loader = fit.loader(stage)
        settings |= {f"{stage}.{name}": getattr(loader, name) for name in names}
    return settings


def _differences(old: Timeline, new: Timeline) -> list[Difference]:
    """What one run did not record is not a difference."""
    after = _settings(new)
    pairs = ((name, value, after.get(name)) for name, value in _settings(old).items())
    return [Difference(name, was, now) for name, was, now in pairs if None not in (was, now) and was != now]

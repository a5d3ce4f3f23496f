"""The training loop itself keeps the GPU waiting. No setting cures these, so each gain is the cost removed."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gpu_callbacks.analysis.activity import LAUNCHING, Activity
from gpu_callbacks.analysis.calltree import by_idle_time, hottest_library, locate
from gpu_callbacks.analysis.causes.culprits import Culprit, culprits, how_often, mostly_per_epoch, slowing_down
from gpu_callbacks.analysis.corrections import is_a_pause_of_our_own, looped_share
from gpu_callbacks.analysis.evidence import Evidence
from gpu_callbacks.analysis.ledger import Entry, host_s, idle_s
from gpu_callbacks.analysis.predict import fixes
from gpu_callbacks.analysis.predict.calibration import cause_of
from gpu_callbacks.analysis.predict.plan import Offer
from gpu_callbacks.analysis.predict.workload import Fix
from gpu_callbacks.analysis.rule import (
    mostly_rollouts,
    need_idle_steps,
    need_stacks,
    noticeable,
    per_step_ms,
    rule,
    share_pct,
    waiter,
    worth_offering,
)
from gpu_callbacks.analysis.timeline import known
from gpu_callbacks.model.packages import INSTALLED_PREFIX, is_installed, is_users_code
from gpu_callbacks.model.report import Finding, Location, file_name

MOST_STEPS = 0.6  # work that was seen in more of the steps is not in every second one only
MOST_EPOCHS_UNSAVED = 10  # advice to save less often must not put more of a long fit at risk
_IN_ROLLOUTS = (
    "Step slow environments in parallel processes, as gymnasium's AsyncVectorEnv and stable-baselines3's "
    "SubprocVecEnv do. Quick ones get slower that way, so time both"
)


def _worth_a_fix(fit: Evidence, cause: Activity) -> list[Entry]:
    """The entries of this cause, or none if they cost too little. Idle time between steps is known without NVML."""
    need_stacks(fit)
    entries = fit.ledger.of(cause)
    if not noticeable(fit, idle_s(entries)):
        need_idle_steps(fit)
    return entries if worth_offering(fit, entries) else []


def _offer(fit: Evidence, name: str, entries: list[Entry], title: str, fix: list[str], **evidence: Any) -> Offer:
    sites, cost_s = by_idle_time(entries), idle_s(entries)
    location, library = locate(sites), hottest_library(sites)
    sentences = [f"It costs {how_often(fit, entries)}, {share_pct(fit, cost_s):.0f}% of the fit."]
    if cost_s < host_s(one for one in entries if not one.waiting) / 4:
        sentences = [
            f"It runs for {share_pct(fit, host_s(entries)):.0f}% of the fit, mostly while the GPU is still busy."
        ]
    if library and not location:
        sentences.append(f"It is in {library}.")
    working = fit.train.seconds - fit.train.waited
    if slowing := not mostly_per_epoch(entries) and slowing_down(fit, working, fit.train.waited, cost_s):
        sentences.append(slowing)
    evidence |= {"cost_ms": per_step_ms(fit, cost_s), "share_pct": share_pct(fit, cost_s), "library": library}
    evidence |= {"per_epoch": mostly_per_epoch(entries), "steps_get_slower": bool(slowing)}
    finding = Finding(
        name, title, " ".join(sentences), "\n".join(fix), evidence=evidence, location=location, cost_s=cost_s
    )
    causes = {cause_of(entry) for entry in entries}
    cure, at_best = fixes.without(*causes), fixes.at_no_cost(*causes)
    # A loop of operations has kernels of its own: at most, its share of the launches.
    if looping_s := host_s(one for one in entries if one.is_looped_operation):
        share = looping_s / (looping_s + host_s(fit.ledger.of(*LAUNCHING)))
        quicker_census = fixes.sooner_by(share * _census_s(fit))
        cure = fixes.together(fixes.without_a_loop(*causes, share=share), quicker_census)
        at_best = fixes.together(at_best, fixes.with_gpu_time(1 - share))
    if any(cause_of(wait) in causes for wait in fit.ledger.waits()) and not fit.framework.reads_back_every_step:
        at_best = fixes.together(at_best, fixes.without_waits(fit.workload.train.serial - {Activity.COPY}))
    sooner = fixes.sooner_by(_in_the_first_step_s(fit, entries))
    return Offer(finding, fixes.together(cure, sooner), fixes.together(at_best, sooner))


def _census_s(fit: Evidence) -> float:
    """Our own count of a step's operations and memory, which takes as long as there are operations."""
    return idle_s(one for one in fit.ledger.entries if one.once and is_a_pause_of_our_own(one))


def _in_the_first_step_s(fit: Evidence, entries: list[Entry]) -> float:
    """That step is start-up, and has no samples. But work that comes at steps 10, 20 and 30 also came at step 0."""
    largest = max(entries, key=lambda one: one.idle_s)
    if largest.phase != "step" or largest.cause is Activity.COMPILE:  # the first compilation stays
        return 0.0
    if (site := largest.site).first_step is None or site.last_step is None or site.steps < 2:
        return 0.0
    first_row, period = fit.startup_steps - 1, (site.last_step - site.first_step) / (site.steps - 1)
    is_in_every_step = site.steps > MOST_STEPS * len(fit.train)  # samples miss some, and may miss the first few
    if not is_in_every_step and round(site.first_step - period) != first_row:
        return 0.0
    each_s = idle_s(entries) / (len(fit.train) if is_in_every_step else site.steps)
    return min(each_s, (known(fit.steps.host_ms.iloc[first_row]) or 0) / 1000)


def _at_best_also(offer: Offer, fix: Fix) -> Offer:
    return replace(offer, at_best=fixes.together(*filter(None, (offer.at_best, fix))))


def _led_by(offer: Offer, culprit: Culprit) -> Offer:
    """With the line of the work that the title names."""
    evidence = {**offer.finding.evidence, "work": culprit.remedy.name if culprit.remedy else None}
    return replace(offer, finding=replace(offer.finding, location=culprit.location, evidence=evidence))


@rule("loop.host-code")
def host_code_in_the_loop(fit: Evidence) -> Offer | None:
    if not (entries := _worth_a_fix(fit, Activity.HOST_CODE)):
        return None
    leading, *others = culprits(fit, by_idle_time(entries), "loop")
    if (
        looped_share(fit)
        and not leading.remedy
        and 2 * host_s(one for one in entries if one.in_data_loop) > host_s(entries)
    ):
        return _loop_over_the_batch(fit, entries)
    work, cure = "Python or CPU work in the loop", fit.framework.host_code_cure
    if mostly_rollouts(fit, entries):
        work, cure = "Python or CPU work in the rollouts", _IN_ROLLOUTS
    elif in_a_library := _cure_in_a_library(leading.location):
        cure = in_a_library
    elif mostly_per_epoch(entries):
        work, cure = "Python or CPU work between epochs", "Do it every few epochs only, or make it cheaper"
    work = leading.remedy.work if leading.remedy else work
    fix = (leading.cure or [cure]) + [line for other in others for line in other.also("other work")]
    return _led_by(_offer(fit, "loop.host-code", entries, f"{waiter(fit)} is waiting for {work}", fix), leading)


def _cure_in_a_library(location: Location | None) -> str | None:
    """Nobody edits an installed package."""
    if not (location and is_installed(location.file)):
        return None
    package = file_name(location.file).partition("/")[0]
    return f"See whether {package} has a setting that does this less often, or leaves it out"


def _loop_over_the_batch(fit: Evidence, entries: list[Entry]) -> Offer:
    counted, line = fit.facts.counted_steps[-1], fit.facts.census and fit.facts.census.line_with_most_blocks
    rows = (counted.batch_size or 0) // counted.slices
    fix = "Do it for the whole batch in one call" + (", or make the slices larger" if rows > 1 else "")
    title = f"{waiter(fit)} is waiting for a Python loop over the batch"
    offer = _offer(
        fit,
        "loop.host-code",
        entries,
        title,
        [f"{fix}. A larger batch only makes the loop longer"],
        slices=counted.slices,
    )
    each = f"each of {counted.slices} slices of {rows} samples" if rows > 1 else "each sample"
    place = ""
    if line and not is_users_code(line.file):
        within_its_package = INSTALLED_PREFIX.sub("", line.file.replace("\\", "/"))
        place = f", most of them at {within_its_package}:{line.line}"
    detail = f"{offer.finding.detail} The same operations run again for {each}{place}."
    return replace(offer, finding=replace(offer.finding, detail=detail))


@rule("loop.callbacks")
def slow_callbacks(fit: Evidence) -> Offer | None:
    by_name: dict[str, list[Entry]] = {}
    for entry in _worth_a_fix(fit, Activity.CALLBACK):
        by_name.setdefault(entry.site.callback or "", []).append(entry)
    names = [name for name in by_name if worth_offering(fit, by_name[name])]
    if not names:
        return None
    name, *others = sorted(names, key=lambda name: -idle_s(by_name[name]))
    leading = culprits(fit, by_idle_time(by_name[name]), "loop")[0]
    title = f"{name} slows the loop down" + (f", with {leading.remedy.work}" if leading.remedy else "")
    fix = _callback_cure(fit, name, by_name[name])
    for other in others:
        fix += [f"{other} also costs {how_often(fit, by_name[other])}", *_callback_cure(fit, other, by_name[other])]
    entries = [entry for one in names for entry in by_name[one]]
    return _led_by(_offer(fit, "loop.callbacks", entries, title, fix, callback=name), leading)


def _callback_cure(fit: Evidence, name: str, entries: list[Entry]) -> list[str]:
    for ending, cure in fit.framework.callback_cures.items():
        if name.endswith(ending):
            return cure.format(package=fit.framework.package).splitlines()
    own = culprits(fit, by_idle_time(entries), "loop")[0].cure
    return own or [f"If {name} only reports, run it less often. If training needs it, make that work cheaper"]


@rule("loop.cache-clearing")
def caches_cleared_in_the_loop(fit: Evidence) -> Offer | None:
    if not (entries := _worth_a_fix(fit, Activity.CACHE)):
        return None
    location = locate(by_idle_time(entries))
    fix = [_cure_in_a_library(location) or "Remove the call: PyTorch reuses freed memory by itself"]
    if fit.framework.no_cache_clearing and not location:
        fix = [fit.framework.no_cache_clearing]
    offer = _offer(fit, "loop.cache-clearing", entries, "gc.collect() or empty_cache() runs in the loop", fix)
    # After the cache is emptied, launches and copies have to get their memory from the driver again.
    return _at_best_also(offer, fixes.at_no_cost(Activity.COPY, *LAUNCHING))


@rule("loop.checkpoint")
def frequent_checkpoints(fit: Evidence) -> Offer | None:
    if not (entries := _worth_a_fix(fit, Activity.CHECKPOINT)):
        return None
    title = f"{waiter(fit)} is waiting for checkpoints to be saved"
    offer = _offer(fit, "loop.checkpoint", entries, title, _fewer_saves(fit, entries).splitlines())
    last_save_s = idle_s(one for one in fit.ledger.entries if one.once and one.cause is Activity.CHECKPOINT)
    return _at_best_also(offer, fixes.sooner_by(last_save_s))


def _fewer_saves(fit: Evidence, entries: list[Entry]) -> str:
    """However short the fit, it must still end with a checkpoint."""
    framework, epochs = fit.framework, min(max(2, fit.epochs), MOST_EPOCHS_UNSAVED)
    if mostly_per_epoch(entries):
        template, plain = framework.save_every_n_epochs, f"Save every {epochs} epochs, and after the last one"
    else:
        template, plain = framework.save_each_epoch, "Save once an epoch or every 15 minutes, and after the last step"
    by_the_framework = idle_s(one for one in entries if one.site.callback == framework.checkpoint_callback)
    if template and by_the_framework > idle_s(entries) / 2:
        return template.format(package=framework.package, epochs=epochs)
    return f"{plain}. To keep the best one, save only when the score improves"


@rule("loop.recompiles")
def compiles_again(fit: Evidence) -> Offer | None:
    if not (entries := _worth_a_fix(fit, Activity.COMPILE)):
        return None
    drop_last = fit.framework.spelled({"drop_last": True})
    fix = [
        f"Give the model one shape: pad to a fixed length, and leave out a short last batch with {drop_last}",
        "Or compile for any shape: model = torch.compile(model, dynamic=True)",
        "To see what sets each one off, run with TORCH_LOGS=recompiles",
    ]
    offer = _offer(fit, "loop.recompiles", entries, "torch.compile compiles again after start-up", fix)
    detail = f"That takes {idle_s(entries):.1f} s, {share_pct(fit, idle_s(entries)):.0f}% of the fit."
    return replace(offer, finding=replace(offer.finding, detail=detail))


@rule("loop.anomaly-mode")
def anomaly_detection_left_on(fit: Evidence) -> Offer | None:
    need_stacks(fit)
    if not (fit.facts.model.anomaly_mode and (entries := _worth_a_fix(fit, Activity.ANOMALY))):
        return None
    by_hand = "Remove torch.autograd.set_detect_anomaly(True) or detect_anomaly(): they are for debugging"
    fix = list(filter(None, [fit.framework.no_anomaly_mode, by_hand]))
    offer = _offer(fit, "loop.anomaly-mode", entries, "Autograd anomaly detection is on", fix)
    # The sampled lines are the model's operations, not the line that turned it on. Its checks run in them too.
    at_best = fixes.at_no_cost(Activity.ANOMALY, Activity.SYNC, *LAUNCHING)
    return replace(offer, finding=replace(offer.finding, location=None), at_best=at_best)

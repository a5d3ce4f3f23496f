"""Run every rule on a fit, make the plan, and put the findings in order."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from gpu_callbacks.analysis import rules  # noqa: F401 (importing the rules registers them)
from gpu_callbacks.analysis.accounts import idle_in_steps_s, idle_lines, memory_parts, rollouts_s, time_parts, updates
from gpu_callbacks.analysis.across_ranks import missing_ranks, with_other_ranks
from gpu_callbacks.analysis.advice.edits.wording import in_own_words
from gpu_callbacks.analysis.busy import on_frozen_layers, on_normal_speed, speed_figures
from gpu_callbacks.analysis.causes.growth import growth_of
from gpu_callbacks.analysis.evidence import Evidence
from gpu_callbacks.analysis.precedence import can_be_the_verdict, in_order, is_explained_by_any, without_the_explained
from gpu_callbacks.analysis.predict.fixes import sooner_by
from gpu_callbacks.analysis.predict.memory import batch_size_of, largest_batch
from gpu_callbacks.analysis.predict.plan import Offer, Plan, fixes_of, gain, steady_gain, worth_doing
from gpu_callbacks.analysis.predict.workload import Fix, Workload
from gpu_callbacks.analysis.rule import BUSY_PCT, HEALTHY_GAIN, apply_rules, place_among_rules
from gpu_callbacks.analysis.sources import evidence_of
from gpu_callbacks.analysis.timeline import known
from gpu_callbacks.analysis.verdict import without_findings
from gpu_callbacks.model.ids import FAMILIES, matches
from gpu_callbacks.model.report import Diagnosis, Finding, GpuUse, NotChecked, PlanStep
from gpu_callbacks.model.tables import RunData
from gpu_callbacks.model.units import times

WORTH_A_NOTE = 1.1  # a plan that gains this much is shown even in a healthy report
BUSY_THREADS_PCT = 20  # other Python threads that compute this much slow the training thread down


@dataclass(frozen=True)
class _Outcome:
    reported: list[Offer]
    plan: Plan
    not_checked: list[NotChecked]
    beyond_the_plan: list[Offer]  # the notes whose cures have a gain on top of it


def diagnose(run: RunData, number: int | None = None) -> Diagnosis:
    """Of one fit, by default the latest. With several ranks, the figures are the lowest rank's."""
    fit = evidence_of(run, run.ranks(number)[0])
    facts = fit.facts
    outcome, ignored = _judge(fit)
    plan, not_checked = outcome.plan, outcome.not_checked
    planned = fit.workload.after(*fixes_of(plan.offers)) if outcome.beyond_the_plan else None
    notes = [one for one in outcome.reported if one in outcome.beyond_the_plan]
    findings = in_order([_with_gains(fit, one, planned if one in notes else None) for one in outcome.reported], plan)
    further = known(planned.speedup(*fixes_of(notes)), 2) if planned and notes and not fit.why_no_gains else None
    steps = [PlanStep(name, round(gain(fit.workload, plan.offers[: at + 1]), 2)) for at, name in enumerate(plan.ids)]
    has_gains = steps or any(one.speedup for one in findings)
    if (has_gains or fit.why_stacks_are_off) and fit.why_no_gains:
        findings, steps = [replace(one, speedup=None, speedup_limit=None) for one in findings], []
        not_checked.append(NotChecked("gpudiag", fit.why_no_gains))
    largest = None if growth_of(fit) else largest_batch(fit)
    if facts.why_no_census and facts.on_cuda and not facts.failure:
        not_checked.append(NotChecked("gpudiag", f"The largest batch that fits is unknown, as {facts.why_no_census}"))
    leading = next((one.id for one in findings if can_be_the_verdict(one, plan)), None)
    verdict, summary = (leading, "") if leading else without_findings(fit, not_checked, ignored)
    if verdict == "healthy" and further:
        summary += f"{'. About' if ', but' in summary else ', but about'} {times(further)} the speed is to be had"
    rates = [rank.samples_per_s for rank in (fit, *fit.other_ranks)]
    earlier = [stretch for other in fit.siblings if other.facts.fit < facts.fit for stretch in other.stretches]
    return Diagnosis(
        verdict=verdict,
        summary=summary,
        fit=facts.fit,
        source=facts.source,
        device=facts.device,
        device_name=facts.card.name or next((use.name for use in _gpu_uses(fit)), facts.machine.versions.get("gpu")),
        ranks=facts.world_size,
        steps=None if not fit.sees_steps else int((fit.steps.stage == "train").sum()),
        wall_s=fit.wall_s,
        samples_per_s=known(sum(filter(None, rates))) if rates[0] else None,
        gpu_util_pct=fit.util_pct,
        mem_used_mib=fit.used_mib,
        mem_total_mib=fit.total_mib,
        busy_cores=facts.command.busy_cores if facts.command else None,
        peak_ram_mib=facts.command.peak_ram_mib if facts.command else None,
        ended_by=facts.failure.type if facts.failure else None,
        time=time_parts(fit),
        findings=[in_own_words(one, facts) for one in findings],
        updates=updates(fit),
        idle_in_steps_s=idle_in_steps_s(fit),
        rollouts_s=rollouts_s(fit),
        not_checked=[one for one in not_checked if not matches(one.id, facts.ignore)],
        gpus=_gpu_uses(fit),
        stretches=earlier + fit.stretches if len(fit.steps) else earlier,
        plan=steps,
        idle_lines=idle_lines(fit),
        memory=memory_parts(fit),
        batch_size=largest and batch_size_of(fit),
        largest_batch=largest,
        can_tune=bool(fit.framework.tune_arguments),
        speed=speed_figures(fit),
        further_speedup=further,
        normal_speed=on_normal_speed(fit),
        frozen_layers=on_frozen_layers(fit),
    )


def _judge(fit: Evidence) -> tuple[_Outcome, list[str]]:
    """The outcome without what `ignore=` names, and the ids of the problems that it would have had otherwise."""

    def is_ignored(offer: Offer) -> bool:
        return matches(offer.finding.id, fit.facts.ignore)

    offers, not_checked = apply_rules(fit, _families_to_check(fit))
    offers = with_other_ranks(fit, offers)
    everything = outcome = _choose(fit, offers, not_checked)
    if any(map(is_ignored, offers)):
        outcome = _choose(fit, [one for one in offers if not is_ignored(one)], not_checked)
    # on_cpu="ignore" says that the CPU is meant, so it leaves no problem out.
    problems = [one for one in everything.reported if one.finding.severity == "problem"]
    ignored = [one for one in problems if is_ignored(one) and not matches(one.finding.id, ["cpu"])]
    causes = ignored + [one for one in outcome.reported if one.finding.id not in outcome.plan.minor]
    reported = [one for one in outcome.reported if not (is_ignored(one) or is_explained_by_any(one, causes))]
    left_out = in_order([one.finding for one in ignored if not is_explained_by_any(one, causes)], everything.plan)
    return replace(outcome, reported=reported), [finding.id for finding in left_out]


def _families_to_check(fit: Evidence) -> tuple[str, ...]:
    return ("cpu",) if fit.only_checks_the_machine else FAMILIES


def _choose(fit: Evidence, offers: list[Offer], not_checked: list[NotChecked]) -> _Outcome:
    offers = without_the_explained(offers)
    plan = _plan(fit, offers)
    notes, more_unchecked = apply_rules(fit, _families_to_check(fit), _gpu_is_the_limit(fit, plan))
    beyond = [one for one in notes if one.fix and _gain_after(fit, plan, one.fix) >= WORTH_A_NOTE]
    reported = [
        replace(one, finding=replace(one.finding, severity="note")) if one.finding.id in plan.minor else one
        for one in sorted(offers + notes, key=lambda one: place_among_rules(one.finding.id))
        if one in plan.offers or one in beyond or not one.needs_gain
    ]
    not_checked = sorted(not_checked + more_unchecked, key=lambda one: place_among_rules(one.id)) + missing_ranks(fit)
    return _Outcome(reported, plan, not_checked + _failed_measurements(fit, not_checked), beyond)


def _gain_after(fit: Evidence, plan: Plan, fix: Fix) -> float:
    return fit.workload.after(*fixes_of(plan.offers)).steady_speedup(fix)


def _plan(fit: Evidence, offers: list[Offer]) -> Plan:
    chosen = worth_doing(fit.workload, offers) if fixes_of(offers) else []
    whole_gain = steady_gain(fit.workload, chosen) if chosen else 1.0
    if whole_gain < WORTH_A_NOTE or fit.steady_s * (1 - 1 / whole_gain) < fit.smallest_cost_s:
        return Plan()
    healthy_anyway = whole_gain < HEALTHY_GAIN and (fit.training_util_pct or 100) >= BUSY_PCT
    return Plan(chosen, minor=[offer.finding.id for offer in chosen if offer.needs_gain and healthy_anyway])


def _gpu_is_the_limit(fit: Evidence, plan: Plan) -> bool:
    """Whether it is busy with this fit's work, or would be after the plan."""
    if fit.training_util_pct is None or fit.has_neighbours:
        return False
    if fit.training_util_pct >= BUSY_PCT:
        return True
    likely = [one for one in plan.offers if not one.may_gain_little]
    if not likely or fit.why_no_gains:
        return False
    return fit.workload.after(*fixes_of(likely)).busy_pct() >= BUSY_PCT


def _failed_measurements(fit: Evidence, not_checked: list[NotChecked]) -> list[NotChecked]:
    """Those that no rule has given as its reason."""
    faults = [
        text if part in ("NVML", "ranks") else f"{part} failed: {text}" for part, text in fit.facts.faults.items()
    ]
    return [NotChecked("gpudiag", fault) for fault in faults if fault not in {one.reason for one in not_checked}]


def _with_gains(fit: Evidence, offer: Offer, after_the_plan: Workload | None) -> Finding:
    finding = offer.finding
    if offer.fix:
        workload = after_the_plan or fit.workload
        speedup = workload.speedup(offer.fix)
        # A fix may also end the work of another thread, which slows everything down by an unknown amount.
        has_limit = (fit.loader().other_threads_pct or 0) < BUSY_THREADS_PCT
        no_stalls = sooner_by(fit.one_off_s)  # what happened once in this fit need not happen in the next
        limit = max(speedup, workload.speedup(offer.at_best, no_stalls)) if offer.at_best and has_limit else None
        finding = replace(finding, speedup=known(speedup, 2), speedup_limit=known(limit, 2))
    evidence = {name: one.item() if isinstance(one, np.generic) else one for name, one in finding.evidence.items()}
    return replace(finding, evidence=evidence, cost_s=known(finding.cost_s, 6 if fit.is_exact else 3))


def _gpu_uses(fit: Evidence) -> list[GpuUse]:
    cards = {gpu.index: gpu for gpu in fit.facts.machine.gpus}
    uses = []
    for number, samples in fit.all_samples.groupby("gpu"):
        index = int(str(number))
        name, size = (cards[index].name, cards[index].memory_mib) if index in cards else (None, None)
        util = fit.util_pct if index == fit.facts.gpu else known(samples.gpu_util_pct.mean(), 2)
        used, total = known(samples.mem_used_mib.max()), known(samples.mem_total_mib.max()) or size
        uses.append(GpuUse(index, name, util, used, total, len(samples)))
    return uses

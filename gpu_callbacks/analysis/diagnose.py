"""Run every rule on a fit, make the plan, and put the findings in order."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gpu_callbacks.analysis import rules
from gpu_callbacks.analysis.accounts import idle_lines, time_parts
from gpu_callbacks.analysis.evidence import Evidence
from gpu_callbacks.analysis.predict.plan import Offer, gain, make_plan, steady_gain, without_the_explained
from gpu_callbacks.analysis.rule import BUSY_PCT, RULES, Unknown
from gpu_callbacks.analysis.sources import evidence_of
from gpu_callbacks.analysis.timeline import known
from gpu_callbacks.analysis.verdict import HEALTHY_GAIN, without_findings
from gpu_callbacks.model.containment import one_line, tell
from gpu_callbacks.model.ids import matches
from gpu_callbacks.model.report import Diagnosis, Finding, GpuUse, NotChecked, PlanStep
from gpu_callbacks.model.tables import RunData

WORTH_A_NOTE = 1.1  # a plan that gains this much is shown even in a healthy report
BUSY_THREADS_PCT = 20  # other Python threads that compute this much slow the training thread down
NEVER_THE_VERDICT = ("gpu.fp32", "gpu.unused", "memory.cached")
_MODEL_IS_OFF = "Our model of this fit does not match its measured time, so no gain is predicted"
_LIGHT_HAS_NO_GAINS = "A light fit names no line and predicts no gain. Run without light mode for those"
_NOT_RECORDED = "this kind of file has no memory, clocks, other processes or frozen layers"
_told: dict[str, str] = {}


def diagnose(run: RunData, number: int | None = None) -> Diagnosis:
    """Of one fit, by default the latest. With several ranks, the figures are the lowest rank's."""
    fit = evidence_of(run, run.ranks(number)[0])
    facts = fit.facts
    offers, not_checked = _apply_rules(fit)
    everything = _report(fit, offers)
    wanted = [offer for offer in offers if not matches(offer.finding.id, facts.ignore)]
    findings, plan, small = everything if len(wanted) == len(offers) else _report(fit, wanted)
    ignored = [one.id for one in everything[0] if one.severity == "problem" and matches(one.id, facts.ignore)]
    if ignored:  # it would say that the evidence names no cause
        findings = [one for one in findings if one.id != "gpu.underused"]
    if facts.light:
        findings, plan = [replace(one, speedup=None, speedup_limit=None) for one in findings], []
        not_checked.append(NotChecked("gpudiag", _LIGHT_HAS_NO_GAINS))
    elif plan and not fit.model_matches:
        findings, plan = [replace(one, speedup=None, speedup_limit=None) for one in findings], []
        not_checked.append(NotChecked("gpudiag", _MODEL_IS_OFF))
    leading = next((one.id for one in findings if _can_lead(one) and one.id not in small), None)
    ignored = [name for name in ignored if not name.startswith("cpu.")]
    verdict, summary = (leading, "") if leading else without_findings(fit, not_checked, ignored)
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
        findings=findings,
        not_checked=[one for one in not_checked if not matches(one.id, facts.ignore)],
        gpus=_gpu_uses(fit),
        stretches=earlier + fit.stretches if len(fit.steps) else earlier,
        plan=plan,
        idle_lines=idle_lines(fit),
    )


def _apply_rules(fit: Evidence) -> tuple[list[Offer], list[NotChecked]]:
    facts, not_checked = fit.facts, []
    results: list[Offer | Finding | None] = []
    for rule, ids in RULES.items():
        if fit.only_checks_the_machine and not ids[0].startswith("cpu."):
            continue
        if matches(ids[0], fit.never_shows):
            not_checked += [NotChecked(name, _NOT_RECORDED) for name in ids]
            continue
        try:
            results.append(rule(fit))
        except Unknown as reason:
            not_checked += [NotChecked(name, str(reason)) for name in ids]
        except Exception as error:
            tell(_told, f"the rule for {ids[0]}", error)
            not_checked += [NotChecked(name, f"the rule failed: {one_line(error)}") for name in ids]
    offers = [one if isinstance(one, Offer) else Offer(one, needs_gain=False) for one in results if one]
    for rank in fit.other_ranks:  # any rank can end the fit
        if (finding := _fatal(rank)) and finding.id not in [offer.finding.id for offer in offers]:
            offers.append(Offer(replace(finding, title=f"{finding.title} (rank {rank.facts.rank})"), needs_gain=False))
    missing = sorted(set(range(facts.world_size)) - {rank.facts.rank for rank in (fit, *fit.other_ranks)})
    if missing and fit.other_ranks:
        ranks = ", ".join(map(str, missing[:8]))
        not_checked.append(NotChecked("ranks.straggler", f"no record came from rank {ranks}"))
    given = {one.reason for one in not_checked}
    faults = [error if part in ("NVML", "ranks") else f"{part} failed: {error}" for part, error in facts.faults.items()]
    return offers, not_checked + [NotChecked("gpudiag", fault) for fault in faults if fault not in given]


def _fatal(rank: Evidence) -> Finding | None:
    return rules.cpu.why_no_gpu(rank.facts) or (rules.memory.why_memory_ran_out(rank) if rank.facts.failure else None)


def _report(fit: Evidence, offers: list[Offer]) -> tuple[list[Finding], list[PlanStep], list[str]]:
    """The findings in order, the plan, and the ids of those that gain too little to be the verdict."""
    offers = without_the_explained(offers)
    plan = make_plan(fit.workload, offers) if any(offer.fix for offer in offers) else []
    whole_gain = steady_gain(fit.workload, plan) if plan else 1.0
    if whole_gain < WORTH_A_NOTE or fit.steady_s * (1 - 1 / whole_gain) < fit.smallest_cost_s:
        plan = []
    healthy_anyway = whole_gain < HEALTHY_GAIN and (fit.training_util_pct or 100) >= BUSY_PCT
    small = [offer.finding.id for offer in plan if offer.needs_gain and healthy_anyway]
    order = [offer.finding.id for offer in plan]
    offers = _given_the_plan(offers, plan)
    findings = [_with_gains(fit, offer) for offer in offers if offer.finding.id in order or not offer.needs_gain]
    findings = [replace(one, severity="note") if one.id in small else one for one in findings]
    if any((one.cost_s and one.id not in small) or one.id.startswith("cpu.") for one in findings):
        findings = [one for one in findings if one.id != "gpu.underused"]
    if any(one.id == "memory.oom" for one in findings):
        findings = [one for one in findings if one.id != "memory.near-limit"]
    steps = [PlanStep(name, round(gain(fit.workload, plan[: at + 1]), 2)) for at, name in enumerate(order)]
    return sorted(findings, key=lambda one: _urgency(one, order, small)), steps, small


def _given_the_plan(offers: list[Offer], plan: list[Offer]) -> list[Offer]:
    fixes, kept = [offer.fix for offer in plan if offer.fix], []
    for offer in offers:
        if finding := offer.given_the_plan(fixes) if offer.given_the_plan else offer.finding:
            kept.append(replace(offer, finding=finding))
    return kept


def _can_lead(finding: Finding) -> bool:
    if finding.id == "data.padding":
        return bool(finding.evidence["wasteful"])
    return finding.id not in NEVER_THE_VERDICT


def _with_gains(fit: Evidence, offer: Offer) -> Finding:
    finding = offer.finding
    if offer.fix:
        speedup = fit.workload.speedup(offer.fix)
        # A fix may also end the work of another thread, which slows everything down by an unknown amount.
        has_limit = (fit.loader().other_threads_pct or 0) < BUSY_THREADS_PCT
        limit = max(speedup, fit.workload.speedup(offer.at_best)) if offer.at_best and has_limit else None
        finding = replace(finding, speedup=known(speedup, 2), speedup_limit=known(limit, 2))
    evidence = {name: one.item() if isinstance(one, np.generic) else one for name, one in finding.evidence.items()}
    return replace(finding, evidence=evidence, cost_s=known(finding.cost_s, 6 if fit.is_exact else 3))


def _urgency(finding: Finding, plan: list[str], small: list[str]) -> tuple[int, float]:
    if finding.id.startswith("cpu.") or finding.id == "memory.oom":
        return 0, 0
    if finding.id == "memory.growth":
        out_at, planned = finding.evidence["oom_step"], finding.evidence["planned_steps"]
        if not (out_at and planned and out_at > planned):
            return 1, 0
    if finding.id in plan:
        return 4 if finding.id in small else 2, plan.index(finding.id)
    if finding.id == "data.padding" and _can_lead(finding):  # after the problems, and before what gains little
        return 4, -1
    if finding.severity == "note" and not finding.cost_s:
        return 5, not _can_lead(finding)
    return 3, -(finding.cost_s or 0)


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

"""Run every rule on a fit, and put the findings in order."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gpu_callbacks.analysis import rules
from gpu_callbacks.analysis.budget import WAITS
from gpu_callbacks.analysis.rule import BUSY_PCT, COSTLY_SHARE, RULES, Unknown
from gpu_callbacks.analysis.timeline import ENOUGH_S, Timeline, known
from gpu_callbacks.model.containment import one_line, tell
from gpu_callbacks.model.ids import matches
from gpu_callbacks.model.report import Diagnosis, Finding, GpuUse, NotChecked
from gpu_callbacks.model.tables import RunData
from gpu_callbacks.model.units import count

NEVER_THE_VERDICT = ("gpu.fp32", "gpu.unused", "memory.cached")
HIDDEN_WHEN_UNFROZEN = ("data.io-bound", "data.cpu-bound", "data.no-cores", "gpu.small-batches")
LOOKS_LIKE_WAITING = ("gpu.small-batches", "gpu.frozen-layers", "loop.sync", "data.transfer")  # for another rank
_told: dict[str, str] = {}


def diagnose(run: RunData, number: int | None = None) -> Diagnosis:
    """The report of one fit, by default the latest. With several ranks, the figures are the lowest rank's."""
    fit = Timeline(run, run.ranks(number)[0])
    facts = fit.fit
    found, not_checked = _apply_rules(fit)
    found = sorted(_reconcile(fit, found), key=_urgency)
    findings = [_rounded(finding) for finding in found if not matches(finding.id, facts.ignore)]
    leading = next((finding.id for finding in findings if finding.id not in NEVER_THE_VERDICT), None)
    ignored = [
        finding.id for finding in found if matches(finding.id, facts.ignore) and not finding.id.startswith("cpu.")
    ]
    verdict, summary = (leading, "") if leading else _without_findings(fit, ignored)
    rates = [rank.samples_per_s for rank in (fit, *fit.other_ranks)]
    earlier = [stretch for other in fit.siblings if other.fit.fit < facts.fit for stretch in other.stretches]
    return Diagnosis(
        verdict=verdict,
        summary=summary,
        fit=facts.fit,
        source=facts.source,
        device=facts.device,
        device_name=facts.card.name or next((use.name for use in _gpu_uses(fit)), facts.machine.versions.get("gpu")),
        ranks=facts.world_size,
        steps=None if fit.from_outside else int((fit.steps.stage == "train").sum()),
        wall_s=fit.wall_s,
        samples_per_s=known(sum(filter(None, rates))) if rates[0] else None,
        gpu_util_pct=fit.util_pct,
        mem_used_mib=fit.used_mib,
        mem_total_mib=fit.total_mib,
        busy_cores=facts.command.busy_cores if facts.command else None,
        peak_ram_mib=facts.command.peak_ram_mib if facts.command else None,
        ended_by=facts.failure.type if facts.failure else None,
        time=fit.budget.time,
        findings=findings,
        not_checked=[one for one in not_checked if not matches(one.id, facts.ignore)],
        gpus=_gpu_uses(fit),
        stretches=earlier + fit.stretches if len(fit.steps) else earlier,
    )


def _apply_rules(fit: Timeline) -> tuple[list[Finding], list[NotChecked]]:
    facts, not_checked = fit.fit, []
    findings: list[Finding] = []
    for rule, ids in RULES.items():
        if facts.source == "check" and not ids[0].startswith("cpu."):
            continue
        try:
            findings += filter(None, [rule(fit)])
        except Unknown as reason:
            not_checked += [NotChecked(name, str(reason)) for name in ids]
        except Exception as error:
            tell(_told, f"the rule for {ids[0]}", error)
            not_checked += [NotChecked(name, f"the rule failed: {one_line(error)}") for name in ids]
    for rank in fit.other_ranks:  # any rank can end the fit
        if (finding := _fatal(rank)) and finding.id not in [other.id for other in findings]:
            findings.append(replace(finding, title=f"{finding.title} (rank {rank.fit.rank})"))
    missing = sorted(set(range(facts.world_size)) - {rank.fit.rank for rank in (fit, *fit.other_ranks)})
    if missing and fit.other_ranks:
        not_checked.append(
            NotChecked("ranks.straggler", f"no record came from rank {', '.join(map(str, missing[:8]))}")
        )
    given = {one.reason for one in not_checked}
    faults = [error if part in ("NVML", "ranks") else f"{part} failed: {error}" for part, error in facts.faults.items()]
    return findings, not_checked + [NotChecked("gpudiag", fault) for fault in faults if fault not in given]


def _fatal(rank: Timeline) -> Finding | None:
    return rules.cpu.why_no_gpu(rank.fit) or (rules.memory.why_memory_ran_out(rank) if rank.fit.failure else None)


def _reconcile(fit: Timeline, findings: list[Finding]) -> list[Finding]:
    """Drop the findings that another one explains."""
    found = {finding.id: finding for finding in findings}
    if straggler := found.get("ranks.straggler"):
        for name in (
            *LOOKS_LIKE_WAITING,
            straggler.evidence["cause"] if straggler.evidence["rank"] == fit.fit.rank else None,
        ):
            found.pop(name or "", None)
    if frozen := found.get("gpu.frozen-layers"):
        hidden = [found.pop(name) for name in HIDDEN_WHEN_UNFROZEN if name in found]
        if gain := max((one for one in hidden if one.change), key=lambda one: one.speedup or 0, default=None):
            fix = f"Nothing is broken. For more speed while frozen:\n{gain.fix}"
            found[frozen.id] = replace(
                frozen, fix=fix, change=gain.change, speedup=gain.speedup, location=gain.location
            )
    if "data.no-cores" in found:  # launching is slow because the cores are full
        found.pop("gpu.small-batches", None)
    if "memory.oom" in found:
        found.pop("memory.near-limit", None)
    if any(one.cost_s or one.id.startswith("cpu.") for one in found.values()):
        found.pop("gpu.underused", None)
    return list(found.values())


def _urgency(finding: Finding) -> tuple[int, float]:
    if finding.id.startswith("cpu.") or finding.id == "memory.oom":
        return 0, 0
    if finding.id == "memory.growth":
        out_at, planned = finding.evidence["oom_step"], finding.evidence["planned_steps"]
        if not (out_at and planned and out_at > planned):
            return 1, 0
    if finding.severity == "note" and not finding.cost_s:
        return 3, finding.id in NEVER_THE_VERDICT
    return 2, -(finding.cost_s or 0)


def _rounded(finding: Finding) -> Finding:
    evidence = {
        name: value.item() if isinstance(value, np.generic) else value for name, value in finding.evidence.items()
    }
    return replace(finding, evidence=evidence, cost_s=known(finding.cost_s, 3), speedup=known(finding.speedup, 2))


def _without_findings(fit: Timeline, ignored: list[str]) -> tuple[str, str]:
    facts, util = fit.fit, fit.steady_util_pct
    if facts.source == "check":
        return "healthy", f"PyTorch will use {facts.device}"
    if facts.command and not facts.command.gpus:
        return "inconclusive", "The command was not seen on a GPU, but NVML cannot show that it never used one"
    if not fit.from_outside and (not fit.has_steps or fit.steady_s < ENOUGH_S):
        return "inconclusive", f"Too little to judge: {count(int((fit.steps.stage == 'train').sum()), 'step')} ran"
    if ignored:
        return "healthy", f"Nothing found but what ignore= leaves out: {', '.join(ignored)}"
    if util is not None and util >= BUSY_PCT:
        return "healthy", "The GPU is kept busy"
    if fit.wait_s > COSTLY_SHARE * fit.steady_s and not fit.from_outside and util is None:
        return "inconclusive", "Steps wait for their data, and the evidence does not show why"
    if util is not None and not fit.fit.sites:
        return "inconclusive", f"The GPU is busy {util:.0f}% of the time, and the evidence does not show why not more"
    if util is not None:
        return "healthy", f"The GPU is busy {util:.0f}% of the time, and no single cause of the rest stands out"
    if fit.from_outside or (facts.on_cuda and not _host_waits_for_gpu(fit)):
        return "inconclusive", "Too little is known of the GPU's utilisation to judge"
    if facts.cuda is None and facts.device == "cpu":
        return "inconclusive", "Training ran on the CPU, and the file does not say why"
    return "healthy", "Little time is lost to the loader or between steps"


def _host_waits_for_gpu(fit: Timeline) -> bool:
    """What the events alone can show of a busy GPU."""
    train = fit.train
    behind_s = np.minimum(train.lag_after, train.seconds).sum() + fit.budget.host_s(*WAITS)
    return bool(behind_s >= BUSY_PCT / 100 * train.seconds.sum())


def _gpu_uses(fit: Timeline) -> list[GpuUse]:
    cards = {gpu.index: gpu for gpu in fit.fit.machine.gpus}
    uses = []
    for number, samples in fit.all_samples.groupby("gpu"):
        index = int(str(number))
        name, size = (cards[index].name, cards[index].memory_mib) if index in cards else (None, None)
        util = fit.util_pct if index == fit.fit.gpu else known(samples.gpu_util_pct.mean(), 2)
        uses.append(
            GpuUse(
                index,
                name,
                util,
                known(samples.mem_used_mib.max()),
                known(samples.mem_total_mib.max()) or size,
                len(samples),
            )
        )
    return uses

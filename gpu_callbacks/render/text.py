"""Reports as text."""

from __future__ import annotations

import re
import textwrap
import unicodedata

from gpu_callbacks.model.facts import Fit, Site
from gpu_callbacks.model.report import Diagnosis, Finding, Location
from gpu_callbacks.model.units import count, duration, memory, percent

WIDTH = 100
MOST_STRETCHES = 10
IN_FULL = 3  # findings; the rest get one line each
_PLAIN = str.maketrans({"·": "|", "✗": "x", "✓": "+", "×": "x", "█": "#", **dict.fromkeys("▏▎▍▌▋▊▉", "")})


def printable(text: str) -> str:
    """A file or card name must not be able to move the cursor or recolour the terminal."""
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cf", "Cs") else char for char in text)


def encodable(text: str, encoding: str) -> str:
    try:
        text.encode(encoding)
    except UnicodeError:
        return text.translate(_PLAIN).encode(encoding, "backslashreplace").decode(encoding)
    return text


def _lines(lines: list[str]) -> str:
    return "\n".join(map(printable, lines))


def figures(report: Diagnosis) -> list[str]:
    """The headline figures that are known."""
    parts = [report.device_name or report.device, f"{report.ranks} ranks" if report.ranks > 1 else None]
    if report.wall_s is not None:
        parts.append(("" if report.steps is None else f"{count(report.steps, 'step')} in ") + duration(report.wall_s))
    if report.samples_per_s:
        parts.append(f"{_rate(report.samples_per_s)} samples/s")
    if report.gpu_util_pct is not None:
        parts.append(f"GPU busy {report.gpu_util_pct:.0f}%")
    if (used := report.mem_used_mib) is not None:
        parts.append(
            f"{used / 1024:.1f} of {report.mem_total_mib / 1024:.1f} GiB" if report.mem_total_mib else memory(used)
        )
    if report.busy_cores is not None:
        parts.append(f"{report.busy_cores:.1f} cores busy, {memory(report.peak_ram_mib or 0)} of RAM")
    return [*filter(None, parts), *([f"ended by {report.ended_by}"] if report.ended_by else [])]


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}"


def time_shares(report: Diagnosis) -> list[tuple[str, float]]:
    """The parts of the time that round to 1% or more, largest first."""
    shares = [(name, 100 * (seconds or 0) / report.wall_s) for name, seconds in report.time.items() if report.wall_s]
    return sorted((share for share in shares if share[1] >= 0.5 and report.steps), key=lambda share: -share[1])


def where(location: Location) -> str:
    file = re.split(r"[/\\]", location.file)[-1]
    text = f"{file}:{location.line} in {location.function}" + (f":  {location.source}" if location.source else "")
    return text + (f"  (in {location.library})" if location.library else "")


def gain(finding: Finding, wall_s: float | None) -> str | None:
    if not finding.speedup or finding.speedup < 1.05:
        return None
    text = f"{'about' if finding.change else 'up to'} {finding.speedup:.1f}× faster"
    return f"{text}: {duration(wall_s / finding.speedup)} instead of {duration(wall_s)}" if wall_s else text


def side_by_side(report: Diagnosis) -> list[str]:
    """A line for each earlier fit and each stretch of frozen layers, or for each GPU of a log."""
    left_out = len(report.stretches) - MOST_STRETCHES
    lines = [f"({left_out} earlier lines are in report.stretches)"] * (left_out > 0)
    for one in report.stretches[-MOST_STRETCHES:] if len(report.stretches) > 1 else ():
        epochs = (
            f"epoch {one.first_epoch}"
            if one.first_epoch == one.last_epoch
            else f"epochs {one.first_epoch}-{one.last_epoch}"
        )
        parts = [
            None if one.trainable_pct is None else f"{percent(one.trainable_pct)} trainable",
            None if one.gpu_util_pct is None else f"GPU busy {one.gpu_util_pct:.0f}%",
            one.samples_per_s and f"{_rate(one.samples_per_s)} samples/s",
        ]
        lines.append(
            f"fit {one.fit}, {epochs}: " + (" · ".join(map(str, filter(None, parts))) or "too short to measure")
        )
    for use in report.gpus if report.steps is None and len(report.gpus) > 1 else ():
        busy = "utilisation unknown" if use.gpu_util_pct is None else f"busy {use.gpu_util_pct:.0f}%"
        lines.append(
            f"GPU {use.gpu}: {busy}" + ("" if use.mem_used_mib is None else f" · peak {memory(use.mem_used_mib)}")
        )
    return lines


def unchecked(report: Diagnosis) -> list[str]:
    """A line for each reason, with whole families named as such."""
    by_reason: dict[str, list[str]] = {}
    for one in report.not_checked:
        by_reason.setdefault(one.reason, []).append(one.id)
    lines = []
    for reason, ids in by_reason.items():
        names = ids if len(ids) <= 3 else [f"{len(ids)} findings"]
        lines.append(
            reason[0].upper() + reason[1:] if ids == ["gpudiag"] else f"Not checked ({', '.join(names)}): {reason}"
        )
    return lines


def _bar(share_pct: float) -> str:
    whole, eighths = divmod(max(1, round(share_pct / 5 * 8)), 8)
    return "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()


def _title(mark: str, title: str, name: str) -> str:
    return f"{mark} {title}".ljust(WIDTH - len(name) - 22) + f"  {name}"


def _finding(finding: Finding, wall_s: float | None, in_full: bool = True) -> list[str]:
    lines = [_title("✗" if finding.severity == "problem" else "i", finding.title, finding.id)]
    if not in_full:
        return lines
    lines += textwrap.wrap(printable(finding.detail), WIDTH, initial_indent="  ", subsequent_indent="  ")
    if finding.location:
        lines.append(f"  Where  {where(finding.location)}")
    # Not wrapped, so that it can be pasted.
    lines += [f"  {'' if index else 'Fix':7}{line}" for index, line in enumerate(finding.fix.split("\n"))]
    return lines + ([f"  Gain   {text}"] if (text := gain(finding, wall_s)) else [])


def report_text(report: Diagnosis) -> str:
    lines = ["GPUDiag  " + " · ".join(figures(report))]
    if shares := time_shares(report):
        lines.append("  " + "   ".join(f"{name} {_bar(share)} {share:.0f}%" for name, share in shares))
    lines += [f"  {line}" for line in side_by_side(report)]
    if report.summary:
        lines.append(_title("✓" if report.verdict == "healthy" else "?", report.summary, report.verdict))
    for index, finding in enumerate(report.findings):
        lines += [""] * (not report.summary and index <= IN_FULL) + _finding(finding, report.wall_s, index < IN_FULL)
    if report.verdict != "inconclusive" or report.steps is None or report.steps >= 5:
        lines += [line for line in unchecked(report) if not line.endswith("no NVIDIA GPU was in use")]
    return _lines(lines)


def opening_text(fit: Fit, trainable_pct: float | None) -> str:
    parts = [f"GPUDiag: training on {fit.device}" + (f" ({fit.card.name})" if fit.card.name else "")]
    parts += [] if trainable_pct is None else [f"{percent(trainable_pct)} trainable"]
    return printable(", ".join(parts + [f"{fit.world_size} ranks"] * (fit.world_size > 1)))


def early_text(report: Diagnosis, name: str) -> str:
    finding = next((finding for finding in report.findings if finding.id == name), None)
    head = "GPUDiag so far" + ("" if report.gpu_util_pct is None else f" (GPU busy {report.gpu_util_pct:.0f}%)") + ":"
    return _lines([head, *_finding(finding, None)] if finding else [f"{head} {name}. {report.summary}"])


def stuck_text(seconds: float, site: Site) -> str:
    lines = [f"GPUDiag: the loader has given no batch for {duration(seconds)}, and training is still waiting."]
    if site.file:
        lines.append(
            f"  Where  {where(Location(site.file, site.line or 0, site.function or '', site.source, site.library))}"
        )
    elif site.library:
        lines.append(f"  Where  {site.library}")
    return _lines(lines)

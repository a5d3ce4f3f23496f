"""The plan's edits as one unified diff."""

from __future__ import annotations

import posixpath
from dataclasses import replace
from typing import NamedTuple

from gpu_callbacks.analysis.advice.edits.lines import rewritten, unified_diff
from gpu_callbacks.analysis.advice.edits.settings import Changes
from gpu_callbacks.analysis.advice.edits.wording import changes_for, flag_lines
from gpu_callbacks.analysis.diagnose import diagnose
from gpu_callbacks.model.tables import RunData


class PlanPatch(NamedTuple):
    diff: str
    notes: list[str]  # what it leaves to do


def patch_of(run: RunData, fit: int | None = None) -> PlanPatch:
    """Of the plan, the verdict and any other problem. It is made from their changes, as two may be to one line."""
    facts = run.ranks(fit)[0]
    report = diagnose(replace(run, fits=[replace(one, program=None) for one in run.fits]), fit)
    planned = {report.verdict, *(step.id for step in report.plan)}
    taken, notes = [], []
    for finding in report.findings:
        changes = changes_for(finding, facts)
        if finding.id not in planned and finding.severity != "problem":
            notes += [f"{finding.id} is only a note, so its change is left out"] if changes else []
        elif why := _why_left_out(changes):
            notes.append(f"{finding.id} is left out, as {why}: see the report")
        else:
            taken.append(changes)
            notes += [f"{finding.id}: {line}" for line in flag_lines(changes)]
    if not (lines := rewritten(taken)):
        return PlanPatch("", notes or ["there is nothing to change"])
    folder = (facts.program.folder if facts.program else "").replace("\\", "/").rstrip("/")
    paths = {one.span.file: _whole_path(one.span.file, folder) for one in lines}
    if not all(path.startswith(f"{folder}/") for path in paths.values()):  # git takes no path that leads upwards
        folder = "/".join(posixpath.commonprefix([path.split("/")[:-1] for path in paths.values()]))
        notes.append(f"apply it in {folder or '/'}")
    return PlanPatch(unified_diff(lines, lambda file: paths[file].removeprefix(f"{folder}/")), notes)


def _whole_path(file: str, folder: str) -> str:
    path = file.replace("\\", "/")
    return posixpath.normpath(path if path[1:2] == ":" else posixpath.join(folder, path))  # as in C:/train.py


def _why_left_out(changes: Changes) -> str | None:
    spans = [one.span for one in rewritten([changes])]
    if not changes:
        return "it has no certain edit"
    if not all(span.file.endswith(".py") and span.file.isprintable() for span in spans):
        return "its edit is not in a Python file"
    if any(span.below is None for span in spans):  # git needs the line after a change
        return "the line after its edit may hold a credential, and was not stored"
    return None

"""Put the edits and flags into each finding, in place of the general form of its setting."""

from __future__ import annotations

import textwrap
from contextlib import suppress
from dataclasses import replace

from gpu_callbacks.analysis.advice.edits.lines import rewritten
from gpu_callbacks.analysis.advice.edits.settings import COLLATOR, Changes, Editor, Uncertain
from gpu_callbacks.analysis.advice.frameworks import BOTH_LOADERS, PLAIN, Framework, framework_of
from gpu_callbacks.analysis.advice.snippets import runnable
from gpu_callbacks.model.facts import Fit
from gpu_callbacks.model.packages import is_installed
from gpu_callbacks.model.program import Span
from gpu_callbacks.model.report import Edit, Finding, file_name

VALIDATION_CHANGE = "validation_change"  # in the evidence, since programs apply `change` to the training loader


def changes_for(finding: Finding, facts: Fit) -> Changes:
    """Only their `places`, unless every part is certain."""
    if not facts.program:
        return Changes()
    framework = framework_of(facts)
    editor = Editor(facts, facts.program, framework)
    with suppress(Uncertain, KeyError):  # the second in a damaged file
        if framework.dynamic_padding in finding.fix:
            editor.pad_by_batch()
        elif change := finding.evidence.get(VALIDATION_CHANGE):
            editor.change(change, ("valid",))
        elif finding.change:
            editor.change(finding.change, _stages(finding, facts, framework))
        else:
            editor.follow(finding.fix)
        rewritten([editor.changes])
        return editor.changes
    return Changes(places=editor.changes.places)


def _stages(finding: Finding, facts: Fit, framework: Framework) -> tuple[str, ...]:
    """The fix itself says whether it is for both loaders. A fastai program may make them apart all the same."""
    calls = facts.program.calls if facts.program else []
    is_apart = framework.one_call_makes_both_loaders and any(call.stages == ["valid"] for call in calls)
    return ("train", "valid") if BOTH_LOADERS in finding.fix or is_apart else ("train",)


def in_own_words(finding: Finding, facts: Fit) -> Finding:
    changes, framework = changes_for(finding, facts), framework_of(facts)
    edits = [Edit(span.file, span.line, _plain(old), _plain(new)) for span, old, new in rewritten([changes])]
    lines = flag_lines(changes) + edit_lines(edits)
    fix = finding.fix
    if framework.dynamic_padding in fix and changes.places:
        fix = fix.replace(framework.dynamic_padding, _padding_cure(changes.places[0], lines, framework))
    elif lines and changes.covered:
        fix = _in_place_of(changes.covered, fix, lines)
    elif lines:
        fix = _in_place_of_the_setting(finding, lines, framework)
    location = finding.location or next(map(Span.location, changes.places), None)
    detail = finding.detail
    if location and is_installed(location.file) and facts.program and facts.program.entry:
        detail += f" The line is a library's, which your {facts.program.entry.location()} calls."
    return replace(finding, detail=detail, fix=fix, edits=edits, code=runnable(fix), location=location)


def _plain(lines: str) -> str:
    return lines.replace("\r\n", "\n").removesuffix("\n")


def flag_lines(changes: Changes) -> list[str]:
    groups = {"with": changes.flags, "without": changes.flags_to_drop}
    parts = [f"{word} {' '.join(dict.fromkeys(flags))}" for word, flags in groups.items() if flags]
    return [f"Run it {' and '.join(parts)}"] if parts else []


def edit_lines(edits: list[Edit]) -> list[str]:
    lines = []
    for edit in edits:
        place = f"{file_name(edit.file)}:{edit.line}"
        old, *new = textwrap.dedent(f"{edit.old}\n{edit.new}".expandtabs(4)).split("\n")
        rows = [f"{' ' if old in new else '-'} {old}"] * (old not in new) + [
            f"{' ' if one == old else '+'} {one}" for one in new
        ]
        lines += [f"{place if at == 0 else ' ' * len(place)}  {row}" for at, row in enumerate(rows)]
    return lines


def _in_place_of(covered: list[str], fix: str, own: list[str]) -> str:
    """They stand where the last of those lines stood, and so after the words that lead up to each."""
    lines = fix.split("\n")
    at = lines.index(covered[-1])
    return "\n".join([*(line for line in lines[:at] if line not in covered), *own, *lines[at + 1 :]])


def _in_place_of_the_setting(finding: Finding, own: list[str], framework: Framework) -> str:
    change, lines = finding.evidence.get(VALIDATION_CHANGE) or finding.change, finding.fix.split("\n")
    forms = (framework.loader_call(change), framework.bf16, framework.fp16)
    for at, line in enumerate(lines):
        if line == framework.no_checkpointing:
            return "\n".join([*lines[:at], PLAIN.no_checkpointing, *own, *lines[at + 1 :]])
        if form := next((form for form in forms if line.removesuffix(BOTH_LOADERS).endswith(form)), None):
            lead = line.removesuffix(BOTH_LOADERS).removesuffix(form).strip()
            return "\n".join([*lines[:at], *([lead] if lead else []), *own, *lines[at + 1 :]])
    at = next((at for at, line in enumerate(lines) if framework.spelled(change) in line), 0)
    return "\n".join([*lines[: at + 1], *own, *lines[at + 1 :]])


def _padding_cure(place: Span, own: list[str], framework: Framework) -> str:
    keyword = "pad_to_max_length" if place.before.rstrip("= ").endswith("pad_to_max_length") else "padding"
    theirs = f"{keyword}={place.text}" if place.text and not place.text.endswith(")") else "that padding"
    if own:
        return "\n".join([f"In place of {theirs}, let {COLLATOR} pad each batch to its longest sample:", *own])
    return framework.dynamic_padding.replace("without padding", f"without {theirs}", 1)

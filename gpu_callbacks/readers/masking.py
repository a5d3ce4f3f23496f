"""Masks the credentials in what was read from a file. Earlier releases and the profiler masked none."""

from __future__ import annotations

from dataclasses import replace

from gpu_callbacks.model.facts import Fit, Line, Site
from gpu_callbacks.model.secrets import masked, masked_code


def masked_facts(fit: Fit) -> Fit:
    def line(one: Line) -> Line:
        return replace(one, source=one.source and masked_code(one.source))

    def site(one: Site) -> Site:
        source, library = one.source and masked_code(one.source), one.library and masked(one.library)
        return replace(one, source=source, library=library, callers=[line(caller) for caller in one.callers])

    return replace(
        fit,
        sites=[site(one) for one in fit.sites],
        copies=[site(one) for one in fit.copies],
        failure=fit.failure and replace(fit.failure, message=masked(fit.failure.message)),
        faults={part: masked(reason) for part, reason in fit.faults.items()},
    )

"""What was seen under the user's line, and its own cure."""

from __future__ import annotations

from dataclasses import dataclass
from string import Template

from gpu_callbacks.analysis.advice.remedies.photos import shrinking
from gpu_callbacks.analysis.advice.remedies.signs import Where, loader_of
from gpu_callbacks.analysis.advice.remedies.table import CODE_BY_FRAMEWORK, ROWS
from gpu_callbacks.analysis.advice.snippets import marked_if_a_sketch
from gpu_callbacks.model.facts import Fit, Site

__all__ = ["Remedy", "Where", "remedy_for"]


@dataclass(frozen=True)
class Remedy:
    name: str
    work: str  # a noun phrase that can stand within a sentence, as in "a pandas row lookup for each sample"
    cure: str  # one sentence, with no full stop
    code: str = ""  # with its imports. In a sketch, names such as `loss` stand for the user's own


def remedy_for(site: Site, where: Where, facts: Fit) -> Remedy | None:
    """None where the work is not one that we know."""
    row = next((row for row in ROWS if where in row.where and row.sign(site, facts)), None)
    if row is None:
        return None
    image = loader_of(site, facts).image
    work = Template(row.work).substitute(images=f"{image}s" if image else "images")
    if row.name == "large-images" and (own := shrinking(loader_of(site, facts), facts)):
        return Remedy(row.name, work, *own)
    code = CODE_BY_FRAMEWORK.get((row.name, facts.framework or facts.source), row.code)
    return Remedy(row.name, work, row.cure, marked_if_a_sketch("\n".join(code)))

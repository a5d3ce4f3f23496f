"""Makes what an earlier release stored into what today's release records. Nothing else needs to know of them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from gpu_callbacks.model.facts import Fit, Site

LONGEST_LAUNCH_SHARE = 0.2  # of the time in steps: a line that takes more does not just send work to the GPU


def upgraded(fit: Fit) -> Fit:
    """Release 0.1 kept no frames, only its own word for each site's activity. Those words become today's."""
    seconds_by_line: defaultdict[tuple[str | None, int | None], float] = defaultdict(float)
    for site in fit.sites:
        seconds_by_line[site.file, site.line] += site.seconds
    longest_launch_s = LONGEST_LAUNCH_SHARE * sum(site.seconds for site in fit.sites if site.phase == "step")

    def activity_of(site: Site) -> str | None:
        if site.activity == "loader":
            if not (site.stage in fit.loaders and fit.loaders[site.stage].num_workers):
                return "dataset"
            return "workers" if site.phase == "fetch" else "restart"
        if site.activity == "op":  # a line of the user's with a tensor operation in it
            return "host_code" if fit.on_cuda and seconds_by_line[site.file, site.line] > longest_launch_s else "launch"
        return {"python": "host_code", "torch": "launch"}.get(site.activity or "", site.activity)

    return replace(fit, sites=[replace(site, activity=activity_of(site)) for site in fit.sites])

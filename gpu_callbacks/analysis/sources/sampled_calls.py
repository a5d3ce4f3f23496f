"""What the host was doing at a sampled site, from its frames and from how its call behaved."""

from __future__ import annotations

from collections import defaultdict

from gpu_callbacks.analysis.activity import LAUNCHING, LOADING, Activity
from gpu_callbacks.analysis.advice.frameworks import Framework
from gpu_callbacks.analysis.frames import (
    IN_A_LOADER,
    IN_A_MODULE,
    LAUNCHING_PACKAGES,
    MAY_READ_BACK,
    NEVER_WAITS,
    Loops,
    has_frame,
    in_a_host_library,
    is_in_backward,
    is_operation,
    landmark_of,
    lines_of,
)
from gpu_callbacks.analysis.ledger import Entry
from gpu_callbacks.model.facts import Fit, Site
from gpu_callbacks.model.packages import is_a_frameworks, package_of

LONGEST_LAUNCH_SHARE = 0.2  # of the step: where calls cannot be probed, a line that takes more is no launch
MOSTLY_PCT = 50  # a call is judged by how it behaved more often than not
BUSY_TO_IDLE = 4  # a wait is seen this much longer with the GPU busy than idle; CPU work is seen as long with either
_ASLEEP = ("selectors.", "threading.", "queue.", ".poll", "._poll", ".wait")
_COLLECTIVES = ("torch.distributed.", "torch.nn.parallel.")
_MOVING = ("fastai.torch_core.to_device", ".move_data_to_device", ".batch_to", ".send_to_device")
_READS_BACK = (".item", ".cpu", ".synchronize", "torch._C._cuda_synchronize")
_ONLY_WAIT = ("torch.cuda.synchronize", "torch.cuda.streams.Event.synchronize", "torch.cuda.streams.Stream.synchronize")
_COPIES = (".to", ".cuda", ".to(non_blocking)", ".cuda(non_blocking)")


class SampledCalls:
    """Judges the sites of one fit. A call is judged by all of its sites together, with the GPU busy and idle."""

    def __init__(self, facts: Fit, framework: Framework) -> None:
        self._facts, self._framework, self._loops = facts, framework, Loops(facts.sites)
        self._sites_by_call: defaultdict[tuple[object, ...], list[Site]] = defaultdict(list)
        for site in facts.sites:
            self._sites_by_call[_call_of(site)].append(site)
        self._step_s = sum(site.seconds for site in facts.sites if site.phase == "step")

    def entry(self, site: Site, per_epoch: bool) -> Entry:
        """With the sampled seconds, and no idle time yet."""
        cause = self._activity_of(site)
        waiting = cause is Activity.COLLECTIVE or self._waits_for_gpu(site)
        in_data_loop = self._loops.run_over_data(site)
        return Entry(site, cause, site.seconds, waiting=waiting, in_data_loop=in_data_loop, per_epoch=per_epoch)

    def _activity_of(self, site: Site) -> Activity:
        if site.activity:
            return self._as_named(site)
        if landmark := landmark_of(site):
            return landmark
        if site.callback and site.callback == self._framework.checkpoint_callback and not self._waits_for_gpu(site):
            return Activity.CHECKPOINT
        if has_frame(site, IN_A_LOADER):
            return self._within_a_loader(site)
        if site.below and site.below[-1].startswith(_COLLECTIVES):
            return Activity.COLLECTIVE
        if self._copies(site):
            return Activity.COPY
        return Activity.FEEDING if site.phase == "fetch" else self._within_a_step(site)

    def _as_named(self, site: Site) -> Activity:
        """For a site that has the name of its activity in place of frames."""
        activity = Activity.__members__.get((site.activity or "").upper(), Activity.UNKNOWN)
        if site.phase == "fetch" and activity not in (*LOADING, Activity.COPY):
            return Activity.FEEDING
        is_plain_work = activity in (*LAUNCHING, Activity.HOST_CODE) and activity is not Activity.BACKWARD
        return Activity.CALLBACK if is_plain_work and self._is_a_callback(site) else activity

    def _within_a_loader(self, site: Site) -> Activity:
        loaders = self._facts.loaders
        if not any(loader.num_workers for loader in loaders.values()):
            return Activity.DATASET
        if site.phase != "fetch":
            return Activity.RESTART
        if not (site.stage in loaders and loaders[site.stage].num_workers):
            return Activity.DATASET
        return Activity.WORKERS if has_frame(Site(below=site.below[-1:]), _ASLEEP) else Activity.HANDOVER

    def _within_a_step(self, site: Site) -> Activity:
        if self._reads_back(site):
            return Activity.SYNC
        if self._is_a_callback(site):
            return Activity.CALLBACK
        if is_in_backward(site):
            return Activity.BACKWARD
        if self._works_on_the_host(site):
            return Activity.HOST_CODE
        return Activity.LAUNCH if is_operation(site) else Activity.FRAMEWORK

    def _is_a_callback(self, site: Site) -> bool:
        return bool(site.callback) and site.callback not in self._framework.own_callbacks

    def _works_on_the_host(self, site: Site) -> bool:
        if in_a_host_library(site):
            return True
        if not site.file:
            return False
        if not site.below and not is_operation(site):
            return True
        if not self._facts.on_cuda:  # on the CPU, operations are the training itself
            return False
        if self._loops.run_over_data(site) or (site.loop_over is not None and not has_frame(site, IN_A_MODULE)):
            return not self._loops.holds_backward(lines_of(site)[0])
        return not site.below and self._too_slow_for_a_launch(site)

    def _too_slow_for_a_launch(self, site: Site) -> bool:
        sites = self._sites_by_call[_call_of(site)]
        seconds = sum(one.seconds for one in sites)
        if sum(one.seconds * (one.held_pct or 0) for one in sites) > MOSTLY_PCT * seconds:
            return True
        if all(one.blocked_pct is None for one in sites):
            return seconds > LONGEST_LAUNCH_SHARE * self._step_s
        return any(_blocks(one) for one in sites if not one.gpu_busy)

    def _waits_for_gpu(self, site: Site) -> bool:
        """Whether the host only waited here, so that this time is the GPU's."""
        if site.activity:
            return site.activity in ("sync", "copy")
        # In a loader, a long call while the GPU is busy is CPU work that overlaps it.
        if has_frame(site, IN_A_LOADER) and site.call not in (".cpu", ".cuda"):
            return False
        if site.gpu_busy is None:
            return self._reads_back(site) or self._copies(site)
        return site.gpu_busy and (self._seen_waiting(site) or (site.call in _READS_BACK and site.blocked_pct is None))

    def _seen_waiting(self, site: Site) -> bool:
        """A wait blocks while the GPU is busy, and only then. Work on the CPU takes as long either way."""
        if site.below and site.below[-1] in _ONLY_WAIT:  # with no core free, a probe may miss that they block
            return True
        if site.below and (site.below[-1].startswith(NEVER_WAITS) or not _may_touch_tensors(site)):
            return False
        if not site.below and not is_operation(site):
            return False
        sites = self._sites_by_call[_call_of(site)]
        busy_s = sum(one.seconds for one in sites if one.gpu_busy and _blocks(one))
        # A read-back in a loop is also seen many times with an idle GPU, each time briefly. That does not count.
        may_be_repeated = site.call in (*_READS_BACK, *MAY_READ_BACK, *_COPIES)
        idle_s = sum(one.seconds for one in sites if not one.gpu_busy and (_blocks(one) or not may_be_repeated))
        # A copy takes time of its own after its wait.
        return busy_s > (idle_s if site.call in _COPIES else BUSY_TO_IDLE * idle_s)

    def _reads_back(self, site: Site) -> bool:
        """Judged by how the call behaved with a busy GPU. If it never met one, by a name that only tensors have."""
        if not self._facts.on_cuda or (site.below and site.below[-1].startswith(NEVER_WAITS)):
            return False
        if any(one.gpu_busy and one.blocked_pct is not None for one in self._sites_by_call[_call_of(site)]):
            return self._seen_waiting(site)
        return site.call in _READS_BACK

    def _copies(self, site: Site) -> bool:
        if not self._facts.on_cuda:
            return False
        if has_frame(site, _MOVING):
            return True
        unprobed = all(one.blocked_pct is None for one in self._sites_by_call[_call_of(site)])
        loader = self._facts.loaders.get(site.stage)
        batch_is_on_the_host = bool(loader and loader.batch_mib)
        return site.call in _COPIES and (unprobed or batch_is_on_the_host or self._seen_waiting(site))


def _call_of(site: Site) -> tuple[object, ...]:
    return site.file, site.line, tuple(site.below[-1:]), site.call


def _blocks(site: Site) -> bool:
    return (site.blocked_pct or 0) >= MOSTLY_PCT


def _may_touch_tensors(site: Site) -> bool:
    package = package_of(site.below[-1])
    is_known = is_a_frameworks(site.below[-1]) or package in LAUNCHING_PACKAGES or package.startswith("torch")
    return is_known or site.call in (*_READS_BACK, *MAY_READ_BACK)

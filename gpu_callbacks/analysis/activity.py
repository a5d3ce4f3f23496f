"""Say what the host was doing at each sampled site, from its frames and from how its call behaved."""

from __future__ import annotations

from collections import defaultdict
from enum import Enum

from gpu_callbacks.analysis.advice.frameworks import Framework
from gpu_callbacks.model.facts import Fit, Line, Site
from gpu_callbacks.model.packages import is_a_frameworks, package_of


class Activity(Enum):
    LAUNCH = "launching the model's operations"
    BACKWARD = "launching the backward pass"
    FRAMEWORK = "the framework's own work"
    SYNC = "reading from the GPU"
    COPY = "copying to the GPU"
    COLLECTIVE = "waiting for other ranks"
    HOST_CODE = "Python or CPU work"
    CALLBACK = "a callback"
    CACHE = "clearing caches"
    CHECKPOINT = "saving"
    ANOMALY = "detecting anomalies"
    COMPILE = "compiling"
    DATASET = "the dataset and the collate function, which workers could run"
    SAMPLER = "choosing samples, which is never left to workers"
    FEEDING = "making batches outside a DataLoader"
    WORKERS = "waiting for workers"
    HANDOVER = "taking batches from workers, and pinning them"
    RESTART = "starting and stopping workers"
    UNKNOWN = "not sampled"


# The first row with a frame on the stack decides.
_LANDMARKS = {
    Activity.COMPILE: ("torch._dynamo.convert_frame.", "torch._inductor.compile_fx."),
    Activity.CHECKPOINT: (
        *("torch.serialization.save", "safetensors.torch.save", "torch.distributed.checkpoint.state_dict_saver."),
        *(".save_checkpoint", ".save_pretrained", "._save_checkpoint"),
        *("transformers.trainer.Trainer._save", "transformers.trainer._save"),  # Python 3.10 gives no class
    ),
    Activity.CACHE: ("torch.cuda.memory.empty_cache", "torch.accelerator.memory.empty_cache"),
    Activity.ANOMALY: ("torch.fx.traceback.format_stack",),
    Activity.RESTART: ("._shutdown_workers", "._get_iterator", "multiprocessing.popen_", "multiprocessing.process."),
    Activity.SAMPLER: ("torch.utils.data.sampler.", "torch.utils.data.distributed.", "._next_index", ".get_idxs"),
    Activity.DATASET: ("torch.utils.data._utils.fetch.",),
    Activity.HANDOVER: ("torch.multiprocessing.reductions.", "torch.utils.data._utils.pin_memory."),
}
_IN_A_LOADER = ("torch.utils.data.dataloader.",)
_ASLEEP = ("selectors.", "threading.", "queue.", ".poll", "._poll", ".wait")
_IN_A_MODULE = ("torch.nn.modules.",)
_BACKWARD = ("torch.autograd.graph._engine_run_backward", "torch.autograd.backward", "torch.autograd.grad")
_COLLECTIVES = ("torch.distributed.", "torch.nn.parallel.")
_MOVING = ("fastai.torch_core.to_device", ".move_data_to_device", ".batch_to", ".send_to_device")
_NEVER_WAITS = ("torch.nn.", "torch.optim.", "torch.autograd.", "fastai.optimizer.")
_WORKS_ON_THE_HOST = ("torchvision.transforms", "torchmetrics", "torchaudio", "kornia", "torch.utils.tensorboard")
_LAUNCHERS = ("torch", "einops", "triton", "transformers", "timm", "torchvision", "diffusers", "peft")
_STANDS_BETWEEN = ("contextlib", "functools", "typing", "abc", "collections", "inspect", "enum")
_READS_BACK = (".item", ".cpu", ".synchronize", "torch._C._cuda_synchronize")
_MAY_READ_BACK = (".tolist", ".nonzero", "float", "int", "bool", "if", "format", "min", "max", "any", "all", "print")
_COPIES = (".to", ".cuda", ".to(non_blocking)", ".cuda(non_blocking)")
_ON_ANY_VALUE = ("[]", "operator", "call", "len", "range", "isinstance", "zip", "enumerate", "tuple", "list")
_AS_JUDGED_BY_OLDER_RELEASES = {
    "python": Activity.HOST_CODE,
    "torch": Activity.LAUNCH,
    "op": Activity.LAUNCH,
    "loader": Activity.DATASET,
    **{activity.name.lower(): activity for activity in Activity},
}
_AS_TRACED = {
    "full queue": Activity.LAUNCH,
    "copy": Activity.COPY,
    "blocking copy": Activity.COPY,
    "read-back": Activity.SYNC,
    "synchronize": Activity.SYNC,
    "collective": Activity.COLLECTIVE,
    "workers": Activity.WORKERS,
    "fetch": Activity.DATASET,
    "cpu operator": Activity.HOST_CODE,
    "free": Activity.CACHE,
    "compile": Activity.COMPILE,
}
_TRACED_WAITS = ("full queue", "blocking copy", "read-back", "synchronize", "collective", "allocate")
LONGEST_LAUNCH_SHARE = 0.2  # of the step: where calls cannot be probed, a line that takes more is no launch


def has_frame(site: Site, names: tuple[str, ...]) -> bool:
    """A name matches the start of a frame's, or its end if it begins with a dot."""
    endings = tuple(name for name in names if name.startswith("."))
    return any(frame.startswith(names) or frame.endswith(endings) for frame in site.above + site.below)


def calls_a_module(site: Site) -> bool:
    return any(name.startswith((*_IN_A_MODULE, "torch.optim.")) for name in site.below)


def is_a_hook(site: Site) -> bool:
    """Whether the backward pass called the user's innermost line."""
    return any(name.startswith(_BACKWARD) for name in site.above)


def lines_of(site: Site) -> list[Line]:
    """The user's lines, innermost first."""
    own = Line(site.file or "", site.line or 0, site.function or "", site.source, site.loop_over)
    return [own, *site.callers] if site.file else []


def library_of(site: Site) -> str | None:
    """The function that the user's line called, or with no such line, the first that is not the framework's."""
    others = [name for name in site.below if not (is_a_frameworks(name) or package_of(name) in _STANDS_BETWEEN)]
    foreign = [name for name in others if not name.startswith("torch.utils.data.") and "<" not in name]
    if site.library or foreign:
        return site.library or foreign[0]
    return site.below[-1].partition(".<")[0] if site.below else None


def _is_long(site: Site) -> bool:
    return (site.blocked_pct or 0) >= 50


def _call_of(site: Site) -> tuple[object, ...]:
    return site.file, site.line, tuple(site.below[-1:]), site.call


class Activities:
    """Judges the sites of one fit. A call is known by all of its sightings, with the GPU busy and idle."""

    def __init__(self, fit: Fit, framework: Framework) -> None:
        self._fit, self._framework = fit, framework
        self._sightings: defaultdict[tuple[object, ...], list[Site]] = defaultdict(list)
        for site in fit.sites:
            self._sightings[_call_of(site)].append(site)
        self._step_s = sum(site.seconds for site in fit.sites if site.phase == "step")
        self._fetches_were_seen = any(site.phase == "fetch" for site in fit.sites)
        # A loop that holds the backward pass runs over micro-batches or optimisers, not over samples.
        self._training_loops = {_loop_of(line) for site in fit.sites for line in _lines_that_call_backward(site)}

    def of(self, site: Site) -> Activity:
        if site.activity:
            return self._as_stored(site)
        if site.call == "gc.collect":
            return Activity.CACHE
        for activity, names in _LANDMARKS.items():
            if has_frame(site, names) and (activity is not Activity.RESTART or has_frame(site, _IN_A_LOADER)):
                return activity
        if site.operation:
            return self._as_traced(site)
        if site.callback and site.callback == self._framework.checkpoint_callback and not self.waits_for_gpu(site):
            return Activity.CHECKPOINT
        if has_frame(site, _IN_A_LOADER):
            return self._within_a_loader(site)
        if site.below and site.below[-1].startswith(_COLLECTIVES):
            return Activity.COLLECTIVE
        if self._copies(site):
            return Activity.COPY
        if site.phase == "fetch":
            return Activity.FEEDING
        return self._within_a_step(site)

    def waits_for_gpu(self, site: Site) -> bool:
        """Whether the host only waited here, so that this time is the GPU's."""
        if site.activity:
            return site.activity in ("sync", "copy")
        if site.operation:
            return site.operation in _TRACED_WAITS
        if has_frame(site, _IN_A_LOADER) and site.call not in (".cpu", ".cuda"):  # the queue hides long CPU work too
            return False
        if site.gpu_busy is None:
            return self._reads_back(site) or self._copies(site)
        return site.gpu_busy and (self._seen_waiting(site) or (site.call in _READS_BACK and site.blocked_pct is None))

    def loops_over_data(self, site: Site) -> bool:
        """Whether it is in a Python loop whose length may grow with the batch."""
        return any(line.loop_over and _loop_of(line) not in self._training_loops for line in lines_of(site))

    def is_operation(self, site: Site) -> bool:
        """Whether it is in a call that could launch work on the GPU."""
        if site.below:
            return self._in_launching_code(site)
        call = site.call or "call"
        return call.startswith((".", "torch.")) or call in (*_ON_ANY_VALUE, *_MAY_READ_BACK)

    def _as_stored(self, site: Site) -> Activity:
        activity = _AS_JUDGED_BY_OLDER_RELEASES.get(site.activity or "", Activity.UNKNOWN)
        if activity is Activity.DATASET and self._has_workers(site):
            return Activity.WORKERS if site.phase == "fetch" else Activity.RESTART
        if site.phase == "fetch" and activity not in (Activity.DATASET, Activity.COPY):
            return Activity.FEEDING
        if self._is_a_callback(site) and activity in (Activity.HOST_CODE, Activity.LAUNCH, Activity.FRAMEWORK):
            return Activity.CALLBACK
        return Activity.HOST_CODE if site.activity == "op" and self._too_slow_for_a_launch(site) else activity

    def _as_traced(self, site: Site) -> Activity:
        if site.operation in ("launch", "pause", "lone pause"):
            return self._in_python(site)
        activity = _AS_TRACED.get(site.operation or "", Activity.UNKNOWN)
        return Activity.DATASET if site.phase == "fetch" and activity is Activity.SYNC else activity

    def _in_python(self, site: Site) -> Activity:
        """In a trace, within or between operators. A pause is other work, unless its stack shows otherwise."""
        if site.below and site.below[-1].startswith(_BACKWARD):
            return Activity.BACKWARD
        if site.below and site.below[0].startswith("torch.profiler."):
            return Activity.UNKNOWN
        if site.file and self._in_a_host_library(site):
            return Activity.HOST_CODE
        if site.operation == "launch" or self._in_launching_code(site):
            return Activity.LAUNCH
        if site.below and (not site.file or is_a_frameworks(site.below[-1])):
            return Activity.FRAMEWORK
        # With no stack, label or DataLoader, a pause may as well be the wait for a batch.
        return Activity.HOST_CODE if site.file or site.library or self._fetches_were_seen else Activity.UNKNOWN

    def _has_workers(self, site: Site) -> bool:
        loader = self._fit.loaders.get(site.stage)
        return bool(loader and loader.num_workers)

    def _within_a_loader(self, site: Site) -> Activity:
        if not any(loader.num_workers for loader in self._fit.loaders.values()):
            return Activity.DATASET
        if site.phase != "fetch":
            return Activity.RESTART
        if not self._has_workers(site):
            return Activity.DATASET
        asleep = has_frame(Site(below=site.below[-1:]), _ASLEEP)
        return Activity.WORKERS if asleep else Activity.HANDOVER

    def _within_a_step(self, site: Site) -> Activity:
        if self._reads_back(site):
            return Activity.SYNC
        if self._is_a_callback(site):
            return Activity.CALLBACK
        if site.below and site.below[-1].startswith(_BACKWARD):
            return Activity.BACKWARD
        if self._works_on_the_host(site):
            return Activity.HOST_CODE
        return Activity.LAUNCH if self.is_operation(site) else Activity.FRAMEWORK

    def _is_a_callback(self, site: Site) -> bool:
        return bool(site.callback) and site.callback not in self._framework.own_callbacks

    def _works_on_the_host(self, site: Site) -> bool:
        if self._in_a_host_library(site):
            return True
        if not site.file:
            return False
        if not site.below and not self.is_operation(site):
            return True
        if not self._fit.on_cuda:  # then operations are the training itself
            return False
        if self.loops_over_data(site) or (site.loop_over is not None and not has_frame(site, _IN_A_MODULE)):
            return _loop_of(lines_of(site)[0]) not in self._training_loops
        return not site.below and self._too_slow_for_a_launch(site)

    def _in_a_host_library(self, site: Site) -> bool:
        if any(name.startswith(_WORKS_ON_THE_HOST) for name in site.below):
            return True
        if calls_a_module(site):
            return False
        packages = {package_of(name) for name in site.below if not is_a_frameworks(name)} - set(_STANDS_BETWEEN)
        in_a_model = any(name.startswith(_IN_A_MODULE) for name in site.above)
        return bool(packages - set(_LAUNCHERS if in_a_model else ("torch", "einops", "triton")))

    def _in_launching_code(self, site: Site) -> bool:
        in_torch = any(package_of(name) in _LAUNCHERS or name.startswith(_NEVER_WAITS) for name in site.below)
        return in_torch and not self._in_a_host_library(site)

    def _too_slow_for_a_launch(self, site: Site) -> bool:
        sightings = self._sightings[_call_of(site)]
        seconds = sum(one.seconds for one in sightings)
        if sum(one.seconds * (one.held_pct or 0) for one in sightings) > 50 * seconds:
            return True
        if all(one.blocked_pct is None for one in sightings):
            return self._fit.on_cuda and seconds > LONGEST_LAUNCH_SHARE * self._step_s
        return any(_is_long(one) for one in sightings if not one.gpu_busy)

    def _seen_waiting(self, site: Site) -> bool:
        """A wait blocks while the GPU is busy, and only then. Work on the CPU takes as long either way."""
        if site.below and (site.below[-1].startswith(_NEVER_WAITS) or not self._may_touch_tensors(site)):
            return False
        if not site.below and not self.is_operation(site):
            return False
        sightings = self._sightings[_call_of(site)]
        busy_s = sum(one.seconds for one in sightings if one.gpu_busy and _is_long(one))
        # Only a call that is known to read back may also be seen, many times over, with nothing to wait for.
        may_be_repeated = site.call in (*_READS_BACK, *_MAY_READ_BACK, *_COPIES)
        idle_s = sum(one.seconds for one in sightings if not one.gpu_busy and (_is_long(one) or not may_be_repeated))
        return busy_s > (idle_s if site.call in _COPIES else 4 * idle_s)

    def _may_touch_tensors(self, site: Site) -> bool:
        package = package_of(site.below[-1])
        known = is_a_frameworks(site.below[-1]) or package in _LAUNCHERS or package.startswith("torch")
        return known or site.call in (*_READS_BACK, *_MAY_READ_BACK)

    def _reads_back(self, site: Site) -> bool:
        """By how it behaved. A name counts only if tensors alone have it, and the call never met a busy GPU."""
        if not self._fit.on_cuda or (site.below and site.below[-1].startswith(_NEVER_WAITS)):
            return False
        sightings = self._sightings[_call_of(site)]
        if any(one.gpu_busy and one.blocked_pct is not None for one in sightings):
            return self._seen_waiting(site)
        return site.call in _READS_BACK

    def _copies(self, site: Site) -> bool:
        if not self._fit.on_cuda:
            return False
        if has_frame(site, _MOVING):
            return True
        unprobed = all(one.blocked_pct is None for one in self._sightings[_call_of(site)])
        loader = self._fit.loaders.get(site.stage)
        batch_is_on_the_host = bool(loader and loader.batch_mib)
        return site.call in _COPIES and (unprobed or batch_is_on_the_host or self._seen_waiting(site))


def _lines_that_call_backward(site: Site) -> list[Line]:
    if is_a_hook(site):
        return site.callers[-1:]
    return lines_of(site) if has_frame(site, _BACKWARD) else []


def _loop_of(line: Line) -> tuple[str, str, str | None]:
    return line.file, line.function, line.loop_over

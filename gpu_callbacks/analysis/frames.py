"""What the frames of one site show, whichever instrument saw them."""

from __future__ import annotations

from gpu_callbacks.analysis.activity import Activity
from gpu_callbacks.model.facts import Line, Site
from gpu_callbacks.model.packages import LOADER_MODULES, is_a_frameworks, package_of, transform_in

# Where Trainer brings an evaluation's outputs to the CPU, and joins them to all the earlier ones.
JOINS_PREDICTIONS = (".to_cpu_and_numpy",)
# Frames that name the activity by themselves. The first row with a frame on the stack decides.
_LANDMARKS = {
    Activity.COMPILE: ("torch._dynamo.convert_frame.", "torch._inductor.compile_fx."),
    Activity.CHECKPOINT: (
        *("torch.serialization.save", "safetensors.torch.save", "torch.distributed.checkpoint.state_dict_saver."),
        *(".save_checkpoint", ".save_pretrained", "._save_checkpoint"),
        *("transformers.trainer.Trainer._save", "transformers.trainer._save"),  # Python 3.10 gives no class
    ),
    Activity.HOST_CODE: JOINS_PREDICTIONS,
    Activity.CACHE: ("torch.cuda.memory.empty_cache", "torch.accelerator.memory.empty_cache"),
    Activity.ANOMALY: ("torch.fx.traceback.format_stack",),
    Activity.RESTART: ("._shutdown_workers", "._get_iterator", "multiprocessing.popen_", "multiprocessing.process."),
    Activity.SAMPLER: ("torch.utils.data.sampler.", "torch.utils.data.distributed.", "._next_index", ".get_idxs"),
    Activity.DATASET: ("torch.utils.data._utils.fetch.",),
    Activity.HANDOVER: ("torch.multiprocessing.reductions.", "torch.utils.data._utils.pin_memory."),
}
IN_A_LOADER = tuple(f"{module}." for module in LOADER_MODULES)
IN_A_MODULE = ("torch.nn.modules.",)
NEVER_WAITS = ("torch.nn.", "torch.optim.", "torch.autograd.", "fastai.optimizer.")
LAUNCHING_PACKAGES = ("torch", "einops", "triton", "transformers", "timm", "torchvision", "diffusers", "peft")
MAY_READ_BACK = (".tolist", ".nonzero", "float", "int", "bool", "if", "format", "min", "max", "any", "all", "print")
_ON_ANY_VALUE = ("[]", "operator", "call", "len", "range", "isinstance", "zip", "enumerate", "tuple", "list")
_BACKWARD = ("torch.autograd.graph._engine_run_backward", "torch.autograd.backward", "torch.autograd.grad")
_WORKS_ON_THE_HOST = ("torchvision.transforms", "torchmetrics", "torchaudio", "kornia", "torch.utils.tensorboard")
_PASSES_CALLS_ON = ("contextlib", "functools", "typing", "abc", "collections", "inspect", "enum")


def has_frame(site: Site, names: tuple[str, ...]) -> bool:
    """A name matches the start of a frame's name, or its end if it begins with a dot."""
    endings = tuple(name for name in names if name.startswith("."))
    return any(frame.startswith(names) or frame.endswith(endings) for frame in site.above + site.below)


def landmark_of(site: Site) -> Activity | None:
    if site.call == "gc.collect":
        return Activity.CACHE
    for activity, names in _LANDMARKS.items():
        if has_frame(site, names) and (activity is not Activity.RESTART or has_frame(site, IN_A_LOADER)):
            return activity
    return None


def lines_of(site: Site) -> list[Line]:
    """The user's lines, innermost first."""
    own = Line(site.file or "", site.line or 0, site.function or "", site.source, site.loop_over)
    return [own, *site.callers] if site.file else []


def library_of(site: Site) -> str | None:
    """The function that the user's line called. With no such line, the first function that is not the framework's.

    A transform comes before the dataset or the pipeline that only ran it.
    """
    others = [name for name in site.below if not (is_a_frameworks(name) or package_of(name) in _PASSES_CALLS_ON)]
    foreign = [name for name in others if not name.startswith(("torch.utils.data.", "torchdata.")) and "<" not in name]
    if site.library or foreign:
        return site.library or next(filter(transform_in, foreign), foreign[0])
    return site.below[-1].partition(".<")[0] if site.below else None


def calls_a_module(site: Site) -> bool:
    return any(name.startswith((*IN_A_MODULE, "torch.optim.")) for name in site.below)


def is_in_backward(site: Site) -> bool:
    return bool(site.below) and site.below[-1].startswith(_BACKWARD)


def is_a_hook(site: Site) -> bool:
    """Whether the backward pass called the user's innermost line."""
    return any(name.startswith(_BACKWARD) for name in site.above)


def in_a_host_library(site: Site) -> bool:
    """Whether it is in a library that works on the CPU. That includes transformers, unless a model called it."""
    if any(name.startswith(_WORKS_ON_THE_HOST) for name in site.below):
        return True
    if calls_a_module(site) or has_frame(site, ("torch.distributions.",)):
        return False
    packages = {package_of(name) for name in site.below if not is_a_frameworks(name)} - set(_PASSES_CALLS_ON)
    in_a_model = any(name.startswith(IN_A_MODULE) for name in site.above)
    return bool(packages - set(LAUNCHING_PACKAGES if in_a_model else ("torch", "einops", "triton")))


def in_launching_code(site: Site) -> bool:
    in_torch = any(package_of(name) in LAUNCHING_PACKAGES or name.startswith(NEVER_WAITS) for name in site.below)
    return in_torch and not in_a_host_library(site)


def is_operation(site: Site) -> bool:
    """Whether it is in a call that could launch work on the GPU."""
    if site.below:
        return in_launching_code(site)
    call = site.call or "call"
    return call.startswith((".", "torch.")) or call in (*_ON_ANY_VALUE, *MAY_READ_BACK)


class Loops:
    """Tells loops over data from loops that hold the backward pass, which run over micro-batches or optimisers."""

    def __init__(self, sites: list[Site]) -> None:
        self._holding_backward = {loop_of(line) for site in sites for line in _lines_that_call_backward(site)}

    def holds_backward(self, line: Line) -> bool:
        return loop_of(line) in self._holding_backward

    def run_over_data(self, site: Site) -> bool:
        """Whether the site is in a Python loop whose length may grow with the batch."""
        return any(line.loop_over and not self.holds_backward(line) for line in lines_of(site))


def _lines_that_call_backward(site: Site) -> list[Line]:
    if is_a_hook(site):
        return site.callers[-1:]
    return lines_of(site) if has_frame(site, _BACKWARD) else []


def loop_of(line: Line) -> tuple[str, str, str | None]:
    return line.file, line.function, line.loop_over

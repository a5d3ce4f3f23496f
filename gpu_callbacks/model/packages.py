"""Whose code a function is, by its file and its name."""

import os
import re

# These run the user's code, and their own time in a step is overhead that the user did not ask for.
FRAMEWORKS = (
    *("fastai", "fastcore", "fastprogress", "fasttransform", "plum", "accelerate", "gpu_callbacks"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "keras"),
)
# These packages also hold models and tokenizers, so only some of their modules are a framework.
_TRAINERS = (
    *("transformers.trainer", "transformers.training_args", "transformers.utils."),
    *("trl.trainer.", "sentence_transformers.trainer."),
)
# The modules in which loaders start their workers and take batches from them.
LOADER_MODULES = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader")
# These fetch a whole batch with one index into each array, and not a sample at a time.
KERAS_ARRAYS = "keras.src.trainers.data_adapters.array_"
SLICING_BATCHES = ("fastai.tabular.", KERAS_ARRAYS)
COLLECTORS = (".collect_rollouts", ".rollout")  # the functions that run rollouts in stable-baselines3 and TorchRL
_TORCH_WRAPPERS = ("__torch_function__", "handle_torch_function", "_wrapped_call_impl", "decorate_context")
_NUMPY_DISPATCHER = "<__array_function__ internals>"  # the file of a frame around most functions before NumPy 1.25
INSTALLED_PREFIX = re.compile(r".*(?:-packages|/lib/python3[.\d]*t?)/", re.IGNORECASE)  # of a path with forward slashes
GENERATED_MODULE = "torch.generated"  # stands for the module of such code, which has a random name or none
# Inductor's cache, in any folder, holds ab/cab….py, named by a hash of 51 characters. The other two are torch.fx's.
_GENERATED = re.compile(r"(?:^|[/\\])(\w\w)[/\\]c\1[a-z2-7]{49}\.py$|^<eval_with_key|^fx_generated_")
_TRANSFORM = re.compile(
    r".*\.(?:transforms|augment\w*)\.(?:.*\.)?([A-Z]\w*)\.(?:__call__|forward|encodes|apply|transform)"
)
_RUNS_OTHER_TRANSFORMS = re.compile(r".*(?:Compose|Sequential|Transform|Of)|Random(?:Apply|Choice|Order)")
_CLOUDPICKLED = "<dynamic-code>"  # the file of a function that was sent to this process, as Ray and Dask do
_STDLIB = os.path.normcase(os.path.dirname(os.__file__) + os.sep)


def is_users_code(file: str, module: str | None = None) -> bool:
    """As opposed to a library's, Python's own, or generated code.

    `module` is the code's `__name__`, where known. It tells `python -c` from a library's `exec`, and shows a framework
    that was installed from a checkout.
    """
    if is_generated(file) or package_of(module or "") in (*FRAMEWORKS, "torch"):
        return False
    if file.startswith("<") and module:
        return module == "__main__" or file == _CLOUDPICKLED
    if file.startswith("<"):  # most others are a notebook's cells
        return not file.startswith(("<frozen", "<string>"))
    return not (is_installed(file) or os.path.normcase(file).startswith(_STDLIB))


def is_installed(file: str) -> bool:
    return INSTALLED_PREFIX.match(file.replace("\\", "/")) is not None


def is_generated(file: str) -> bool:
    return _GENERATED.search(file) is not None


def is_a_frameworks(function: str) -> bool:
    return package_of(function) in FRAMEWORKS or function.startswith(_TRAINERS)


def transform_in(function: str) -> str | None:
    """The name of the class, if this is the method that runs one of a library's transforms of samples."""
    found = _TRANSFORM.fullmatch(function)
    return found[1] if found and not _RUNS_OTHER_TRANSFORMS.fullmatch(found[1]) else None


def only_passes_a_call_on(file: str, function: str) -> bool:
    return function in _TORCH_WRAPPERS or file == _NUMPY_DISPATCHER


def package_of(name: str) -> str:
    return name.partition(".")[0]

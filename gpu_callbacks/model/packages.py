"""Whose code a function is, by its name."""

# These run the user's code, and their own time in a step is overhead that the user did not ask for.
FRAMEWORKS = (
    *("fastai", "fastcore", "fastprogress", "fasttransform", "plum", "accelerate", "gpu_callbacks"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"),
)
# These packages also hold models and tokenizers, so only some of their modules are a framework.
_TRAINERS = (
    *("transformers.trainer", "transformers.training_args", "transformers.utils."),
    *("trl.trainer.", "sentence_transformers.trainer."),
)
_TORCH_WRAPPERS = ("__torch_function__", "handle_torch_function", "_wrapped_call_impl", "decorate_context")
_NUMPY_DISPATCHER = "<__array_function__ internals>"  # the file of a frame around most functions before NumPy 1.25


def is_a_frameworks(function: str) -> bool:
    return package_of(function) in FRAMEWORKS or function.startswith(_TRAINERS)


def only_passes_a_call_on(file: str, function: str) -> bool:
    return function in _TORCH_WRAPPERS or file == _NUMPY_DISPATCHER


def package_of(name: str) -> str:
    return name.partition(".")[0]

"""Whose code a function is, by its name."""

# These run the user's code, and their own time in a step is overhead that the user did not ask for.
FRAMEWORKS = (
    *("fastai", "fastcore", "fastprogress", "fasttransform", "plum", "accelerate", "gpu_callbacks"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"),
)


def package_of(name: str) -> str:
    return name.partition(".")[0]

"""What the package raises and warns."""


class CPUFallbackWarning(UserWarning):
    """Training is about to run without the GPU."""


class CPUFallbackError(RuntimeError):
    """Training was about to run without the GPU, and `on_cpu="raise"` was set."""


class InputError(ValueError):
    """A file or an argument cannot be used. The message is one line that names the cause."""

"""The check before the first batch, which is also `check()` and `gpudiag check`."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, TextIO

from gpu_callbacks.analysis.advice.wheels import has_kernels
from gpu_callbacks.live.console import say
from gpu_callbacks.model.containment import log
from gpu_callbacks.model.errors import CPUFallbackWarning, InputError
from gpu_callbacks.model.facts import Fit
from gpu_callbacks.model.ids import matches
from gpu_callbacks.record.machine import describe_machine, probe_cuda

if TYPE_CHECKING:
    from gpu_callbacks.render.report import Report


def fallback_message(fit: Fit) -> str | None:
    if "cpu" in fit.ignore or _plainly_works(fit):
        return None
    from gpu_callbacks.analysis.rules.cpu import why_no_gpu  # it imports pandas, which a sound fit need not wait for

    finding = why_no_gpu(fit)
    if finding is None or matches(finding.id, fit.ignore):
        return None
    return f"[{finding.id}] {finding.title}. {finding.detail}\nFix: {finding.fix}"


def _plainly_works(fit: Fit) -> bool:
    """Whether there is a GPU that this PyTorch can run on, and no model was seen on the CPU."""
    cuda = fit.cuda
    if cuda is None or fit.device == "cpu" or not (cuda.device_count or cuda.other_gpu):
        return False
    return cuda.capability is None or has_kernels(
        cuda.arch_list, cuda.capability, fit.machine.versions.get("torch_cuda")
    )


def warn(message: str, stream: TextIO | None = None) -> None:
    """Print it if there is a stream, since somebody else's script may have turned all warnings off."""
    if stream:
        say(f"GPUDiag: {message}", stream)
        return
    try:
        # With no registry it shows on every fit, where warn() would show it once.
        warnings.warn_explicit(message, CPUFallbackWarning, "GPUDiag", 0, module="gpu_callbacks")
    except CPUFallbackWarning:  # warnings are errors here, but only on_cpu="raise" may stop a fit
        log(message)


def check_interpreter() -> Report:
    from gpu_callbacks.analysis.rules.cpu import why_no_gpu
    from gpu_callbacks.model.tables import SAMPLE_COLUMNS, STEP_COLUMNS, RunData, table
    from gpu_callbacks.render.report import report_on

    try:
        import torch
    except (ImportError, OSError) as error:
        raise InputError(f"PyTorch cannot be imported in this interpreter: {error}") from error
    fit = Fit(source="check", machine=describe_machine(), finished=True)
    fit.cuda = cuda = probe_cuda(fit.machine, None)
    if why_no_gpu(fit):
        fit.device = "cpu"
    else:
        fit.device = cuda.other_gpu if cuda.other_gpu in ("mps", "xpu") else "cuda:0"
        if torch.cuda.is_initialized():
            names = [torch.cuda.get_device_name(0)]
        else:
            names = list({gpu.name or "" for gpu in fit.machine.gpus})
        fit.machine.versions["gpu"] = " or ".join(sorted(names))
    return report_on(RunData([fit], table(STEP_COLUMNS), table(SAMPLE_COLUMNS)))

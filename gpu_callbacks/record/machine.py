"""Describe the machine, and find out whether CUDA starts on it, or where it fails."""

from __future__ import annotations

import os
import platform
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from gpu_callbacks.analysis.advice.wheels import BUILT_FOR_ONE_TORCH, RELEASED_WITH_TORCH, has_kernels
from gpu_callbacks.model.facts import Cuda, Gpu, Machine
from gpu_callbacks.model.version import __version__
from gpu_callbacks.record.background import Call
from gpu_callbacks.record.card.nvml import Nvml
from gpu_callbacks.record.host.resources import Cores, free_ram_mib, free_shared_memory_mib

PROBE_TIMEOUT_S = 5.0  # a driver that has to wake its cards takes seconds to answer, and a hung one never does
_NVIDIA_VENDOR_ID, _DISPLAY_CLASS = "0x10de", "0x03"  # as the PCI bus gives them
_SERVICES = {  # Kaggle's image is built on Colab's, so it comes first
    "Kaggle": ("KAGGLE_KERNEL_RUN_TYPE",),
    "Colab": ("COLAB_RELEASE_TAG", "COLAB_GPU"),
    "SageMaker": ("SAGEMAKER_APP_TYPE", "SAGEMAKER_INTERNAL_IMAGE_URI", "SM_CURRENT_HOST", "SM_TRAINING_ENV"),
}
_PACKAGES = ("torch", "fastai", "lightning", "pytorch_lightning", "transformers", "numpy")
_SLURM_GPUS = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE")
_DRIVER_PROBE = """
import ctypes, sys
cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
count, version = ctypes.c_int(), ctypes.c_int()
if not (cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)) or cuda.cuDriverGetVersion(ctypes.byref(version))):
    print(count.value, version.value // 1000)
"""


def describe_machine() -> Machine:
    """What can be said without touching CUDA or NVML."""
    versions = {"python": platform.python_version(), "gpu_callbacks": __version__}
    for name in (*_PACKAGES, *RELEASED_WITH_TORCH):
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions[name] = str(version)
    if (torch := sys.modules.get("torch")) and torch.version.cuda:
        versions["torch_cuda"] = torch.version.cuda
    cores = Cores()
    return Machine(
        system=platform.system(),
        architecture=platform.machine(),
        executable=sys.executable,
        notebook="ipykernel" in sys.modules,
        service=next((name for name, marks in _SERVICES.items() if any(mark in os.environ for mark in marks)), None),
        container=os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv"),
        wsl="microsoft" in platform.release().lower(),
        slurm_job="SLURM_JOB_ID" in os.environ,
        slurm_gave_gpus=any(os.environ.get(name) for name in _SLURM_GPUS),
        cores=cores.count,
        physical_cores=cores.physical(),
        ram_free_mib=free_ram_mib(),
        shm_free_mib=free_shared_memory_mib(),
        versions=versions,
    )


def probe_cuda(machine: Machine, device: str | None, asked_before: bool = False) -> Cuda:
    """Fills in the machine's cards and driver too. `asked_before`: the framework has called `is_available()`."""
    import torch

    cuda = Cuda(visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"), other_gpu=_other_gpu())
    if cuda.other_gpu:
        return cuda
    if torch.version.cuda:
        cuda.arch_list = (torch._C._cuda_getArchFlags() or "").split()  # get_arch_list() would start CUDA
    on_cuda = (device or "").startswith("cuda")
    if on_cuda and torch.cuda.is_initialized():
        _ask_torch(cuda, device)
        if cuda.capability is None or has_kernels(cuda.arch_list, cuda.capability, torch.version.cuda):
            return cuda
    cuda.nvml_error, versions, machine.gpus = Call(_ask_nvml).result(PROBE_TIMEOUT_S) or ("timeout", {}, [])
    machine.versions |= versions | _installed_companions(imported=machine.versions)
    cuda.nvidia_hardware = bool(machine.gpus) or has_nvidia_card()
    cuda.emulated = machine.architecture == "x86_64" and "ARM64" in platform.version()
    if not torch.version.cuda:
        return cuda
    must_ask = on_cuda or torch.cuda.is_initialized() or (asked_before and not torch.cuda.is_available())
    if not must_ask and machine.gpus and (count := _count_in_child(torch.version.cuda)):
        capabilities = {gpu.capability for gpu in machine.gpus}
        cuda.device_count, cuda.capability = count, capabilities.pop() if len(capabilities) == 1 else None
    else:
        _ask_torch(cuda, device if on_cuda else None)
    return cuda


def has_nvidia_card(devices: Path = Path("/sys/bus/pci/devices")) -> bool:
    """The PCI bus shows a card that has no driver, also inside a container."""
    try:
        return any(
            vendor.read_text().strip() == _NVIDIA_VENDOR_ID
            and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
            for vendor in devices.glob("*/vendor")
        )
    except OSError:
        return False


def _installed_companions(imported: dict[str, str]) -> dict[str, str]:
    """The versions of the packages that installing another torch would break, imported or not."""
    versions = {}
    for name in (*RELEASED_WITH_TORCH, *BUILT_FOR_ONE_TORCH):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = imported.get(name) or metadata.version(name)
    return versions


def _other_gpu() -> str | None:
    import torch

    if torch.version.hip and torch.cuda.is_available():
        return "rocm"
    if torch.backends.mps.is_available():
        return "mps"
    return "xpu" if getattr(torch.version, "xpu", None) and torch.xpu.is_available() else None


def _ask_nvml() -> tuple[str | None, dict[str, str], list[Gpu]]:
    nvml = Nvml()
    try:
        return nvml.error, nvml.versions(), [card.describe() for card in nvml.cards()]
    finally:
        nvml.close()


def _ask_torch(cuda: Cuda, device: str | None) -> None:
    import torch

    try:
        torch.cuda.init()  # raises the cause every time; is_available() warns once
        cuda.device_count = torch.cuda.device_count()
        cuda.capability = "{}.{}".format(*torch.cuda.get_device_capability(device or 0))
    except Exception as error:
        cuda.device_count, cuda.error = 0, " ".join(str(error).split())


def _count_in_child(torch_cuda: str) -> int:
    """Count the usable GPUs in a child process. Starting CUDA in this one would break `ddp_notebook`'s later fork."""
    if getattr(sys, "frozen", False):
        return 0
    try:
        command = [sys.executable, "-IS", "-c", _DRIVER_PROBE]
        answer = subprocess.run(command, capture_output=True, timeout=PROBE_TIMEOUT_S, check=True).stdout
        count, driver_major = map(int, answer.split())
    except (OSError, ValueError, subprocess.SubprocessError):
        return 0
    return count if driver_major >= int(torch_cuda.split(".")[0]) else 0

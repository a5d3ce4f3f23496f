"""Which build of PyTorch runs on which driver and card, from PyTorch's release matrix and NVIDIA's release notes."""

from __future__ import annotations

import re
import shlex
import subprocess

from packaging.version import InvalidVersion, Version

from gpu_callbacks.model.facts import Machine

LEAST_DRIVER = {11: ("450.80.02", "452.39"), 12: ("525.60.13", "528.33"), 13: ("580.65.06", "580")}  # Linux, Windows
BUILDS = {
    (2, 5): (118, 121, 124),
    (2, 6): (118, 124, 126),
    (2, 7): (118, 126, 128),
    (2, 8): (126, 128),
    (2, 9): (126, 128, 130),
    (2, 10): (126, 128, 130),
    (2, 11): (126, 128, 130),
    (2, 12): (126, 130),
    (2, 13): (126, 130),
    (2, 14): (126, 130),
}
RELEASED_WITH_TORCH = ("torchvision", "torchaudio")  # so each of its indexes has them
BUILT_FOR_ONE_TORCH = ("torchcodec", "torchao", "xformers", "flash-attn")
FIRST_WITH_TENSOR_CORES, FIRST_WITH_BF16 = 7, 8  # the major numbers of their compute capabilities
# Compute capabilities, without the dot. CUDA 13 renamed Thor's from 10.1 to 11.0.
JETSON_NANO, JETSON_TX2, JETSON_XAVIER, JETSON_ORIN, JETSON_THOR = 53, 62, 72, 87, (101, 110)
JETSONS = (JETSON_NANO, JETSON_TX2, JETSON_XAVIER, JETSON_ORIN)
JETSON_BUILDS = "https://docs.nvidia.com/deeplearning/frameworks/install-pytorch-jetson-platform/"
PICKER = "https://pytorch.org/get-started/locally/"


def major(version: str | None) -> int | None:
    return int(found[0]) if (found := re.match(r"\d+", version or "")) else None


def _number(capability: str) -> int:
    return int(capability.replace(".", ""))


def has_kernels(arch_list: list[str], capability: str, torch_cuda: str | None) -> bool:
    """PTX, listed as `compute_80`, runs on any later card. Binary code is listed as `sm_80`."""
    card = _number(capability)
    built = [(found[1], int(found[2])) for arch in arch_list if (found := re.match(r"(sm|compute)_(\d+)", arch))]
    return not built or any(
        arch <= card if kind == "compute" else _binary_runs(arch, card, torch_cuda or "") for kind, arch in built
    )


def _binary_runs(arch: int, card: int, torch_cuda: str) -> bool:
    """It runs on later cards of its own generation, except that Jetson boards have code of their own."""
    if arch in JETSON_THOR or card in JETSON_THOR:
        return arch in JETSON_THOR and card in JETSON_THOR
    takes_common_code = card in (JETSON_XAVIER, JETSON_ORIN) and not is_older(torch_cuda, "13.2")
    if arch in JETSONS or (card in JETSONS and not takes_common_code):
        return arch == card
    return arch <= card and arch // 10 == card // 10


def is_older(version: str, release: str) -> bool:
    """False for a version that is not known."""
    try:
        return Version(version) < Version(release)
    except InvalidVersion:
        return False


def _suits(build: int, driver_cuda: int | None, capability: str | None) -> bool:
    oldest, newest = (50, 99) if build <= 126 else (75, 129)
    return build // 10 <= (driver_cuda or 99) and (capability is None or oldest <= _number(capability) <= newest)


def install_command(machine: Machine, capability: str | None, any_driver: bool = False) -> str | None:
    """For this interpreter, keeping its version of torch if a build of that version suits."""
    if capability and _number(capability) in JETSONS:
        return f"Install NVIDIA's build of PyTorch for your version of JetPack: {JETSON_BUILDS}"
    try:
        installed = Version(machine.versions.get("torch", "0"))
    except InvalidVersion:
        installed = Version("0")
    driver_cuda = None if any_driver else major(machine.versions.get("driver_cuda"))
    own = installed.release[:2]
    for release in sorted(BUILDS, key=lambda release: (release != own, -release[1])):
        if builds := [build for build in BUILDS[release] if _suits(build, driver_cuda, capability)]:
            kept = release == own and not installed.is_prerelease
            pin = f"torch=={installed.public}" if kept else '"torch=={}.{}.*"'.format(*release)
            return _reinstall(machine, pin, max(builds))
    return None


def _reinstall(machine: Machine, torch: str, build: int) -> str:
    names = " ".join([torch, *(name for name in RELEASED_WITH_TORCH if name in machine.versions)])
    # Without --force-reinstall, pip keeps any build of the same version.
    lines = [
        f"{_pip(machine)} install --force-reinstall {names} --index-url https://download.pytorch.org/whl/cu{build}"
    ]
    if others := [name for name in BUILT_FOR_ONE_TORCH if name in machine.versions]:
        lines.append(f"then install {', '.join(others)} again, built for that torch")
    if machine.notebook:
        lines.append("then restart the kernel")
    return "\n".join(lines)


def _pip(machine: Machine) -> str:
    if machine.notebook:
        return "%pip"
    quoted = subprocess.list2cmdline if machine.system == "Windows" else shlex.join
    return quoted([machine.executable or "python", "-m", "pip"])

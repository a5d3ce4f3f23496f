"""`gpudiag run`: diagnose the training in a program. Its own processes record their fits, and report on them."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from gpu_callbacks.cli.program import start
from gpu_callbacks.live.launch import Launch
from gpu_callbacks.model.errors import InputError
from gpu_callbacks.storage.files import is_flat

STARTUP_FOLDER = Path(__file__).with_name("startup")
_FLAG_THAT_KEEPS_US_OUT = re.compile(r"-[bBdiOPqRsuvx]*[IES]")  # Python then ignores PYTHONPATH or sitecustomize


def run(
    words: list[str],
    module: list[str] | None,
    python_flags: list[str],
    out: Path | None,
    html: Path | None,
    on_cpu: str,
    light: bool,
) -> int:
    command = _command(words, module, python_flags)
    _refuse_unusable(out, html)
    folder = tempfile.mkdtemp(prefix="gpudiag-")  # the reporter removes it
    saved = str(out.expanduser().absolute()) if out else None
    takes_over = start.IS_POSIX and _will_load_us(command)
    launch = Launch(folder, saved or os.path.join(folder, "run"), on_cpu, light, os.getpid() if takes_over else None)
    reporter = start.Reporter(start.Job(os.path.basename(command[0]), saved, str(html) if html else None, launch))
    paths = os.pathsep.join(filter(None, [str(STARTUP_FOLDER), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, **launch._replace(reporter_pid=reporter.pid).environment(), "PYTHONPATH": paths}
    return (start.become if takes_over else start.supervise)(command, environment, reporter)


def _command(words: list[str], module: list[str] | None, python_flags: list[str]) -> list[str]:
    python = [sys.executable, *python_flags]
    if module:
        return [*python, "-m", *module, *words]
    first, *rest = (words[1:] if words[:1] == ["--"] else words) or [""]
    program = _program_for(first)
    if program is None:
        return [*python, first, *rest]
    if python_flags:
        raise InputError(f"{python_flags[0]} is a flag of Python's, and {first} is no Python script")
    return [*program, *rest]


def _program_for(first: str) -> list[str] | None:
    """The words that run this command or file. None for a Python script."""
    if not first:
        raise InputError("give a script or a command to run, as in: gpudiag run train.py")
    if first.lower().endswith(".ipynb"):
        raise InputError(f"{first} is a notebook: in it, put `with GPUDiag():` around the training")
    is_a_script = first.lower().endswith(".py")
    if not is_a_script and shutil.which(first):
        return [first]
    if not os.path.exists(first):
        raise InputError(f"cannot run {first}: no such {'file' if is_a_script else 'file or command'}")
    if os.path.isfile(first) and os.access(first, os.X_OK) and not is_a_script:
        return [os.path.join(os.curdir, first)]
    return ["bash", first] if first.endswith(".sh") else None


def _will_load_us(command: list[str]) -> bool:
    """Whether the command is this very Python. Links are not followed, since all of a machine's venvs share one."""
    found, own = Path(shutil.which(command[0]) or "").absolute(), Path(sys.executable)
    return found.parent == own.parent and found.samefile(own) and not any(map(_FLAG_THAT_KEEPS_US_OUT.match, command))


def _refuse_unusable(out: Path | None, html: Path | None) -> None:
    """Refuse a path that cannot be written now, and not after hours of training."""
    if out and out.expanduser().is_file() and not is_flat(out):
        raise InputError(f"{out}: this is a file, not a folder: for a flat file, end the name in .csv")
    if html and html.expanduser().is_dir():
        raise InputError(f"{html}: this is a folder: give the name of the page")

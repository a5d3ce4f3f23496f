"""What a job is. Each file in `sets/` is a set of jobs, and needs no mention anywhere else.

    @job(decoding=["data.cpu-bound"], metric=["loop.host-code", "loop.callbacks"])
    def photos(setup):
        ...  # slow: decoding

Each keyword is a cause, with the verdicts that would be true of it. A job with none is healthy. A comment marks each
of a cause's slow lines, and `setup.cured(cause)` says when to run its cure. The function builds everything, and
returns another that trains with the `GPUDiag` that it is given.
"""

import importlib
import inspect
import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from torch.utils.data import DataLoader


@dataclass(frozen=True)
class Cause:
    name: str
    verdicts: tuple[str, ...]
    lines: tuple[str, ...] = ()  # as in "reported.py:12"
    has_a_cure: bool = True


@dataclass(frozen=True)
class Job:
    set: str
    name: str
    build: Callable
    causes: tuple[Cause, ...]
    verdicts: tuple[str, ...]  # those that would be true

    @property
    def path(self):
        return f"{self.set}/{self.name}"


@dataclass(frozen=True)
class Setup:
    folder: Path  # this fit's own
    shared: Path  # kept from fit to fit, for what is slow to make
    change: dict = field(default_factory=dict)  # advised settings, by PyTorch's names
    cures: tuple[str, ...] = ()

    def cured(self, cause):
        return cause in self.cures

    def loader(self, dataset, **settings):
        return DataLoader(dataset, **settings | self.change)


JOBS: list[Job] = []


def add_job(module, name, build, causes, verdicts=()):
    true_verdicts = verdicts or [verdict for cause in causes for verdict in cause.verdicts] or ["healthy"]
    JOBS.append(Job(module.rpartition(".")[2], name, build, tuple(causes), tuple(true_verdicts)))


def job(*, incurable=(), **verdicts_by_cause):
    def register(build):
        causes = [
            Cause(name, tuple(verdicts), _marked_lines(build, name), name not in incurable)
            for name, verdicts in verdicts_by_cause.items()
        ]
        add_job(build.__module__, build.__name__.replace("_", "-"), build, causes)
        return build

    return register


def _marked_lines(build, cause):
    file = Path(inspect.getfile(build))
    lines = enumerate(file.read_text().splitlines(), 1)
    return tuple(f"{file.name}:{number}" for number, text in lines if re.search(rf"# slow: {cause}$", text))


def all_jobs():
    for module in pkgutil.iter_modules([str(Path(__file__).parent / "sets")]):
        importlib.import_module(f"board.sets.{module.name}")
    return JOBS

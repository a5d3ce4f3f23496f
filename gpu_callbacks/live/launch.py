"""What `gpudiag run` and the processes of its program tell each other, through a folder that the environment names."""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import psutil

VARIABLE = "GPUDIAG_RUN"
POLL_EVERY_S = 0.05  # too short for a person to notice at the end of a command
LONGEST_REPORT_S = 120.0  # a report takes seconds, so after this the disk or the driver hangs


class Note(str, Enum):
    """What a process of the program can tell the reporter."""

    PYTHON = "python"  # a Python has loaded us
    FAILURE = "failure"  # a Python could not load us: its path, and the error
    TORCH = "torch"  # a Python has imported PyTorch
    FIT = "fit"  # a fit is being saved: its callback's name, and its start
    OTHER_RANK = "other rank"  # a rank other than 0 is training, and only rank 0 saves
    REPORT = "report"  # a fit's report has been shown
    EXIT = "exit"  # the program is exiting: its status, or None


class Launch(NamedTuple):
    folder: str
    out: str  # every fit is saved here, also one that the program's own callback records
    on_cpu: str
    light: bool
    pid: int | None  # of the program, if it has taken over the process of `gpudiag`
    reporter_pid: int = 0

    @classmethod
    def current(cls) -> Launch | None:
        """None unless `gpudiag run` started this process, or one of its ancestors, and is still there."""
        if VARIABLE not in os.environ:
            return None
        launch = cls(*json.loads(os.environ[VARIABLE]))
        return launch if os.path.isdir(launch.folder) else None

    def environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(self)}

    def note(self, kind: Note, *values: Any) -> None:
        with suppress(OSError), open(self._file(kind), "a", encoding="utf-8") as file:
            file.write(json.dumps(values) + "\n")

    def notes(self, kind: Note) -> list[tuple[Any, ...]]:
        with suppress(FileNotFoundError), open(self._file(kind), encoding="utf-8") as file:
            return [tuple(json.loads(line)) for line in file if line.endswith("\n")]
        return []

    def _file(self, kind: Note) -> str:
        return os.path.join(self.folder, kind.value)


def status_after(signal_number: int) -> int:
    """The exit status that a shell gives a program that died of this signal."""
    return 128 + signal_number


def wait_for_reporter(pid: int) -> None:
    import psutil

    deadline = time.monotonic() + LONGEST_REPORT_S
    with suppress(psutil.Error):
        reporter = psutil.Process(pid)
        while not has_ended(reporter) and time.monotonic() < deadline:
            time.sleep(POLL_EVERY_S)


def has_ended(process: psutil.Process) -> bool:
    """A process that is not our child stays a zombie for as long as its parent likes."""
    import psutil

    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True

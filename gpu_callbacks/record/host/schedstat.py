"""Linux's account of how long a thread has waited for a core."""

from __future__ import annotations

import os
from math import nan

LONGEST_LINE = 64  # bytes: the file holds three numbers of up to 20 digits


class RunQueue:
    """Reads the calling thread's time, unless `task` names a folder of /proc. NaN where the system does not tell."""

    def __init__(self, task: str = "thread-self") -> None:
        try:
            self._file: int | None = os.open(f"/proc/{task}/schedstat", os.O_RDONLY)
        except OSError:
            self._file = None

    def seconds(self) -> float:
        if self._file is None:
            return nan
        try:
            return int(os.pread(self._file, LONGEST_LINE, 0).split()[1]) / 1e9
        except (OSError, IndexError):
            return nan

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            os.close(file)

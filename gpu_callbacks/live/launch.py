"""What `gpudiag run` and the processes of its program tell each other, through a folder that the environment names."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from typing import Any, NamedTuple

VARIABLE = "GPUDIAG_RUN"
# The kinds of note.
PYTHON, TORCH, FIT, OTHER_RANK, REPORT, FAILURE = "python", "torch", "fit", "other rank", "report", "failure"


class Launch(NamedTuple):
    notes_file: str
    out: str  # every fit is saved here, also one that the program's own callback records
    on_cpu: str

    @classmethod
    def current(cls) -> Launch | None:
        """None unless `gpudiag run` started this process, or one of its ancestors, and is still there."""
        if VARIABLE not in os.environ:
            return None
        launch = cls(*json.loads(os.environ[VARIABLE]))
        return launch if os.path.exists(launch.notes_file) else None

    def environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(self)}

    def note(self, kind: str, *values: Any) -> None:
        with suppress(OSError), open(self.notes_file, "a", encoding="utf-8") as file:
            file.write(json.dumps([kind, *values]) + "\n")

    def notes(self, kind: str) -> list[tuple[Any, ...]]:
        with open(self.notes_file, encoding="utf-8") as file:
            lines = [json.loads(line) for line in file if line.endswith("\n")]
        return [tuple(values) for noted, *values in lines if noted == kind]

"""Where a fit is saved: the callback's `out=`, and under `gpudiag run` that command's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from gpu_callbacks.live.launch import Launch, Note
from gpu_callbacks.model.facts import Fit
from gpu_callbacks.record.recording import Recording

if TYPE_CHECKING:
    from gpu_callbacks.live.autosave import Autosave


class Destinations:
    def __init__(self, recording: Recording, out: str | None, launch: Launch | None) -> None:
        self._recording, self._launch = recording, launch
        self._paths = list(dict.fromkeys(filter(None, (out, launch.out if launch else None))))
        self._autosaves: list[Autosave] = []

    @property
    def have_the_fit(self) -> bool:
        return any(not autosave.failed for autosave in self._autosaves)

    def begin(self, facts: Callable[[], Fit]) -> None:
        """Begin saving, unless that has begun. Only rank 0 writes."""
        if self._recording.fit.rank:
            self._note(Note.OTHER_RANK)
        elif self._paths and not self._autosaves:
            from gpu_callbacks.live.autosave import Autosave

            self._autosaves = [Autosave(path, self._recording, facts) for path in self._paths]
            self._note(Note.FIT)

    def finish(self) -> None:
        for autosave in self._autosaves:
            autosave.finish()

    def report_was_shown(self) -> None:
        self._note(Note.REPORT)

    def _note(self, kind: Note) -> None:
        if self._launch:
            self._launch.note(kind, self._recording.fit.callback, self._recording.fit.started)

"""What `gpudiag run` does in each Python process of its program. It imports no framework."""

from __future__ import annotations

from gpu_callbacks.adapters.callback import GPUDiag
from gpu_callbacks.adapters.imports import ImportWatch
from gpu_callbacks.adapters.loops.loop import LoopAdapter
from gpu_callbacks.live.launch import PYTHON, TORCH, Launch

_kept_alive: list[GPUDiag] = []


def watch_this_process() -> None:
    if not (launch := Launch.current()):
        return

    def listen() -> None:
        torch_import.stop()
        launch.note(TORCH)
        diag = GPUDiag(log=False)
        diag._settings = diag._settings._replace(on_cpu=launch.on_cpu, on_stderr=True)
        diag._start_afresh()
        diag._adapter(LoopAdapter).untracked.listen(in_block=False)
        _kept_alive.append(diag)

    launch.note(PYTHON)
    torch_import = ImportWatch(["torch"], listen)
    torch_import.start()

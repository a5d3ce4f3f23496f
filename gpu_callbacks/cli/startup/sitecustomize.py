"""`gpudiag run` puts this folder on PYTHONPATH, so every Python that its program starts runs this file first."""

import contextlib
import importlib
import json
import os
import sys


def _run_the_programs_own() -> None:
    """The program must see its own `sys.path`, and the `sitecustomize` that it would have had without us."""
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    own = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


def _watch() -> None:
    try:
        from gpu_callbacks.adapters.launched import watch_this_process

        watch_this_process()
    except Exception as error:
        # This Python may lack our package, so the note is written without it.
        with contextlib.suppress(KeyError, OSError):
            folder = json.loads(os.environ["GPUDIAG_RUN"])[0]
            with open(os.path.join(folder, "failure"), "a") as file:
                file.write(json.dumps([sys.executable, str(error)]) + "\n")


try:
    _run_the_programs_own()
finally:
    _watch()

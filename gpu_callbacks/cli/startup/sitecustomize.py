"""`gpudiag run` puts this folder on PYTHONPATH, so every Python that its program starts runs this file first."""

import importlib
import json
import os
import sys


def _run_the_hidden_one() -> None:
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
        notes_file = json.loads(os.environ.get("GPUDIAG_RUN", '[""]'))[0]
        if os.path.exists(notes_file):
            with open(notes_file, "a") as file:
                file.write(json.dumps(["failure", sys.executable, str(error)]) + "\n")


try:
    _run_the_hidden_one()
finally:
    _watch()

"""The `gpudiag` command. Each subcommand has a file, which is imported only when it runs."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module

from gpu_callbacks.cli.arguments import parser
from gpu_callbacks.live.console import say
from gpu_callbacks.model.errors import InputError
from gpu_callbacks.render.text import printable

BAD_INPUT = 2  # the exit status that argparse and most commands use, leaving 1 for "no"


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        options = vars(parser().parse_args(arguments))
        name = options.pop("subcommand")
        command = getattr(import_module(f"{__name__}.{name}"), name)
        return int(command(**options))
    except BrokenPipeError:
        return 0
    except (InputError, OSError) as error:
        say(f"gpudiag: {printable(str(error))}", sys.stderr)
        return BAD_INPUT
    except MemoryError:
        say("gpudiag: there is not enough memory to finish", sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        sys.excepthook = lambda *exception: None  # Python then dies of SIGINT, which ends a shell's loop, quietly
        raise

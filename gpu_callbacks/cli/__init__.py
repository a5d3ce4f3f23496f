"""The `gpudiag` command."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import gpu_callbacks
from gpu_callbacks.live.console import say
from gpu_callbacks.model.errors import InputError
from gpu_callbacks.render.text import printable


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def _percentage(text: str) -> float:
    try:
        if 0 <= (value := float(text.removesuffix("%"))) < float("inf"):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage of 0 or more")


def _parser() -> _Parser:
    parser = _Parser(prog="gpudiag", description="Is my GPU being used, and why not?")
    parser.add_argument("--version", action="version", version=gpu_callbacks.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    check, demo, report, compare, watch = (
        commands.add_parser(run.__name__.lstrip("_"), help=run.__doc__, description=run.__doc__) for run in _COMMANDS
    )
    for command, run in zip((check, demo, report, compare, watch), _COMMANDS, strict=True):
        command.set_defaults(run=run)
    report.add_argument("path", help="a run folder, a flat CSV or an nvidia-smi log")
    report.add_argument("--html", metavar="FILE", type=Path, help="also write one self-contained page")
    compare.add_argument("before")
    compare.add_argument("after")
    compare.add_argument("--fail-if-slower", metavar="PCT", type=_percentage, help="exit 1 if slower by more than this")
    for command in (report, compare):
        command.add_argument("--fit", metavar="N", type=int, help="which fit, from 0 (default: the latest)")
    for command in (check, report, compare):
        command.add_argument("--json", action="store_true", help="print JSON instead of text")
    watch.add_argument("--out", metavar="DIR", type=Path, help="write a run folder")
    watch.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    return parser


def _print(values: dict[str, Any], text: str, as_json: bool) -> None:
    say(json.dumps(values, indent=2, allow_nan=False) if as_json else text)


def _check(options: argparse.Namespace) -> int:
    """Will PyTorch use a GPU here, and if not, why?"""
    report = gpu_callbacks.check()
    _print(report.to_dict(), str(report), options.json)
    return 0 if report.verdict == "healthy" else 1


def _demo(options: argparse.Namespace) -> int:
    """Diagnose a slow fit, apply the fix, and measure the gain."""
    ready = gpu_callbacks.check()  # also says in one line if PyTorch is missing
    from gpu_callbacks.cli.demo import run_demo

    return run_demo(ready)


def _report(options: argparse.Namespace) -> int:
    """Report on a recorded run."""
    from gpu_callbacks.readers.load import read
    from gpu_callbacks.render.report import report_on

    report = report_on(data := read(options.path), options.fit)
    if options.html:
        from gpu_callbacks.render.html import write_page

        source = Path(options.path).resolve()
        if (page := options.html.resolve()) == source or (page.parent == source and page.suffix in (".csv", ".json")):
            raise InputError(f"{options.html} belongs to the run being read: choose another name for the page")
        write_page(data, options.html, options.fit)
    _print(report.to_dict(), str(report), options.json)
    return 0


def _compare(options: argparse.Namespace) -> int:
    """What changed between two runs?"""
    from gpu_callbacks.analysis.compare import compare
    from gpu_callbacks.readers.load import read
    from gpu_callbacks.render.comparison import comparison_text

    comparison = compare(read(options.before), read(options.after), options.fit)
    regressed = options.fail_if_slower is not None and comparison.regressed(options.fail_if_slower)
    _print(comparison.to_dict(), comparison_text(comparison), options.json)
    return int(regressed)


def _watch(options: argparse.Namespace) -> int:
    """Sample any program from outside, and report when it ends."""
    from gpu_callbacks.cli.watch import watch

    if not (command := options.command[options.command[:1] == ["--"] :]):
        raise InputError("give a command to run, as in: gpudiag watch -- python train.py")
    return watch(command, options.out)


_COMMANDS = (_check, _demo, _report, _compare, _watch)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        options = _parser().parse_args(arguments)
        return int(options.run(options))
    except BrokenPipeError:
        return 0
    except (InputError, OSError) as error:
        say(f"gpudiag: {printable(str(error))}", sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130

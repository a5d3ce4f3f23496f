"""Reports as HTML: a fragment for notebooks, and a whole page that is safe to share."""

from __future__ import annotations

import base64
import getpass
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup

from gpu_callbacks.analysis.diagnose import diagnose
from gpu_callbacks.model import units
from gpu_callbacks.model.errors import InputError
from gpu_callbacks.model.facts import Fit
from gpu_callbacks.model.report import TIME_PARTS, Diagnosis
from gpu_callbacks.model.version import __version__
from gpu_callbacks.render import text

if TYPE_CHECKING:
    from gpu_callbacks.model.tables import RunData

MOST_EPOCHS = 40
MOST_FITS = 6
LONGEST_TEXT = 4000

_NAME = r"""[^\s/\\'"`<>|:;,()\[\]]+"""
_SPACED_NAME = rf"""{_NAME}(?:[ ']{_NAME}){{0,3}}"""
_HOME = re.compile(
    # A Windows name may hold spaces, so it runs to the next separator or quote.
    rf"""(?:\b[a-z]:)?[/\\]+(?:Users|Documents and Settings)[/\\]+({_SPACED_NAME}(?=[/\\'"]|$)|{_NAME})"""
    rf"|[/\\]+homes?\d*[/\\]+({_NAME})|(?<![\w.])/root(?![\w.-])",
    re.IGNORECASE,
)
_FOLDERS = re.compile(
    rf"(?<![\w:/\\.)\]…])(?!/(?:dev|proc|sys|etc|usr)/)(?:~[\w.-]*|[A-Za-z]:|file:)?[/\\]+"
    rf"(?:{_NAME}(?: {_NAME}){{0,3}}\\+|{_NAME}/+)+"
)
_NOBODY_IN_PARTICULAR = {"root", "user", "admin", "public", "shared", "data", "gpu", "cuda", "torch", "python", "train"}


class Anonymiser:
    """Cuts paths down to their last part, and hides the user names that any home folder in the run gives away."""

    def __init__(self, fits: list[Fit]) -> None:
        home = os.path.expanduser("~")
        found = [match for fit in fits for value in _strings(asdict(fit)) for match in _HOME.finditer(value)]
        names = {os.path.basename(home), *(match[1] or match[2] or "" for match in found)}
        with suppress(KeyError, OSError, ImportError):  # a container's user may have no name
            names.add(getpass.getuser())
        names |= {name.split(" ")[0] for name in names}  # the rest may be the sentence going on
        hidden = [name for name in names if len(name) > 1 and name.lower() not in _NOBODY_IN_PARTICULAR]
        alternatives = "|".join(map(re.escape, sorted(hidden, key=len, reverse=True))) or "(?!)"
        self._names = re.compile(rf"(?<![^\W_])(?:{alternatives})(?![^\W\d_])", re.IGNORECASE)
        executables = {fit.machine.executable or "" for fit in fits}
        paths = sorted((re.escape(path) for path in executables if re.search(r"[/\\]", path)), key=len, reverse=True)
        self._python = re.compile(rf"""(['"]?)(?:{"|".join(paths) or "(?!)"})\1""")

    def __call__(self, value: str) -> str:
        value = self._python.sub("python", value)  # so that an install command can still be pasted
        value = _HOME.sub("/~", value)
        value = _FOLDERS.sub("…/", value).replace("/~", "~")
        return self._names.sub("<user>", value)


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


@jinja2.pass_context
def _shown(context: jinja2.runtime.Context, value: object) -> object:
    """Every value of a template passes through here before it is escaped, so none can be forgotten."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    shown = context.get("anonymise", str)(value[: 2 * LONGEST_TEXT])
    shown = shown if len(shown) <= LONGEST_TEXT else shown[:LONGEST_TEXT] + "…"
    return "\n".join(map(text.printable, shown.split("\n")))


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gpu_callbacks", "render"),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(text=text, units=units, time_parts=TIME_PARTS, version=__version__)
    return environment


def report_html(report: Diagnosis) -> str:
    """A fragment that takes its colours from the notebook's theme."""
    return _templates().get_template("report.html").render(report=report)


def write_page(data: RunData, path: Path, fit: int | None = None) -> Path:
    """One page about a fit, by default the latest, that needs no other file and names no user."""
    target = Path(os.path.expanduser(path))
    if target.is_dir():
        raise InputError(f"{text.printable(str(path))} is a folder: give the name of a file")
    ranks = data.ranks(fit)
    facts = ranks[0]
    same_callback = [one for one in data.fits if (one.callback, one.rank) == (facts.callback, facts.rank)]
    shown = [facts] if fit is not None else same_callback[-MOST_FITS:]
    epochs = data.epochs[data.epochs["fit"].isin([one.fit for one in shown]) & (data.epochs["rank"] == facts.rank)]
    left_out = max(0, len(epochs) - MOST_EPOCHS)
    epochs = epochs.drop(epochs.index[MOST_EPOCHS // 2 :][:left_out])
    page = _templates().get_template("page.html")
    html = page.render(
        report=diagnose(data, facts.fit),
        failures=[rank for rank in ranks if rank.failure][:8],
        picture=_picture(data, shown),
        epochs=epochs.astype(object).where(epochs.notna(), None).to_dict("records"),
        epochs_left_out=left_out,
        machine=_machine(facts),
        anonymise=Anonymiser(data.fits),
    )
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(html, encoding="utf-8")
    return target


def _picture(data: RunData, fits: list[Fit]) -> Markup:
    import matplotlib.style

    from gpu_callbacks.render.plots import plot

    with matplotlib.style.context("default"):
        png = plot(type(data)(fits, data.steps, data.samples)).png(dpi=180)
    return Markup(base64.b64encode(png).decode())


def _machine(fit: Fit) -> dict[str, str]:
    machine, model = fit.machine, fit.model
    rows: dict[str, list[Any]] = {
        f"GPU {gpu.index}": [
            gpu.name,
            gpu.memory_mib and units.memory(gpu.memory_mib),
            gpu.capability and f"compute capability {gpu.capability}",
        ]
        for gpu in machine.gpus
    }
    rows["Host"] = [
        machine.system,
        machine.architecture,
        machine.wsl and "WSL",
        machine.service,
        machine.container and "in a container",
        machine.notebook and "in a notebook",
        machine.cores and units.count(machine.cores, "core"),
        machine.ram_free_mib and f"{units.memory(machine.ram_free_mib)} of RAM free",
    ]
    rows["Versions"] = [f"{name} {version}" for name, version in machine.versions.items()]
    rows["Model"] = [
        model.parameters and units.count(model.parameters, "parameter"),
        model.dtype,
        model.reduced_precision and "reduced precision",
        model.threads and units.count(model.threads, "CPU thread"),
    ]
    for stage, loader in fit.loaders.items():
        torch_only = ("num_workers", "persistent_workers", "pin_memory", "prefetch_factor")
        names = ("batch_size", *(torch_only if loader.num_workers is not None else ()))
        rows[f"Loader ({stage})"] = [f"{name}={value}" for name in names if (value := vars(loader)[name]) is not None]
    return {name: " · ".join(filter(None, parts)) for name, parts in rows.items() if any(parts)}

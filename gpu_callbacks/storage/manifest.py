"""`run.json`: the format's number, and the facts of each fit."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gpu_callbacks.model.facts import Fit
from gpu_callbacks.storage.facts import as_fit, from_json, stored_fields, to_json
from gpu_callbacks.storage.files import FileCache, open_text, refusal, replacing
from gpu_callbacks.storage.identity import Identity

FORMAT = 1  # raised only by a change that earlier releases would misread
MAX_MANIFEST_MIB = 64  # it is read whole. This is room for over ten thousand fits
MANIFEST, STEPS, SAMPLES, EPOCHS = FOLDER_FILES = ("run.json", "steps.csv", "samples.csv", "epochs.csv")
# The file is written anew for every change. Past this size, each further fit's sites get a file of their own.
INLINE_BYTES = 256_000
SITES_FOLDER = "run-sites"
_SITES_APART = "sites_apart"

FitAndRank = tuple[int, int]


@dataclass(frozen=True)
class Entry:
    """One fit on one rank: its line of the file, and what a writer needs to know without decoding that line."""

    line: bytes
    identity: Identity
    finished: bool
    other_keys: dict[str, Any]  # `digest`, `sites_apart`, and the keys of a later release

    @classmethod
    def of(cls, fit: Fit, stored: dict[str, Any]) -> Entry:
        other_keys = {key: value for key, value in stored.items() if key not in Fit.__dataclass_fields__}
        return cls(to_json(stored), Identity.of(fit, other_keys.get("digest")), fit.finished, other_keys)


@dataclass(frozen=True)
class Manifest:
    """The file as a writer sees it. Writing it back keeps the keys of a later release."""

    entries: dict[FitAndRank, Entry] = field(default_factory=dict)
    top_keys: dict[str, Any] = field(default_factory=lambda: {"format": FORMAT})

    @classmethod
    def read(cls, path: Path) -> Manifest:
        status = path.stat()
        if manifest := _manifests.get(path, status):
            return manifest
        document = _read_document(path)
        fits = zip(_fits_of(path, document), document.pop("fits"), strict=True)
        entries = {(fit.fit, fit.rank): Entry.of(fit, stored) for fit, stored in fits}
        _manifests.put(path, status, manifest := cls(entries, document))
        return manifest

    def find(self, identity: Identity) -> list[FitAndRank]:
        if identity.started is None and identity.digest is None:
            return []
        return [key for key, entry in self.entries.items() if entry.identity == identity]

    def write_with(self, path: Path, fits: list[tuple[Fit, str | None]]) -> Manifest:
        """Store these fits too, each with its digest if it has one, and return the manifest that results."""
        entries = dict(self.entries)
        size = sum(len(entry.line) for entry in entries.values())
        for fit, digest in fits:
            earlier = entries.get((fit.fit, fit.rank))
            other_keys = dict(earlier.other_keys) if earlier else {}
            if digest:
                other_keys["digest"] = digest
            if _SITES_APART in other_keys or (fit.sites and size > INLINE_BYTES):
                _write_sites(path, fit)
                fit, other_keys[_SITES_APART] = replace(fit, sites=[]), True
            entries[fit.fit, fit.rank] = entry = Entry.of(fit, stored_fields(fit) | other_keys)
            size += len(entry.line)
        if entries == self.entries and path.exists():
            return self
        manifest = Manifest(entries, self.top_keys)
        with replacing(path, f".{path.name}.tmp") as file:
            file.write(to_json(self.top_keys).removesuffix(b"}") + b', "fits": [\n')
            file.write(b",\n".join([entry.line for entry in manifest.entries.values()]))
            file.write(b"\n]}\n")
        _manifests.put(path, path.stat(), manifest)
        return manifest


_manifests: FileCache[Manifest] = FileCache()


def read_fits(path: Path) -> list[Fit]:
    document = _read_document(path)
    fits = _fits_of(path, document)
    for fit, stored in zip(fits, document["fits"], strict=True):
        if stored.get(_SITES_APART):
            _read_sites(path, fit)
    return fits


def refuse_part_of_a_folder(path: Path) -> None:
    if path.name.lower() in FOLDER_FILES and path.with_name(MANIFEST).exists() and path.exists():
        raise refusal(path, "this file is part of a run folder: choose another name")


def _sites_path(manifest_path: Path, fit: Fit) -> Path:
    return manifest_path.parent / SITES_FOLDER / f"{fit.fit}-{fit.rank}.json"


def _write_sites(manifest_path: Path, fit: Fit) -> None:
    path = _sites_path(manifest_path, fit)
    path.parent.mkdir(exist_ok=True)
    with replacing(path, f".{path.name}.tmp") as file:
        file.write(to_json({"sites": fit.sites}))


def _read_sites(manifest_path: Path, fit: Fit) -> None:
    """Without them, the rest of the fit is still worth a report."""
    path = _sites_path(manifest_path, fit)
    try:
        with open_text(path, MAX_MANIFEST_MIB) as file:
            fit.sites = as_fit(from_json(file.read())).sites
    except (OSError, ValueError):
        fit.faults["reading the stack samples"] = f"{SITES_FOLDER}/{path.name} is missing or damaged"


def _read_document(path: Path) -> dict[str, Any]:
    with open_text(path, MAX_MANIFEST_MIB) as file:
        try:
            document = from_json(file.read())
        except ValueError as error:
            raise refusal(path, f"not valid JSON ({error})") from None
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise refusal(path, "not a run's run.json: it has no format number")
    if version > FORMAT:
        raise refusal(path, f"format {version} is newer than this release's {FORMAT}: upgrade gpu-callbacks")
    if not isinstance(document.get("fits"), list):
        raise refusal(path, "not a run's run.json: it has no list of fits")
    return dict(document)


def _fits_of(path: Path, document: dict[str, Any]) -> list[Fit]:
    fits = []
    for position, stored in enumerate(document["fits"]):
        try:
            fits.append(as_fit(stored))
        except ValueError as error:
            raise refusal(path, f"fits[{position}]: {error}") from None
    if len({(fit.fit, fit.rank) for fit in fits}) < len(fits):
        raise refusal(path, "two fits have the same number and rank")
    return fits

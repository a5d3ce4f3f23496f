"""Opening, replacing and locking files."""

from __future__ import annotations

import errno
import json
import os
import re
import stat
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Generic, TextIO, TypeVar

from filelock import lock_descriptor, unlock_descriptor

from gpu_callbacks.model.errors import InputError

T = TypeVar("T")

MIB = 2**20
CACHED_FILES = 16  # enough for a process that writes to a few runs in turn, at four files each
EXCERPT_CHARS = 60  # leaves room on the message's line for the path and the cause
SNIFFED_BYTES = 64  # enough to tell an archive, binary data or the encoding
REPLACE_TRIES, REPLACE_PAUSE_S = 20, 0.1  # a virus scanner is done with a small file within two seconds
LOCK_PATIENCE_S = 5.0  # a writer holds the lock for milliseconds, or for seconds if it meets a long run or a busy disk
LOCK_POLL_S = 0.05  # filelock's own interval
_ARCHIVES = {
    b"PK\x03\x04": "a workbook or a zip archive: save the sheet as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a workbook: save the sheet as CSV",
    b"\x1f\x8b": "compressed: unpack it first",
}


class LockHeldError(TimeoutError):
    """Nothing was written, so the same write may be tried again."""


def is_flat(out: Path) -> bool:
    """Whether this name asks for one CSV file, and not for a run folder."""
    return out.name.lower().endswith(".csv")


def refusal(path: Path, cause: str) -> InputError:
    """An error of one printable line, whatever characters the path and the cause have."""
    return InputError("".join(c if c.isprintable() else ascii(c)[1:-1] for c in f"{path}: {cause}"))


def excerpt(value: object) -> str:
    text = str(value).strip()
    return repr(text if len(text) <= EXCERPT_CHARS else text[: EXCERPT_CHARS - len("...")] + "...")


def open_text(path: Path, limit_mib: int | None) -> TextIO:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise refusal(path, "not a regular file")
    if limit_mib and status.st_size > limit_mib * MIB:
        raise refusal(path, f"too large: {status.st_size / MIB:.0f} MiB, and the limit is {limit_mib} MiB")
    with path.open("rb") as file:
        start = file.read(SNIFFED_BYTES)
    for magic, cause in _ARCHIVES.items():
        if start.startswith(magic):
            raise refusal(path, f"the file is {cause}")
    encoding = json.detect_encoding(start)  # UTF-8, UTF-16 or UTF-32, with or without a byte-order mark
    if re.search("[\x00\x01]", start.decode(encoding, "replace")):
        raise refusal(path, "the file is binary, not text")
    return path.open(encoding=encoding, errors="replace")


class FileCache(Generic[T]):
    """What was learnt of a file, for as long as it is unchanged. Without it, each fit would read all earlier ones."""

    def __init__(self) -> None:
        self._known: dict[Path, tuple[tuple[int, ...], T]] = {}

    def get(self, path: Path, status: os.stat_result) -> T | None:
        known = self._known.get(path)
        return known[1] if known and known[0] == _version(status) else None

    def put(self, path: Path, status: os.stat_result, value: T) -> None:
        if path not in self._known and len(self._known) >= CACHED_FILES:
            self._known.clear()
        self._known[path] = _version(status), value


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def replacing(path: Path, draft_name: str | None = None) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole.

    A writer that holds the lock can give a fixed `draft_name`, so that it overwrites what a killed one left behind.
    """
    draft = path.with_name(draft_name or f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
            sync(file)
        _replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _replace(draft: Path, path: Path) -> None:
    """Windows refuses while a reader or a virus scanner has the file open."""
    for _ in range(REPLACE_TRIES):
        with suppress(PermissionError):
            return os.replace(draft, path)
        time.sleep(REPLACE_PAUSE_S)
    os.replace(draft, path)


def sync(file: BinaryIO) -> None:
    """Write through to the disk: a rented machine that is pre-empted loses what is only in its page cache."""
    file.flush()
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise


@contextmanager
def locked(file: BinaryIO, patience_s: float = LOCK_PATIENCE_S) -> Iterator[None]:
    """Lock the data file itself: a separate lock file would be left behind, or unseen from another machine."""
    has_locks = _wait_for_the_lock(file, patience_s)
    try:
        yield
    finally:
        if has_locks and not file.closed:
            unlock_descriptor(file.fileno())  # Closing is not enough if a loader's worker was forked meanwhile.


def _wait_for_the_lock(file: BinaryIO, patience_s: float) -> bool:
    """The patience starts again whenever the file grows, since its holder is then at work.

    Returns False on a file system that has no locks, as on some clusters. One writer is still safe there.
    """
    size, deadline = None, 0.0
    while True:
        try:
            if lock_descriptor(file.fileno(), blocking=False):
                return True
        except OSError:
            return False
        if size != (size := os.fstat(file.fileno()).st_size):
            deadline = time.monotonic() + patience_s
        if time.monotonic() >= deadline:
            raise LockHeldError(
                f"another process holds the lock on {file.name}: end or resume it, or write to another path"
            )
        time.sleep(LOCK_POLL_S)

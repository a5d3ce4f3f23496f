"""Opening, replacing and locking files."""

from __future__ import annotations

import codecs
import errno
import os
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TextIO

from gpu_callbacks.model.errors import InputError

LOCK_WAIT_S = 300
_BUSY = (errno.EAGAIN, errno.EACCES, errno.EDEADLK)
_ARCHIVES = {
    b"PK\x03\x04": "a workbook or a zip archive: save the sheet as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a workbook: save the sheet as CSV",
    b"\x1f\x8b": "compressed: unpack it first",
}


def refusal(path: Path, cause: str) -> InputError:
    """One printable line, whatever the path and the file hold."""
    return InputError("".join(c if c.isprintable() else ascii(c)[1:-1] for c in f"{path}: {cause}"))


def excerpt(value: object) -> str:
    text = str(value).strip()
    return repr(text if len(text) <= 60 else text[:57] + "...")


def open_text(path: Path, limit_mib: int) -> TextIO:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise refusal(path, "not a regular file")
    if status.st_size > limit_mib << 20:
        raise refusal(path, f"too large: {status.st_size / 2**20:.0f} MiB, and the limit is {limit_mib} MiB")
    with path.open("rb") as file:
        start = file.read(64)
    for magic, cause in _ARCHIVES.items():
        if start.startswith(magic):
            raise refusal(path, f"the file is {cause}")
    encoding = _encoding(start)
    if "\0" in start.decode(encoding, "replace"):
        raise refusal(path, "the file is binary, not text")
    return path.open(encoding=encoding, errors="replace")


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if start and not any(start[1::2]):
        return "utf-16-le"
    return "utf-16-be" if start and not any(start[::2]) else "utf-8-sig"


@contextmanager
def replacing(path: Path, draft_name: str) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole."""
    draft = path.with_name(draft_name)
    try:
        with draft.open("wb") as file:
            yield file
            sync(file)
        _replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _replace(draft: Path, path: Path) -> None:
    """Windows refuses while a reader or a virus scanner has the file open."""
    for _ in range(20):
        with suppress(PermissionError):
            return os.replace(draft, path)
        time.sleep(0.1)
    os.replace(draft, path)


def sync(file: BinaryIO) -> None:
    """A pre-empted machine loses whatever is only in its page cache."""
    file.flush()
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise


@contextmanager
def locked(file: BinaryIO) -> Iterator[None]:
    """Lock the data file itself: a separate lock file would be left behind, or unseen from another machine."""
    deadline = time.monotonic() + LOCK_WAIT_S
    held = False
    while not held:
        try:
            _set_lock(file, True)
            held = True
        except OSError as error:
            if error.errno not in _BUSY:
                break  # Some cluster file systems have no locks. One writer is still safe there.
            if time.monotonic() > deadline:
                raise TimeoutError(f"another process has kept the file locked for {LOCK_WAIT_S} s") from None
            time.sleep(0.01)
    try:
        yield
    finally:
        if held:
            _set_lock(file, False)  # Closing is not enough if a loader's worker was forked meanwhile.


if sys.platform == "win32":
    import msvcrt

    def _set_lock(file: BinaryIO, on: bool) -> None:
        file.seek(1 << 40)  # Windows locks shut readers out, so take a byte that no reader reaches.
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK if on else msvcrt.LK_UNLCK, 1)
else:
    import fcntl

    def _set_lock(file: BinaryIO, on: bool) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if on else fcntl.LOCK_UN)

"""Parses a trace's JSON, keeping only the fields that are used."""

from __future__ import annotations

import gzip
import io
import json
import re
import zlib
from pathlib import Path

import msgspec

from gpu_callbacks.storage.files import refusal

LIMIT_MIB = 1024  # of JSON, whether or not the file is compressed
_START, _CHUNK = 1 << 14, 1 << 20  # bytes: enough to recognise a trace by, and how many are read at a time
_GZIP = b"\x1f\x8b"
_JSON = re.compile(r'\{\s*["}]|\[\s*[{\]]')
# The profiler prints a rate over no time as C++ does, which is not JSON.
_NOT_A_NUMBER = re.compile(r'(?<=": )-?(?:inf|nan|N/A)(?=\s*[,}])')


class Arguments(msgspec.Struct, frozen=True, gc=False):
    correlation: int | None = None  # the same for a launch and for what it launched
    device: int | str | None = None
    size: float | None = msgspec.field(default=None, name="bytes")
    stack: str | None = msgspec.field(default=None, name="Call stack")  # on operators, up to torch 1.11
    called_from: str | None = msgspec.field(default=None, name="CallFrom")


class Event(msgspec.Struct, gc=False):
    """Times are in microseconds."""

    ph: str = ""
    cat: str | None = None
    name: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float | None = None
    dur: float | None = None
    args: Arguments | None = None


class Device(msgspec.Struct, rename="camel"):
    id: int = 0
    name: str | None = None
    total_global_mem: float | None = None
    compute_major: int | None = None
    compute_minor: int = 0


class Distributed(msgspec.Struct):
    rank: int = 0
    world_size: int = 1


class TraceFile(msgspec.Struct, rename="camel"):
    trace_events: list[Event] | None = None
    device_properties: list[Device] | None = None
    distributed_info: Distributed | None = None


def holds_json(path: Path) -> bool:
    """By how it begins, once unpacked. A log may begin with a line of JSON, such as its job's settings."""
    if not path.is_file():
        return False
    try:
        with _open(path) as file:
            start = _as_text(file.read(_START)).lstrip()
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise _damaged(path) from None
    first_line, _, rest = start.partition("\n")
    is_a_log = first_line.count("{") == first_line.count("}") > 0 and first_line.rstrip().endswith("}") and rest.strip()
    return bool(_JSON.match(start)) and not is_a_log


def parse(path: Path) -> TraceFile:
    """JSON of another kind gives no events."""
    text = _as_text(_unpacked(path))
    kinds = TraceFile | list[Event]  # Chrome's format also allows the events alone.
    try:
        try:
            parsed = msgspec.json.decode(text, type=kinds, strict=False)
        except msgspec.DecodeError:
            # The profiler also leaves control characters in names, which only this slower parser accepts.
            parsed = msgspec.convert(json.loads(_NOT_A_NUMBER.sub("null", text), strict=False), kinds, strict=False)
    except msgspec.ValidationError as error:
        if '"traceEvents"' in text:
            raise refusal(path, f"the trace is damaged: {error}") from None
        return TraceFile()
    except json.JSONDecodeError as error:
        raise refusal(path, f"the JSON is cut short or damaged, at line {error.lineno:,}") from None
    except (RecursionError, ValueError):
        return TraceFile()
    return parsed if isinstance(parsed, TraceFile) else TraceFile(parsed)


def _open(path: Path) -> io.BufferedIOBase:
    with path.open("rb") as file:
        compressed = file.read(len(_GZIP)) == _GZIP
    return gzip.open(path) if compressed else path.open("rb")


def _unpacked(path: Path) -> bytearray:
    content = bytearray()
    too_large = refusal(path, f"too large: the limit for a trace is {LIMIT_MIB:,} MiB of JSON. Record fewer steps")
    if path.stat().st_size > LIMIT_MIB << 20:
        raise too_large
    try:
        with _open(path) as file:
            while chunk := file.read(_CHUNK):
                content += chunk
                if len(content) > LIMIT_MIB << 20:
                    raise too_large
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise _damaged(path) from None
    return content


def _damaged(path: Path) -> Exception:
    return refusal(path, "the compressed file is cut short or damaged")


def _as_text(content: bytes | bytearray) -> str:
    return content.decode(json.detect_encoding(content), "replace")

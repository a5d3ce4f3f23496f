"""What one cell means: a column's name, a number or a text."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from urllib.parse import quote, unquote

LARGEST_EXACT_INT = 2**53  # beyond it, a float skips whole numbers

# Each maps the units that a quantity may be written in to its factor. nvidia-smi and its users say MB for MiB.
Units = Mapping[str, float]
PLAIN: Units = {}
PERCENT: Units = {"%": 1, "pct": 1, "percent": 1}
MIB: Units = {"mib": 1, "mb": 1, "gib": 1024, "gb": 1024}
WATTS: Units = {"w": 1, "watts": 1, "mw": 0.001}
CELSIUS: Units = {"c": 1, "°c": 1, "celsius": 1}
MHZ: Units = {"mhz": 1}
_BY_SUFFIX = {"pct": PERCENT, "mib": MIB, "w": WATTS, "c": CELSIUS, "mhz": MHZ, "ms": {"ms": 1}, "s": {"s": 1}}

_UNKNOWN = re.compile(r"|-|#?n/?a|nan|<na>|null|none|not supported|err!|\[[a-z][a-z /]*\]", re.IGNORECASE)
_NUMBER = re.compile(r"([+-]?[.,]?[0-9](?:[0-9.,]|[ '](?=[0-9]{3}))*)(e[+-]?[0-9]+)? *([a-z%°]*)")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([., '])[0-9]{3}(?:\1[0-9]{3})*(?:(?!\1)[.,][0-9]+)?")
_EITHER_WAY = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,])[0-9]{3}")
_FORMULA = re.compile(r"[=+\-@'\s＝＋－＠]")  # noqa: RUF001
_BREAKS_A_ROW = re.compile(r'[%,;"\x00-\x1f\x7f\ud800-\udfff]|\s\Z')


def folded(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).strip().lower()


def letters(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", folded(name))


def units_of(column: str) -> Units:
    return _BY_SUFFIX.get(column.rpartition("_")[2], PLAIN)


def is_unit(cell: str) -> bool:
    unit = folded(cell).strip("[]()")
    return any(units.get(unit) == 1 for units in _BY_SUFFIX.values())


def decimal_mark(numbers: Iterable[str], separator: str) -> str | None:
    """The decimal mark that these cells prove, "" if they prove none, or None where even 1.234 is in doubt."""
    marks = set()
    for cell in numbers:
        match = _NUMBER.fullmatch(folded(cell))
        if match and not _EITHER_WAY.fullmatch(match[1]):
            marks.update([mark for mark in re.findall("[.,]", match[1])[-1:] if match[1].count(mark) == 1])
    if not marks:
        return None if separator == ";" else ""
    return marks.pop() if len(marks) == 1 else None


def number(cell: str, units: Units, mark: str | None, factor: float = 1) -> float:
    """`mark` comes from `decimal_mark`, and `factor` is for a cell that names no unit. Raises ValueError."""
    text = folded(cell).replace("\N{MINUS SIGN}", "-")
    if _UNKNOWN.fullmatch(text):
        return math.nan
    if re.fullmatch("0x[0-9a-f]{1,16}", text):
        return float(int(text, 16))
    match = _NUMBER.fullmatch(text)
    if not match:
        raise ValueError("is not a number")
    digits, exponent, unit = match.groups("")
    if unit and unit not in units:
        raise ValueError("is not in this column's unit")
    if either := _EITHER_WAY.fullmatch(digits):
        if (either[1], mark) == (",", "."):
            digits = digits.replace(",", "")
        elif (either[1], mark) not in ((".", "."), (".", ""), (",", ",")):
            raise ValueError("could be a decimal or thousands: save the file without thousands separators")
    elif grouped := _GROUPED.fullmatch(digits):
        digits = digits.replace(grouped[1], "")
    try:
        value = float(digits.replace(",", ".") + exponent) * units.get(unit, factor)
    except ValueError:
        raise ValueError("is not a number") from None
    if math.isinf(value):
        raise ValueError("is not a finite number")
    return value


def escaped(text: str) -> str:
    """Text that no spreadsheet runs or splits, and that keeps a row on one line with no quoting."""
    if not (_FORMULA.match(text) or _BREAKS_A_ROW.search(text) or _UNKNOWN.fullmatch(text)):
        return text
    return "'" + _BREAKS_A_ROW.sub(lambda match: quote(match[0], errors="surrogatepass"), text)


def unescaped(cell: str) -> str | float:
    text = cell.strip()
    if text[:1].isdigit():  # Most text is timestamps, and matching each against a pattern would be slow.
        return text
    if not text.startswith("'"):
        return math.nan if _UNKNOWN.fullmatch(text) else text
    try:
        return unquote(text[1:], errors="surrogatepass")
    except UnicodeDecodeError:
        return text[1:]


def looks_cut(last: str, earlier: Sequence[str]) -> bool:
    """Whether a file's last cell, which has no line end after it, seems cut short beside the cells above it.

    Below "250 MiB" and "1024 MiB", both "10" and "1024 Mi" do.
    """

    def ending(cell: str) -> str:
        return "0" if cell[-1:].isdigit() else cell[-1:]

    last, earlier = last.strip(), [cell.strip() for cell in earlier]
    return bool(earlier) and not any(len(cell) <= len(last) and ending(cell) == ending(last) for cell in earlier)

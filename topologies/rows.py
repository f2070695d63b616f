"""Rows of the whitespace-separated text files that the HPCC simulator and SimAI read."""

import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from difflib import get_close_matches
from itertools import islice
from pathlib import Path

from topologies.fabric import TopologyError

MAX_FILE_BYTES = 256 * 2**20

_QUANTITY = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,3})?)(\D*)")
NO_UNIT = {"": Decimal(1)}


@dataclass(frozen=True)
class Row:
    """One line's fields, with its place for error messages."""

    path: Path
    line: int
    fields: list[str]

    def error(self, message: str) -> TopologyError:
        return TopologyError(f"{self.path}, line {self.line}: {message}")

    def expect(self, layout: str) -> None:
        """Check that the row has a field for each word of `layout`."""
        if len(self.fields) != len(layout.split()):
            raise self.error(f"expected '{layout}', found '{' '.join(self.fields)[:60]}'")

    def number(
        self, index: int, what: str, low: float, high: float, units: Mapping[str, Decimal] = NO_UNIT
    ) -> Decimal:
        """A field's exact value, times the worth of its unit."""
        text = self.fields[index]
        match = _QUANTITY.fullmatch(text[:100])
        if not match or match[2] not in units:
            close = get_close_matches(match[2], units, 3, 0) if match else list(units)[-3:]
            example = "" if units is NO_UNIT else f" with a unit, such as {' or '.join(close)}"
            raise self.error(f"{what} must be a number{example}, not '{text[:40]}'")
        value = Decimal(match[1]) * units[match[2]]
        if not low <= float(value) <= high:
            raise self.error(f"{what} is {text}; it must be from {low:,} to {high:,}")
        return value

    def integer(self, index: int, what: str, low: int, high: int) -> int:
        value = self.number(index, what, low, high)
        if value != int(value):
            raise self.error(f"{what} must be a whole number, not {self.fields[index]}")
        return int(value)


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise TopologyError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise TopologyError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise TopologyError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def read_rows(path: Path) -> Iterator[Row]:
    """The lines that hold something besides a # comment."""
    for line, text in enumerate(read_text(path).split("\n"), 1):
        if fields := text.partition("#")[0].split():
            yield Row(path, line, fields)


def next_row(rows: Iterator[Row], path: Path, what: str) -> Row:
    row = next(rows, None)
    if row is None:
        raise TopologyError(f"{path}: the file ends where {what} should be")
    return row


def declared_rows(rows: Iterator[Row], header: Row, count: int, what: str) -> Iterator[Row]:
    """Exactly `count` rows. As in the HPCC simulator, whatever follows is not read."""
    found = 0
    for row in islice(rows, count):
        found += 1
        yield row
    if found < count:
        raise header.error(f"{count} {what} are declared and {found} follow; correct the count")
    if surplus := next(rows, None):
        warnings.warn(
            f"{header.path}: {count} {what} are declared, so line {surplus.line} "
            "and all after it are ignored",
            stacklevel=3,
        )

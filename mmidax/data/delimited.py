"""The header and rows of a CSV or TSV file, as R, pandas and spreadsheets save it."""

import csv
import gzip
import logging
import zlib
from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import median_high

from mmidax.errors import InputError

logger = logging.getLogger(__name__)

_SAMPLE_ROWS = 40

Row = tuple[int, list[str]]
"""A line number and the fields on that line."""


def text_lines(path: Path) -> Iterator[str]:
    """The lines of a UTF-8 text file, which may be gzipped."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
            yield from file
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Could not read {path}: {error}. Check the path and the file.") from error


@dataclass(frozen=True)
class Delimited:
    """A table's layout. The header names every column; R's unnamed first one is ""."""

    path: Path
    delimiter: str
    header: list[str]
    header_line: int

    def rows(self) -> Iterator[Row]:
        """The rows under the header, each as wide as it."""
        width = len(self.header)
        for line, fields in _rows(self.path, self.delimiter):
            if line <= self.header_line or fields in (self.header, self.header[1:]):
                continue
            if "\n" in fields[-1] and fields[-1].count(self.delimiter) >= width:
                raise InputError(
                    f"A quote in {self.path} is never closed, at {fields[-1][:30]!r}. Remove it."
                )
            if len(fields) > width:
                raise InputError(
                    f"Line {line} of {self.path} has {len(fields)} fields, but the header on line "
                    f"{self.header_line} has {width}. Mend that line, or name every column."
                )
            yield line, fields + [""] * (width - len(fields))


def open_delimited(path: Path, row_names: Container[str] = ()) -> Delimited:
    """Find the delimiter and the header, passing over blank lines and titles.

    `row_names` that are known to occur tell a title from R's header above a single column.
    """
    samples = {each: list(islice(_rows(path, each, trying=True), _SAMPLE_ROWS)) for each in "\t;, "}
    delimiter = max(samples, key=lambda each: _fit(samples[each], each))
    sample = samples[delimiter]
    if len(sample) < 2 or (width := _width(sample)) < 2:
        raise InputError(
            f"{path} is not a table. It needs a header and rows of values, parted by commas, "
            "semicolons or tabs."
        )
    start = next(i for i, (_, fields) in enumerate(sample) if _filled(fields) >= width - 1)
    while width <= 3 and _is_title(sample[start:], width, row_names):
        start += 1
    line, header = sample[start]
    if start:
        logger.info("The header of %s is taken to be line %d.", path, line)
    body = [len(fields) for _, fields in sample[start + 1 :]]
    is_short = bool(body) and median_high(body) == len(header) + 1
    return Delimited(path, delimiter, [""] * is_short + header, line)


def _rows(path: Path, delimiter: str, trying: bool = False) -> Iterator[Row]:
    """Every row that holds anything, without padding or empty fields at its end."""
    reader = csv.reader(text_lines(path), delimiter=delimiter, skipinitialspace=True)
    try:
        for raw in reader:
            fields = list(map(str.strip, raw))
            while fields and not fields[-1]:
                fields.pop()
            if fields:
                yield reader.line_num, fields
    except csv.Error as error:
        # Under the wrong delimiter a wide line is one overlong field.
        if not trying:
            raise InputError(f"Line {reader.line_num} of {path}: {error}. Check quotes.") from error


def _width(sample: list[Row]) -> int:
    """The usual number of fields, judged away from any titles."""
    usual = median_high([len(fields) for _, fields in sample[len(sample) // 3 :]] or [0])
    # Labels for a few of the cells leave most rows with a barcode alone.
    return 2 if usual == 1 and len(sample[0][1]) == 2 else usual


def _filled(fields: list[str]) -> int:
    return len(fields) - fields.count("")


def _fit(sample: list[Row], delimiter: str) -> tuple[bool, bool]:
    """Whether a delimiter splits the rows, and whether some row could be their header.

    Ties go to the delimiter less likely to stand inside a field.
    """
    width = _width(sample)
    return width > 1, delimiter != " " and any(_filled(f) >= width - 1 for _, f in sample)


def _is_title(sample: list[Row], width: int, row_names: Container[str]) -> bool:
    """In a narrow table a title is as wide as R's header, but no data comes straight after it."""
    if len(sample) < 3 or len(sample[0][1]) >= width:
        return False
    below = sample[1][1]
    has_number = any(field[:1].isdigit() for field in below[1:])
    return len(below) < width or not (has_number or below[0] in row_names)

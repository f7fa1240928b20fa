"""Where a CSV or TSV file's header is and what parts its fields. pandas reads the rest."""

import csv
import gzip
import logging
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from statistics import median_high
from typing import IO

import numpy as np
import pandas as pd

from mmidax.errors import InputError

logger = logging.getLogger(__name__)

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".tab")
MISSING = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"]
NUMBER = re.compile(r"[-+]?[\d.,'’\s]*\d[.,]?(e[-+]?\d+)?|-?inf", re.IGNORECASE)
"""A number in any locale."""
_DECIMAL_COMMA = re.compile(r"(?![1-9]\d{0,2},\d{3}$)[-\d\s]+,\d+([eE][-+]?\d+)?")
_BLOCK_VALUES = 2**24


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """A UTF-8 text file, which may be gzipped."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Could not read {path}: {error}. Check the path and the file.") from error


def text_lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        yield from file


def ungrouped(text: pd.Series) -> pd.Series:
    """Without spaces or apostrophes between thousands, which no locale uses for a fraction."""
    text = text.str.normalize("NFKC").str.strip()
    grouped = text.str.fullmatch(r"[-+]?\d{1,3}([ '’]\d{3})+([.,]\d*)?").astype(bool)
    return text.mask(grouped, text.str.replace(r"[ '’]", "", regex=True))


@dataclass(frozen=True)
class Delimited:
    """A table's layout. The header names every column; R's unnamed first one is ""."""

    path: Path
    delimiter: str
    header: list[str]
    header_line: int
    longest: int
    """The most fields on one of the first lines."""
    sample: list[tuple[str, ...]]
    """The first fields of each column."""

    def decimal(self, columns: Iterable[int]) -> str:
        """The decimal mark is a comma if one of these columns has one that marks no thousands."""
        return (
            ","
            if any(_DECIMAL_COMMA.fullmatch(f) for i in columns for f in self.sample[i])
            else "."
        )

    def refuse_thousands(self, values: np.ndarray) -> None:
        """Where commas do not part the fields, 1.234 among whole numbers may be a count."""
        fractions = values[np.isfinite(values) & (values != np.rint(values))]
        few = self.delimiter != "," and 0 < len(fractions) < len(values) / 2
        if few and 1 < fractions.min() <= values.max() < 1000:
            raise InputError(
                f"{self.path} has whole numbers and also {fractions[0]:.3f}, which could be a "
                "fraction or a count over a thousand. Save it with no thousands separator, commas "
                "between fields and a point for decimals."
            )

    def chunks(self, text: Collection[int], decimal: str = ".") -> Iterator[pd.DataFrame]:
        """Blocks of rows, indexed by line, with numbered columns. Those in `text` stay text."""
        width = len(self.header)
        spare = range(width, self.longest + 1)
        swallowed = rf"\n(?:.*?{self.delimiter}){{{min(width - 1, 5)}}}"
        with open_text(self.path) as file:
            list(islice(file, self.header_line))
            try:
                for chunk in pd.read_csv(
                    file,
                    sep=self.delimiter,
                    names=range(spare.stop),
                    converters=dict.fromkeys([*text, *spare], _tidy),
                    decimal=decimal,
                    na_filter=False,
                    skipinitialspace=True,
                    skip_blank_lines=False,
                    low_memory=False,
                    chunksize=max(_BLOCK_VALUES // width, 1),
                ):
                    chunk.index += self.header_line + 1
                    broken = (chunk[list(spare)] != "").any(axis=1)
                    for i in text:  # Two stray quotes make one field of the lines between them.
                        broken |= chunk[i].str.contains(swallowed)
                    if broken.any():
                        raise self._broken(broken.idxmax())
                    yield chunk.iloc[:, :width]
            except pd.errors.ParserError as error:
                place = re.search(r"(line|row) (\d+)", str(error))
                if place is None:
                    raise
                raise self._broken(
                    self.header_line + int(place[2]) + (place[1] == "row")
                ) from error

    def _broken(self, line: int) -> InputError:
        text = next(islice(text_lines(self.path), line - 1, None), "")
        if text.count('"') % 2:
            return InputError(
                f"Line {line} of {self.path} has a quote that is never closed: {text[:30]!r}. "
                "Check its quotes."
            )
        return InputError(
            f"Line {line} of {self.path} has {text.count(self.delimiter) + 1} fields, but the "
            f"header on line {self.header_line} has {len(self.header)}. Mend that line, or name "
            "every column."
        )

    def text(self) -> pd.DataFrame:
        """Every field as text, without empty rows, repeats of the header or unused columns."""
        frame = pd.concat(self.chunks(range(len(self.header)))).set_axis(self.header, axis=1)
        frame = frame[(frame != "").any(axis=1) & (frame != self.header).any(axis=1)]
        used = (frame.columns != "") | (frame != "").any().to_numpy()
        return frame.loc[:, used].reset_index(drop=True)


def open_delimited(path: Path, row_names: Container[str] = ()) -> Delimited:
    """Take the delimiter that splits most lines alike, and the first line as wide as the rows.

    R's header is one field short. `row_names` that are known to occur tell it from a title.
    """
    lines = list(islice(text_lines(path), 60))
    splits = {delimiter: _split(lines, delimiter) for delimiter in "\t;, "}
    delimiter = max(splits, key=lambda each: _n_alike(splits[each]) / (2 if each == " " else 1))
    numbers, rows = list(splits[delimiter]), list(splits[delimiter].values())
    if len(rows) < 2 or not _n_alike(splits[delimiter]):
        raise InputError(
            f"{path} is not a table. It needs a header and rows of values, parted by commas, "
            "semicolons or tabs."
        )
    longest = max(len(_trimmed(row)) for row in rows)
    width = max(2, min(median_high(map(len, rows[len(rows) // 3 :])), longest))
    start = _header(rows, width, row_names)
    if start:
        logger.info("The header of %s is line %d. Those above are left out.", path, numbers[start])
    header, body = _trimmed(rows[start]), rows[start + 1 :]
    if not body:
        raise InputError(f"{path} has a header but no rows. Export it again.")
    if len(header) == width - 1:  # The names have no heading, and seldom come last.
        begins_with_values = len(rows[start]) >= width and NUMBER.fullmatch(body[-1][0])
        last = begins_with_values and not all(NUMBER.fullmatch(_trimmed(row)[-1]) for row in body)
        header = [*header, ""] if last else ["", *header]
    columns = [column[1:] for column in zip_longest(header, *body, fillvalue="")]
    return Delimited(path, delimiter, header, numbers[start], len(columns), columns[: len(header)])


def _tidy(field: str) -> str:
    return unicodedata.normalize("NFC", field.strip())


def _split(lines: list[str], delimiter: str) -> dict[int, list[str]]:
    """The fields of each row that holds anything, by the number of its last line."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = {}
    with suppress(csv.Error):  # Under the wrong delimiter a wide line is one overlong field.
        for row in reader:
            rows[reader.line_num] = list(map(_tidy, row))
    return {line: row for line, row in rows.items() if any(row)}


def _n_alike(rows: dict[int, list[str]]) -> int:
    widths = Counter(len(row) for row in rows.values() if len(row) > 1)
    return max((n + (width - 1 in widths) for width, n in widths.items()), default=0)


def _trimmed(row: list[str]) -> list[str]:
    return row[: max(i for i, field in enumerate(row) if field) + 1]


def _header(rows: list[list[str]], width: int, row_names: Container[str]) -> int:
    least = min(width - 1, 0.8 * width)
    wide = [i for i, row in enumerate(rows) if len(row) - row.count("") >= least] or [0]
    if width > 3:
        return wide[0]
    # In a narrow table a title is as wide as R's header, so look upwards from the first values.
    for above, i in zip([None, *wide], wide, strict=False):
        row = rows[i]
        has_values = any(map(NUMBER.fullmatch, row[1:])) or any(f in row_names for f in row)
        if len(row) >= width and has_values:
            return i if above is None else above
        if len(_trimmed(row)) >= width:
            return i
    return wide[0]

"""Where a CSV or TSV file's header is and what parts its fields. pandas reads the rest."""

import csv
import gzip
import io
import logging
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice, pairwise, zip_longest
from pathlib import Path
from statistics import median_high
from typing import IO

import pandas as pd

from mmidax.data.names import ABOUT_CELLS, NAME_HEADING
from mmidax.errors import InputError

logger = logging.getLogger(__name__)

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".tab")
MISSING = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"]
NUMBER = re.compile(r"[-+−]?[\d.,'’\s]*\d[.,]?(e[-+]?\d+)?|-?inf", re.IGNORECASE)
"""A number in any locale."""
_DECIMAL_COMMA = re.compile(r"[-+−]?(?![1-9]\d{0,2},\d{3}$)\d[\d\s]*,\d+([eE][-+]?\d+)?")
_OWN_HEADING = re.compile(r"(cell|gene)?[._ ]?(barcode|symbol)|(cell|gene)([._ ]?(id|name))?", re.I)
"""What can only stand above the rows' own names."""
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


def decimal_mark(fields: Iterable[str]) -> str:
    """A comma if some field has one that cannot mark thousands, and otherwise a point."""
    return "," if any(map(_DECIMAL_COMMA.fullmatch, fields)) else "."


def ungrouped(text: pd.Series) -> pd.Series:
    """Without spaces or apostrophes between thousands, which no locale uses for a fraction."""
    text = text.str.normalize("NFKC").str.strip().str.replace("−", "-")
    grouped = text.str.fullmatch(r"[-+]?\d{1,3}([ '’]\d{3})+([.,]\d*)?").astype(bool)
    return text.mask(grouped, text.str.replace(r"[ '’]", "", regex=True))


def numbers(fields: pd.Series, decimal: str | None = None) -> pd.Series:
    """NaN for each field that is not plainly a number, such as 1,200 with no `decimal` to go by."""
    decimal = decimal or decimal_mark(fields)
    text = ungrouped(fields).str.translate(str.maketrans(f"{decimal}.", f".{decimal}"))
    return pd.to_numeric(text, errors="coerce")


def tidy(field: str) -> str:
    return unicodedata.normalize("NFC", field.strip())


class _Lines(io.TextIOBase):
    """Lines as a file that pandas can read."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines = lines

    def read(self, size: int | None = -1) -> str:
        return next(self._lines, "")


@dataclass(frozen=True)
class Delimited:
    """A table's layout. The header names every column; R's unnamed first one is ""."""

    path: Path
    delimiter: str
    header: list[str]
    header_line: int
    sample: list[tuple[str, ...]]
    """The first fields of each column, and of any that trail the header."""
    padded: bool = False
    """Whether the header ended in a blank, and only the places of text and numbers explain it."""

    def chunks(self, text: Collection[int], decimal: str = ".") -> Iterator[pd.DataFrame]:
        """Blocks of rows, indexed by line, with numbered columns. Those in `text` stay text."""
        width = len(self.header)
        spare = range(width, len(self.sample) + 1)  # pandas may drop the end of an overlong line.
        swallowed = rf"\n(?:.*?{self.delimiter}){{{min(width - 1, 5)}}}"
        with open_text(self.path) as file:
            try:
                for chunk in pd.read_csv(
                    _Lines(self._body(file)),
                    sep=self.delimiter,
                    names=range(spare.stop),
                    converters=dict.fromkeys([*text, *spare], tidy),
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
                if not (place := re.search(r"(line|row) (\d+)", str(error))):
                    raise
                line = int(place[2]) + (place[1] == "row")  # pandas counts rows from 0.
                raise self._broken(self.header_line + line) from error

    def _body(self, file: IO[str]) -> Iterator[str]:
        """The lines below the header. Where tables were joined, its repeats are made blank."""
        own = [heading.lower() for heading in self.header if heading]
        words = [heading for heading in own if not NUMBER.fullmatch(heading)]
        corner = self.header[0].lower() if NAME_HEADING.fullmatch(self.header[0]) else ""
        for number, line in islice(enumerate(file, 1), self.header_line, None):
            line = line.lstrip("\ufeff")
            folded = line.lower()
            start = folded.partition(self.delimiter)[0].strip().strip('"')
            # Splitting every line of a wide table would take longer than reading it.
            if start in ("", *own[:1]) or any(word in folded for word in words[:3]):
                fields = list(filter(None, _split([folded], self.delimiter).get(1, ())))
                n_shared = len(set(words).intersection(fields))
                if fields == own:
                    line = "\n"
                elif n_shared > max(1, len(words) / 2) or (corner and start == corner):
                    raise self.second_header(number)
            yield line

    def second_header(self, line: int) -> InputError:
        return InputError(
            f"Line {line} of {self.path} looks like a second header, and differs from the one on "
            f"line {self.header_line}. Give the tables as separate files, or one header for all."
        )

    def _broken(self, line: int) -> InputError:
        text = next(islice(text_lines(self.path), line - 1, None), "")
        fault = (
            f"a quote that is never closed: {text[:30]!r}. Check its quotes"
            if text.count('"') % 2
            else f"{text.count(self.delimiter) + 1} fields, but the header on line "
            f"{self.header_line} has {len(self.header)}. Mend that line, or name every column"
        )
        return InputError(f"Line {line} of {self.path} has {fault}.")

    def text(self) -> pd.DataFrame:
        """Every field as text, without empty rows or unused columns."""
        if self.padded:
            raise _unnamed_column(self.path)
        frame = pd.concat(self.chunks(range(len(self.header)))).set_axis(self.header, axis=1)
        frame = frame[(frame != "").any(axis=1)]
        used = (frame.columns != "") | (frame != "").any().to_numpy()
        return frame.loc[:, used].reset_index(drop=True)


def open_delimited(path: Path, row_names: Container[str] = ()) -> Delimited:
    """Take the delimiter that splits most lines alike, and the first line as wide as the rows.

    R's header is one field short. `row_names` that are known to occur tell it from a title.
    """
    lines = list(islice(text_lines(path), 60))
    delimiter = max("\t;, ", key=lambda each: _n_alike(lines, each))
    rows = _split(lines, delimiter)
    if len(rows) < 2 or not _n_alike(lines, delimiter):
        raise InputError(
            f"{path} is not a table. It needs a header and rows of values, parted by commas, "
            "semicolons or tabs."
        )
    usual = median_high(map(len, list(rows.values())[len(rows) // 3 :]))  # Below any titles.
    width = max(2, min(usual, max(len(_trimmed(row)) for row in rows.values())))
    line = _header_line(rows, width, row_names)
    if line > min(rows):
        logger.info("The header of %s is line %d. Those above are left out.", path, line)
    if not (body := [row for number, row in rows.items() if number > line and row != rows[line]]):
        raise InputError(f"{path} has a header but no rows. Export it again.")
    header, padded = _trimmed(rows[line]), False
    if len(header) == width - 1:
        if _OWN_HEADING.fullmatch(header[0]) and _only_first_has_names(body):
            raise _unnamed_column(path)
        padded = len(rows[line]) >= max(usual, width) and not _begins_as_r(header, body, row_names)
        header = _with_blank(path, header, body) if padded else ["", *header]
    sample = [column[1:] for column in zip_longest(header, *body, fillvalue="")]
    return Delimited(path, delimiter, header, line, sample, padded)


def _split(lines: list[str], delimiter: str) -> dict[int, list[str]]:
    """The fields of each row that holds anything, by the number of its last line."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = {}
    with suppress(csv.Error):  # Under the wrong delimiter a wide line is one overlong field.
        for row in reader:
            rows[reader.line_num] = list(map(tidy, row))
    return {line: row for line, row in rows.items() if any(row)}


def _n_alike(lines: list[str], delimiter: str) -> float:
    """How many lines split into one width, with R's header. Spaces count half, as text has them."""
    widths = Counter(len(row) for row in _split(lines, delimiter).values() if len(row) > 1)
    most = max((n + (width - 1 in widths) for width, n in widths.items()), default=0)
    return most / 2 if delimiter == " " else most


def _trimmed(row: list[str]) -> list[str]:
    return row[: max(i for i, field in enumerate(row) if field) + 1]


def _header_line(rows: dict[int, list[str]], width: int, row_names: Container[str]) -> int:
    least = min(width - 1, 0.8 * width)
    wide = [line for line, row in rows.items() if len(row) - row.count("") >= least] or [min(rows)]
    if width <= 3:  # A title is as wide as R's header, so look upwards from the first values.
        for above, line in pairwise([wide[0], *wide]):
            row = rows[line]
            has_values = any(map(NUMBER.fullmatch, row[1:])) or any(f in row_names for f in row)
            if len(row) >= width and has_values:
                return above
            if len(_trimmed(row)) >= width:
                return line
    return wide[0]


def _only_first_has_names(body: list[list[str]]) -> bool:
    """Whether the first column is of distinct words, and the second is not."""
    first, second = (
        len({row[i] for row in body if row[i:] and not NUMBER.fullmatch(row[i])}) for i in (0, 1)
    )
    # R makes row names from a column with repeats by adding numbers to them.
    is_source = all(row[1:] and row[1] and row[0].startswith(row[1]) for row in body)
    return first > 0.8 * len(body) >= second and not is_source


def _begins_as_r(header: list[str], body: list[list[str]], row_names: Container[str]) -> bool:
    """Whether known names stand under a heading that cannot be theirs, such as `orig.ident`."""
    could_name = NAME_HEADING.fullmatch(header[0]) or re.match(
        "(?i)sample|label|cell.?$", header[0]
    )
    is_note = bool(ABOUT_CELLS.fullmatch(header[0])) and not could_name
    return is_note and any(row[0] in row_names for row in body)


def _unnamed_column(path: Path) -> InputError:
    return InputError(
        f"Either the first or the last column of {path} has no heading. Name the last, or if R "
        "wrote the file, move the headings one column to the right."
    )


def _with_blank(path: Path, header: list[str], body: list[list[str]]) -> list[str]:
    """A header ends in a blank if a spreadsheet padded R's, or if the last column has no name."""
    filled = [(i, field) for row in body for i, field in enumerate(row) if field not in MISSING]
    text = {i for i, field in filled if not NUMBER.fullmatch(field)}
    if NAME_HEADING.fullmatch(header[0]) or (len(header) in text and len(text) > 1):
        raise _unnamed_column(path)
    return [*header, ""] if len(header) in text else ["", *header]

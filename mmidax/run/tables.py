"""A run's tables, which a user may type into. One that differs from its hash is never deleted."""

import hashlib
import json
import logging
from collections.abc import Collection, Mapping
from itertools import count
from pathlib import Path

import pandas as pd

from mmidax.data.write import replacing, write_csv

logger = logging.getLogger(__name__)

REPORT_TABLES = "report_tables"
EDITED_TABLES = "edited_tables"
NAMES = "suggested_names"
_TABLES = ["differential_expression", "differential_abundance", "state_shift", NAMES]
_TABLES += ["pseudotime", "gene_set_variation"]
_HASHES = ".mmidax.tables"


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def report_tables(run: Path) -> list[Path]:
    """The tables that reports have left in the run."""
    names = dict.fromkeys([*(f"{name}.csv" for name in _TABLES), *_hashes(run)])
    return [path for name in names if (path := run / REPORT_TABLES / name).is_file()]


def write_report_tables(
    run: Path, tables: Mapping[str, pd.DataFrame], inputs: Collection[Path]
) -> list[Path]:
    """Put these in the place of the earlier report's, and return where they are.

    The suggested names hold for any report on these types, so only newer ones replace them. Names
    that were typed in and the report's own `inputs` stay, and a new table is then written beside.
    """
    hashes, written = _hashes(run), []
    for path in report_tables(run):
        untouched = hashes.get(path.name) == file_hash(path)
        is_input = any(path.samefile(each) for each in inputs if each.exists())
        if not is_input and (not path.stem.startswith(NAMES) or (untouched and NAMES in tables)):
            _discard(path, run, untouched)
            hashes.pop(path.name, None)
    for name, table in tables.items():
        written.append(path := _free(usual := run / REPORT_TABLES / f"{name}.csv"))
        if path != usual:
            logger.warning("%s is yours and stays as it is. The new table is %s.", usual, path.name)
        write_csv(table, path, index=False)
        hashes[path.name] = file_hash(path)
    if hashes != _hashes(run):
        with replacing(run / _HASHES) as temporary:
            temporary.write_text(json.dumps(hashes), "utf-8")
    return written


def discard_report_tables(run: Path) -> None:
    """For when the types that they describe are replaced."""
    hashes = _hashes(run)
    for path in report_tables(run):
        _discard(path, run, hashes.get(path.name) == file_hash(path))
    (run / _HASHES).unlink(missing_ok=True)


def _discard(table: Path, run: Path, untouched: bool) -> None:
    if untouched:
        table.unlink()
    else:
        set_aside(table, run)


def set_aside(table: Path, run: Path) -> None:
    """Move an outdated table that may have been typed into out of the way."""
    (run / EDITED_TABLES).mkdir(exist_ok=True)
    kept = table.rename(_free(run / EDITED_TABLES / table.name))
    logger.warning("%s is out of date but may hold your changes. It is now %s.", table, kept)


def _free(path: Path) -> Path:
    names = (path.with_stem(f"{path.stem}_{i}") if i > 1 else path for i in count(1))
    return next(each for each in names if not each.exists())


def _hashes(run: Path) -> dict[str, str]:
    try:
        return {Path(name).name: x for name, x in json.loads((run / _HASHES).read_bytes()).items()}
    except (OSError, ValueError, AttributeError):
        return {}

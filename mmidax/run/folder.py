"""A run folder that loses no finished work, wherever a fit is stopped.

`summary.json` marks a finished run and `checkpoints/` an unfinished one. Each bears the fingerprint
of its data and settings. A folder has both while a new run is replacing an old one.
"""

import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mmidax.errors import InputError, local_path
from mmidax.run.tables import discard_report_tables, file_hash, report_tables, set_aside

SUMMARY = "summary.json"
REPORT = "report.html"
CELLS = "cells.h5ad"
TABLES = CELL_TABLE, MARKER_TABLE, PROGRAMME_TABLE = "cells.csv", "markers.csv", "programmes.csv"
RESULTS = ("model/arrays.npz", "model/model.json", CELLS, *TABLES, REPORT)

_LOCK = ".mmidax.lock"
_MARK = "mmidax-"


class RunFolder:
    """The folder as one fit sees it. Nothing is written before `begin`."""

    def __init__(self, path: str | Path, *, resume: bool, overwrite: bool) -> None:
        self.path = local_path(path)
        self.resume, self.overwrite = resume, overwrite
        self.checkpoints = self.path / "checkpoints"
        self.staging = self.checkpoints / "results"
        """Where results wait until all of them are written."""
        self._lock = FileLock(self.path / _LOCK, blocking=False)

    def check(self, inputs: Iterable[Path] = ()) -> None:
        """Refuse whatever can be refused before the input is read."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Give --out a folder.")
        names = [*RESULTS, SUMMARY, self.checkpoints.name]
        refuse_to_replace(
            inputs, [*(self.path / name for name in names), *report_tables(self.path)]
        )
        if (self.path / _LOCK).exists():
            self._acquire()
        if foreign := self._foreign():
            raise InputError(
                f"{foreign[0]} is not from a run of mmidax, and would be replaced. "
                "Move it, or choose another --out."
            )
        if self.overwrite or (self.resume and (self._unfinished() or self._finished())):
            return
        if self._unfinished():
            raise InputError(
                f"{self.path} holds an unfinished run. Use --resume to go on with it, "
                "--overwrite to start again, or another --out."
            )
        if self._results():
            raise InputError(
                f"{self.path} holds an earlier run. Use --overwrite to replace it, "
                "or another --out."
            )

    def begin(self, fingerprint: str) -> bool:
        """Take the folder for this fit. False if it holds this very fit, finished."""
        self.check()
        self.path.mkdir(parents=True, exist_ok=True)
        self._acquire()
        self.check()  # Another run may have come and gone before the lock was ours.
        if self.resume and self._unfinished() == fingerprint:
            return True
        if self.resume and self._finished() == fingerprint:
            return False
        if self.resume and (self._unfinished() or self._finished()):
            raise InputError(
                f"The run in {self.path} was made with other data or settings, or by another "
                "version of mmidax. Resume with the same, start again with --overwrite, or use "
                "another --out."
            )
        self._remove_checkpoints()
        self.checkpoints.mkdir()
        (self.checkpoints / f"{_MARK}{fingerprint}").touch()
        return True

    def publish(self) -> None:
        """Move the staged results into place. A stop halfway leaves a run to be resumed."""
        hashes = read_summary(self.path).get("tables", {})
        for name in hashes.keys() & TABLES:
            if (table := self.path / name).exists() and file_hash(table) != hashes[name]:
                set_aside(table, self.path)
        discard_report_tables(self.path)
        (self.path / SUMMARY).unlink(missing_ok=True)
        (self.path / "model").mkdir(exist_ok=True)
        for name in RESULTS:
            (self.path / name).unlink(missing_ok=True)
        for name in (*RESULTS, SUMMARY):
            if (self.staging / name).exists():
                shutil.move(self.staging / name, self.path / name)
        self._remove_checkpoints()

    def close(self) -> None:
        self._lock.release(force=True)

    def _acquire(self) -> None:
        try:
            self._lock.acquire()
        except Timeout:
            raise InputError(
                f"Another run is writing in {self.path}. Wait for it to end, or use another --out."
            ) from None

    def _finished(self) -> str | None:
        return read_summary(self.path).get("fingerprint")

    def _unfinished(self) -> str | None:
        marks = self.checkpoints.glob(f"{_MARK}{'[0-9a-f]' * 64}")
        return next((mark.name.removeprefix(_MARK) for mark in marks), None)

    def _results(self) -> list[Path]:
        return [self.path / name for name in (*RESULTS, SUMMARY) if (self.path / name).exists()]

    def _foreign(self) -> list[Path]:
        """What bears one of a run's names, with no sign that a run made it."""
        if self._unfinished():
            return []
        if self.checkpoints.is_file() or any(self.checkpoints.glob("*")):
            return [self.checkpoints]
        if (self.path / "model").is_file():
            return [self.path / "model"]
        lost_summary = (self.path / _LOCK).exists() and (self.path / "model/model.json").exists()
        return [] if self._finished() or lost_summary else self._results()

    def _remove_checkpoints(self) -> None:
        # Renamed first, so that half-deleted checkpoints are never taken for a run.
        doomed = self.path / ".mmidax.removing"
        shutil.rmtree(doomed, ignore_errors=True)
        if self.checkpoints.exists():
            self.checkpoints.rename(doomed)
            shutil.rmtree(doomed, ignore_errors=True)


def run_folder(out: str | Path | None, resume: bool, overwrite: bool) -> RunFolder | None:
    """The folder that a fit's arguments ask for, if any."""
    if resume and overwrite:
        raise InputError("Give --resume or --overwrite, not both.")
    if (resume or overwrite) and out is None:
        raise InputError("resume and overwrite act on a run folder. Give it as out.")
    return None if out is None else RunFolder(out, resume=resume, overwrite=overwrite)


def refuse_to_replace(inputs: Iterable[Path], outputs: list[Path]) -> None:
    """Refuse an output that is an input, or a folder around one, under any name."""
    for path in filter(os.path.exists, inputs):  # Unlike Path, it takes a long list of genes.
        around = [path, *path.resolve().parents]
        if any(out.samefile(place) for out in outputs if out.exists() for place in around):
            raise InputError(
                f"The results would replace the input {path}. Move it, or choose another --out."
            )


def read_summary(run: Path) -> dict[str, Any]:
    """The summary of a finished run, or nothing."""
    try:
        summary = json.loads((run / SUMMARY).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return summary if isinstance(summary, dict) and "mmidax_version" in summary else {}

"""A table that says what to call the types, and which of them to split."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from mmidax.data.delimited import MISSING, open_delimited
from mmidax.data.names import examples
from mmidax.errors import InputError

_HEADINGS = {
    "type": ("type", "mmidaxtype", "cluster", "oldname", "old"),
    "name": ("name", "newname", "new", "celltype", "label", "annotation"),
    "split": ("split", "splitinto", "ntypes", "parts"),
}
_WHOLE_NUMBER = re.compile(r"(\d{1,9})(?:[.,]0{1,2})?")
_FAILED_FORMULA = re.compile(r"#[A-Z/0]+[!?]")
_GUARD = re.compile(r"^'(?=[-=+@])")
"""What `write_csv` puts before text that a spreadsheet would take for a formula."""


class Edits(NamedTuple):
    names: dict[str, str]
    """Each type's new name."""
    splits: dict[str, int]
    """How many parts to make, by the new name."""


def read_edits(path: Path, types: Collection[str]) -> Edits:
    """From the columns `type`, and `name` or `split` or both. An empty field changes nothing."""
    table = _columns(path, open_delimited(path).text())
    names: dict[str, str] = {}
    splits: dict[str, int] = {}
    for old, name, parts in table[table.ne("").any(axis=1)].itertuples(index=False):
        if old not in types and (number := _WHOLE_NUMBER.fullmatch(old)):
            old = number[1]
        if old not in types:
            what = f"the type {old!r}" if old else f"no type beside {name or parts!r}"
            raise InputError(f"{path} has {what}. The run's types are {examples(types, 20)}.")
        if _FAILED_FORMULA.fullmatch(name):
            raise InputError(f"{path} has the error {name} as the name of type {old!r}. Mend it.")
        if name not in MISSING and names.setdefault(old, name) != name:
            raise InputError(f"{path} names type {old!r} both {names[old]!r} and {name!r}.")
        if parts not in MISSING:
            if not (number := _WHOLE_NUMBER.fullmatch(parts)) or int(number[1]) < 1:
                raise InputError(
                    f"{path} splits type {old!r} into {parts!r}. Give the number of types to make "
                    "of it, or leave the field empty."
                )
            _ask_once(path, splits, old, int(number[1]))
    by_name: dict[str, int] = {}
    for old, n_parts in splits.items():
        if n_parts > 1:
            _ask_once(path, by_name, names.get(old, old), n_parts)
    if not by_name and all(old == name for old, name in names.items()):
        raise InputError(f"{path} changes nothing. Give some type a new name, or a split.")
    return Edits(names, by_name)


def _ask_once(path: Path, splits: dict[str, int], name: str, n_parts: int) -> None:
    if splits.setdefault(name, n_parts) != n_parts:
        raise InputError(f"{path} splits {name!r} into both {splits[name]} and {n_parts} types.")


def _columns(path: Path, table: pd.DataFrame) -> pd.DataFrame:
    headings = [re.sub(r"[\W_]", "", heading).lower() for heading in table]
    found = {}
    for column, spellings in _HEADINGS.items():
        if heading := next((each for each in spellings if each in headings), None):
            if headings.count(heading) > 1:
                raise InputError(f"{path} has two columns headed {heading!r}. Keep one.")
            fields = table.iloc[:, headings.index(heading)]
            found[column] = [_GUARD.sub("", " ".join(field.split())) for field in fields]
    if "type" not in found or len(found) < 2:
        raise InputError(
            f"{path} has the headings {examples(table.columns, 8)}. Head the run's types 'type', "
            "their new names 'name', and any numbers of parts 'split'."
        )
    return pd.DataFrame(found, dtype=object).reindex(columns=list(_HEADINGS), fill_value="")

"""The pieces that a page is made of. They hold plain text, which the template escapes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
import pandas as pd

BLANK = "–"
_MODALITIES = {"rna": "RNA", "ephys": "electrophysiology", "atac": "ATAC", "adt": "protein"}
Columns = dict[str, tuple[Iterable[Any], str]]
"""Each heading's values and their format, which is "" for text."""


@dataclass(frozen=True)
class Plot:
    title: str
    figures: dict[str, dict[str, Any]]
    """Plotly figures by name. The reader chooses among several."""
    caption: str


class Table(NamedTuple):
    """A click on a row chooses the type in it, if the first heading is "Type"."""

    title: str
    header: list[str]
    numeric: list[bool]
    rows: list[tuple[str, ...]]
    """Texts beyond the header's length are searched, but not shown."""
    caption: str
    file: str = ""
    """Where the run has all of it."""
    in_panel: bool = False
    """Whether the chosen type's rows also stand beside the map."""


@dataclass(frozen=True)
class Section:
    title: str
    parts: list[Plot | Table] = field(default_factory=list)
    text: str = ""
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    """The full results behind it, by file name."""
    genes: Sequence[str] = ()
    """Those that it names, which should be on the map. The most important come first."""


def asset(name: str) -> str:
    return (files("mmidax.report") / "assets" / name).read_text("utf-8")


def template(name: str) -> jinja2.Template:
    templates = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return templates.from_string(asset(name), {"style": asset("page.css")})


def plot(title: str, figure: dict[str, Any], caption: str) -> Plot:
    return Plot(title, {"": figure}, caption)


def table(title: str, columns: Columns, caption: str = "", **options: Any) -> Table:
    """A column that says nothing in any row is left out."""
    cells = {name: [written(x, form) for x in values] for name, (values, form) in columns.items()}
    cells = {name: texts for name, texts in cells.items() if set(texts) != {BLANK}}
    numeric = [bool(columns[name][1]) for name in cells]
    rows = list(zip(*cells.values(), strict=True))
    return Table(title, list(cells), numeric, rows, caption, **options)


def written(value: Any, form: str) -> str:
    if pd.api.types.is_bool(value):
        return "yes" if value else "no"
    return BLANK if pd.isna(value) or value == "" else format(value, form)


def spoken(modality: str) -> str:
    return _MODALITIES.get(modality.lower(), modality)


def counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def listed(names: Iterable[object], most: int = 10) -> str:
    texts = list(map(str, names))
    return ", ".join(texts[:most]) + " and others" * (len(texts) > most)


def quoted(names: Iterable[object]) -> str:
    return listed(f"“{name}”" for name in names)


def first_names(frame: pd.DataFrame, rows: pd.DataFrame, n: int) -> list[str]:
    """For each of `rows`, the first `n` features of `frame` that agree with it in every column."""
    names: dict[tuple[str, ...], list[str]] = {}
    frame = frame.groupby(list(rows), observed=True).head(n)
    keys = frame[list(rows)].astype(str).itertuples(index=False, name=None)
    for key, feature in zip(keys, frame["feature"].astype(str), strict=True):
        names.setdefault(key, []).append(feature)
    wanted = rows.astype(str).itertuples(index=False, name=None)
    return [", ".join(names.get(key, [])) for key in wanted]

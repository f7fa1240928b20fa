"""Read lists of marker genes as people and programs write them."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from mmidax.analysis.gene_sets import GeneSets, read_gmt
from mmidax.data.delimited import MISSING, numbers, open_delimited
from mmidax.data.names import caseless, examples
from mmidax.errors import InputError

logger = logging.getLogger(__name__)

MOST_GENES = 50
"""Of each sign. Programs list the best first, and their many weak genes would outvote those."""
# Headings are matched in lower case, with only their letters and digits.
_NAME_HEADINGS = ["cellname", "celltypename", "celltype", "type", "label", "annotation"]
_NAME_HEADINGS += ["cluster", "population", "group", "geneset", "set", "name"]
_PRESENT = r"pos(itive)?|up(regulated)?|high|present|expressed|enriched"
_ABSENT = r"neg(ative)?|down(regulated)?|low|absent|notexpressed|depleted"
_SIGN = rf"({_PRESENT}|{_ABSENT})"
_GENE_HEADING = re.compile(
    rf"{_SIGN}?(official)?((gene|marker|feature|symbol)s?)+(names?|ids?)?{_SIGN}?(more)?\d*|names"
)
_ABSENT_HEADING = re.compile(rf"^({_ABSENT})|({_ABSENT})\d*$|more2$")  # The last is ScType's.
_SIGN_HEADING = re.compile(rf"(marker|gene)?(sign|direction|regulation|polarity)|(is)?{_SIGN}")
_EFFECT_HEADINGS = [
    r".*(log\d*f(old)?c|l2?fc|fold).*|(avg|mean)?fc",
    r".*(effect|cohen|diff).*|[zt]?(score|stat(istic)?)s?|weight|coef\w*|[zt]",
]


class MarkerList(NamedTuple):
    """Under the names that the genes have in the data."""

    positive: list[str]
    negative: list[str]
    n_listed: int
    """The positive markers, with those that the data lacks."""


def read_marker_lists(given: GeneSets | pd.DataFrame, features: pd.Index) -> dict[str, MarkerList]:
    """Genes are matched in any letter case. One that ends in a minus sign is a negative marker."""
    spellings = {caseless(gene): gene for gene in features}
    if isinstance(given, pd.DataFrame):
        given = _from_table(given.astype("string").fillna(""), spellings)
    elif not isinstance(given, Mapping):
        path = Path(given).expanduser()
        is_gmt = ".gmt" in path.name.lower()
        given = read_gmt(path) if is_gmt else _from_table(open_delimited(path).text(), spellings)
    if not given:
        raise InputError("The marker lists are empty. Give names, each with its genes.")
    lists, absent, long = {}, [], []
    for name, genes in given.items():
        signs: dict[str, bool] = {}
        for entry in _split(genes) if isinstance(genes, str) else map(str, genes):
            gene = entry if entry in features else entry.rstrip("+-−–")
            is_positive = gene == entry or entry.endswith("+")
            gene = gene if gene in features else spellings.get(caseless(gene), gene)
            if signs.setdefault(gene, is_positive) != is_positive:
                raise InputError(
                    f"{gene!r} is both a positive and a negative marker of {name!r}. Keep one."
                )
        absent += [gene for gene in signs if gene not in features]
        positive, negative = (
            [gene for gene in signs if gene in features and signs[gene] == sign]
            for sign in (True, False)
        )
        if max(len(positive), len(negative)) > MOST_GENES and not _is_alphabetical(positive):
            positive, negative = positive[:MOST_GENES], negative[:MOST_GENES]
            long.append(name)
        lists[str(name)] = MarkerList(positive, negative, sum(signs.values()))
    if not any(own.positive or own.negative for own in lists.values()):
        raise InputError(
            f"The marker lists ({examples(absent, 5)}) share no gene with the data "
            f"({examples(features, 5)}). Use lists of the same species and naming."
        )
    if long:
        logger.warning("Only the first %d markers of %s are used.", MOST_GENES, examples(long, 10))
    if absent:
        logger.warning("The data lacks %d of the markers: %s", len(absent), examples(absent, 10))
    if few := [
        name for name, own in lists.items() if len(own.positive) < np.clip(own.n_listed, 1, 2)
    ]:
        logger.warning("Too few positive markers are left of %s to name a type.", examples(few, 10))
    return {name: own for name, own in lists.items() if own.positive or own.negative}


def _is_alphabetical(genes: list[str]) -> bool:
    """Then the first are not the best. Programs differ in where they sort digits and dashes."""
    initials = [gene[0].upper() for gene in genes]
    return initials == sorted(initials)


def _from_table(table: pd.DataFrame, known: Mapping[str, str]) -> dict[str, list[str]]:
    headings = [re.sub(r"[\W_]", "", str(heading)).lower() for heading in table]
    columns = [column for _, column in table.items()]
    names = next((headings.index(each) for each in _NAME_HEADINGS if each in headings), None)
    genes = [i for i, heading in enumerate(headings) if _GENE_HEADING.fullmatch(heading)]
    if names is not None and genes:
        others = {headings[i]: columns[i] for i in range(len(columns)) if i not in (names, *genes)}
        negative = _negative_rows(pd.DataFrame(others, table.index))
        lists: dict[str, list[str]] = {}
        for i in genes:
            minus = negative | bool(_ABSENT_HEADING.search(headings[i]))
            for name, field, is_minus in zip(columns[names], columns[i], minus, strict=True):
                if (own := _split(field)) and not name:
                    raise InputError(
                        f"The marker {own[0]!r} has no name beside it. Name every row."
                    )
                for gene in own:
                    lists.setdefault(" ".join(name.split()), []).append(gene + "-" * int(is_minus))
        return lists
    # A column with no heading holds the row numbers of pandas or R.
    named = {str(column.name): _split(" ".join(column)) for column in columns if column.name != ""}
    named = {name: own for name, own in named.items() if own}
    are_genes = [any(caseless(g.rstrip("+-")) in known for g in own) for own in named.values()]
    has_heading = sum(caseless(name) in known for name in named) < len(named) / 2
    is_wide = names is None and not genes and has_heading and sum(are_genes) > len(named) / 2
    if not is_wide or not are_genes[0] or table.columns[table.columns != ""].has_duplicates:
        raise InputError(
            f"The table of markers has the headings {examples(table.columns, 8)}. Head the names "
            "'cell_type' and the genes 'gene', or give each name once, above a column of its genes."
        )
    return named


def _negative_rows(table: pd.DataFrame) -> np.ndarray:
    """[rows] by the columns beside the names and genes: one of signs, or else one of effects."""
    effects, unread = {}, {}
    for heading, column in table.items():
        text = column.str.lower().str.replace("[−–]", "-", regex=True).str.strip()
        text = text.mask(column.isin(MISSING), "")
        words = text.str.replace(r"(?<=[a-z])[-_ ]|markers?$", "", regex=True)
        minus, plus = words.str.fullmatch(f"-|{_ABSENT}"), words.str.fullmatch(rf"\++|{_PRESENT}|")
        values = numbers(text)
        if _SIGN_HEADING.fullmatch(str(heading)):
            yes = plus & (text != "") | words.isin(["true", "yes"]) | (values > 0)
            no = minus | words.isin(["false", "no"]) | (values <= 0)
            if len(unclear := column[~(yes | no | (text == ""))]):
                raise InputError(
                    f"The markers' column {heading!r} has {examples(unclear.unique())}. Write + "
                    "for a gene that the type has, and - for one that it lacks."
                )
            return np.asarray(yes if re.search(_ABSENT, str(heading)) else no, bool)
        # A column of blanks and dashes is only empty.
        if (minus | plus).all() and minus.any() and (plus & (text != "")).any():
            return np.asarray(minus, bool)
        if values.notna().any():
            effects[str(heading)] = values.to_numpy()
            unread[str(heading)] = column[values.isna() & ~text.isin(["", "-"])]
    for pattern in _EFFECT_HEADINGS:
        for heading in filter(re.compile(pattern).fullmatch, effects):
            if len(unread[heading]):
                raise InputError(
                    f"The markers' column {heading!r} has {examples(unread[heading].unique())}, "
                    "whose sign is not clear. Write plain numbers, or leave those fields empty."
                )
            is_ratio = re.search("fold|fc", heading) and not re.search("log|l2?fc", heading)
            return effects[heading] < (1 if is_ratio and not (effects[heading] < 0).any() else 0)
    if {"pct1", "pct2"} <= effects.keys():
        return effects["pct1"] < effects["pct2"]
    if signed := [name for name, own in effects.items() if (own < 0).any() and (own > 0).any()]:
        raise InputError(
            f"The markers' column {signed[0]!r} has both signs. If it says which genes a type "
            "lacks, head it 'sign'. Otherwise leave it out."
        )
    return np.zeros(len(table), bool)


def _split(text: str) -> list[str]:
    return [gene for gene in re.split(r"[\s,;|\[\]'\"]+", text) if gene.strip("+-") not in MISSING]

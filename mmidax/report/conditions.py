"""The sections that compare samples: between conditions, and along a progression."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from mmidax import analysis
from mmidax.analysis.annotations import FALSE_DISCOVERY_RATE
from mmidax.analysis.conditions import compare_abundance, compare_states
from mmidax.analysis.expression import first_modality
from mmidax.analysis.pseudobulk import compare_genes, volcano_points
from mmidax.analysis.study import (
    MIN_CELLS,
    MIN_SAMPLES,
    NO_REPLICATES,
    Study,
    Untestable,
    read_study,
)
from mmidax.data.cells import Cells
from mmidax.report import charts
from mmidax.report.parts import (
    Columns,
    Plot,
    Section,
    Table,
    counted,
    first_names,
    listed,
    plot,
    table,
)
from mmidax.report.sections import MOST_TYPES

MOST_POINTS = 100_000
MOST_FINDINGS = 30_000
FINDINGS_ON_THE_MAP = 10
ALL_OR_NONE = 20
_PAIR = ["type", "condition"]
_IN_THE_TABLE = r"No .* types \(.* each side needs \d"
"""A note that samples fell short, which the table of untested types gives in full."""


def conditions_section(cells: AnnData, source: Cells | None, design: dict[str, Any]) -> Section:
    """`design` holds the keywords that the three tests share."""
    study, key = read_study(cells, **design), design["key"]
    shares = compare_abundance(study)
    tables, tests = {"differential_abundance": shares}, {}
    if f"X_{key}_state" in cells.obsm:
        tests["state_shift"] = lambda: compare_states(study, cells, source, key)
    tests["differential_expression"] = lambda: _genes(study, source)
    for name, test in tests.items():
        try:
            tables[name] = test()
        except Untestable as reason:
            study.note(str(reason))
    sizes = pd.Series(study.conditions).value_counts(sort=False)
    text = (
        f"Each value of “{design['condition_key']}” is compared with “{study.reference}”"
        f"{', in pairs' * bool(shares['paired'].any())}. The unit of every test is the sample "
        f"(“{design['sample_key']}”), never the cell. There are {len(study.names)} samples: "
        f"{listed(f'{n} in “{name}”' for name, n in sizes.items())}. "
        "A type can change in number, in its cells, or in both."
    )
    untested = _untested(tables) if len(tests) > 1 or source is not None else shares[:0]
    parts: list[Plot | Table] = [_overview(tables, untested)]
    notes = study.notes
    if len(untested):
        parts.append(_shortfalls(study, untested))
        notes = [note for note in notes if not re.match(_IN_THE_TABLE, note)]
    parts.append(_shares(study, shares))
    named: list[str] = []
    if (genes := tables.get("differential_expression")) is not None:
        changes = _changes(genes)
        parts += [*_volcanoes(genes), *_gene_tables(changes)]
        orders = changes, changes.sort_index()  # The largest first, and the surest.
        ranks = pd.concat(x.groupby(_PAIR).cumcount() for x in orders).sort_values(kind="stable")
        named = list(genes["feature"][ranks.index[ranks < FINDINGS_ON_THE_MAP]])
    return Section("Conditions", parts, "\n".join([text, *notes]), tables, named)


def _genes(study: Study, source: Cells | None) -> pd.DataFrame:
    if source is None or first_modality(source).counts.scale != "counts":
        raise Untestable("Genes were not tested, since that needs the counts (--input, --layer).")
    return compare_genes(study, first_modality(source))


def _untested(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """The types and conditions that the finest test lacks."""
    shares, *finer = tables.values()
    tested = pd.MultiIndex.from_frame((finer[-1] if finer else shares[:0])[_PAIR].drop_duplicates())
    return shares[~pd.MultiIndex.from_frame(shares[_PAIR]).isin(tested)]


def _shortfalls(study: Study, untested: pd.DataFrame) -> Table:
    counts = study.cell_counts()[study.types.categories.get_indexer(untested["type"])]
    names, conditions, enough, short = np.asarray(study.names), np.asarray(study.conditions), [], []
    for own, condition in zip(counts, untested["condition"], strict=True):
        sides = {name: conditions == name for name in (study.reference, condition)}
        full = {name: own[side] >= MIN_CELLS for name, side in sides.items()}
        enough.append(listed(f"{x.sum()} of {len(x)} in {name}" for name, x in full.items()))
        few = np.flatnonzero(np.isin(conditions, list(sides)) & (own < MIN_CELLS))
        short.append(listed((f"{names[i]} ({conditions[i]}): {own[i]}" for i in few), 24))
    columns: Columns = {
        "Type": (untested["type"], ""),
        "Condition": (untested["condition"], ""),
        f"Samples with {MIN_CELLS} cells": (enough, ""),
        "Samples that fall short, and their cells": (short, ""),
    }
    pairs = ", in complete pairs" * bool(untested["paired"].any())
    rule = (
        f"A type's cells are compared in the samples that have at least {MIN_CELLS} of them, and "
        f"each condition needs {MIN_SAMPLES} such samples{pairs}. So a large type is not tested if "
        "its cells lie in few samples. Its share is tested all the same. Where no sample falls "
        "short, a note at the head of this section gives the reason."
    )
    return table("Why some types were not tested", columns, rule, in_panel=True)


def _overview(tables: dict[str, pd.DataFrame], untested: pd.DataFrame) -> Table:
    shares = tables["differential_abundance"]
    rows = pd.MultiIndex.from_frame(shares[_PAIR])
    differs = shares["q_value"] < FALSE_DISCOVERY_RATE
    number = np.where(shares["log2_odds_ratio"] > 0, "more cells", "fewer cells")
    number = np.where(shares["share"] > ALL_OR_NONE * shares["share_reference"], "appears", number)
    number = np.where(shares["share_reference"] > ALL_OR_NONE * shares["share"], "vanishes", number)
    changed = np.zeros(len(rows), bool)
    columns: Columns = {
        f"Share in {shares['reference'][0]}": (shares["share_reference"], ".1%"),
        "Share in the condition": (shares["share"], ".1%"),
        "q (share)": (shares["q_value"], ".2g"),
    }
    if "state_shift" in tables:
        shifts = tables["state_shift"].set_index(_PAIR).reindex(rows)
        changed |= (shifts["q_value"] < FALSE_DISCOVERY_RATE).to_numpy()
        columns["State axis"] = shifts["axis"], ".0f"
        columns["Shift (sd)"] = shifts["shift"], "+.2f"
        columns["q (state)"] = shifts["q_value"], ".2g"
    if (genes := tables.get("differential_expression")) is not None:
        clear = genes["q_value"] < FALSE_DISCOVERY_RATE
        found, change = clear & ~genes["ambient"], genes["log2_fold_change"]
        kinds = {"Genes up": found & (change > 0), "Genes down": found & (change < 0)}
        kinds["Could be ambient"] = clear & genes["ambient"]
        tested = genes["p_value"].notna()
        counts = pd.DataFrame(kinds)[tested].groupby([genes[name] for name in _PAIR]).sum()
        up, down, ambient = counts.reindex(rows).to_numpy(float).T
        changed = (changed & ~(ambient > up + down)) | (up + down > 0)  # It moves the state too.
        columns |= {name: (n, ",.0f") for name, n in zip(kinds, (up, down, ambient), strict=True)}
        columns["Surest genes"] = first_names(genes[found], shares[_PAIR], 5), ""
    cells = np.where(changed, "changed cells", "")
    note = np.where(shares.index.isin(untested.index) & ~changed, "cells not tested", "")
    note = np.where(shares["note"] == NO_REPLICATES, f"not tested: {NO_REPLICATES}", note)
    findings = zip(np.where(differs, number, ""), cells, note, strict=True)
    first: Columns = {
        "Type": (shares["type"], ""),
        "Condition": (shares["condition"], ""),
        "Finding": ([", ".join(filter(None, pair)) for pair in findings], ""),
    }
    return table(
        "What differs",
        first | columns,
        "Nothing was found. "
        * (not any(first["Finding"][0]))
        + f"A finding has q under {FALSE_DISCOVERY_RATE}, so about {FALSE_DISCOVERY_RATE:.0%} of "
        "findings may be false. A share is the mean over samples. Shares sum to one, so more of "
        "one type lowers the others. A type that appears or vanishes may be another type's cells, "
        "changed enough to be set apart. The shift is how far the cells move along one axis of "
        "their state, in standard deviations. Genes that stray (ambient) RNA could explain are "
        "counted apart. Where they are the majority, a shift of the state is no finding either.",
        in_panel=True,
    )


def _shares(study: Study, tests: pd.DataFrame) -> Plot:
    counts, figures = study.cell_counts(), {}
    shares = pd.DataFrame(
        counts / counts.sum(axis=0).clip(1), study.types.categories, np.asarray(study.names)
    )
    for comparison in study.comparisons(counts.sum(axis=0), "test of abundance"):
        name = comparison.heading["condition"]
        own = tests[tests["condition"] == name].sort_values(
            ["p_value", "share"], ascending=[True, False]
        )
        shown = shares.iloc[shares.index.isin(own["type"][:MOST_TYPES]), comparison.samples]
        sides = {
            x: shown.loc[:, side]
            for x, side in zip((study.reference, name), comparison.sides, strict=True)
        }
        figures[name] = charts.sample_dots(sides, "Share of a sample's cells")
    caption = "Each dot is a sample, and a line is their mean."
    if len(shares) > MOST_TYPES:
        caption += f" These are the {MOST_TYPES} types that differ most surely."
    return Plot("The share of each type", figures, caption)


def _volcanoes(genes: pd.DataFrame) -> list[Plot]:
    tests, figures = genes.dropna(subset="p_value").groupby(_PAIR, sort=False), {}
    most = int(np.clip(MOST_POINTS // max(len(tests), 1), 10, 3_000)) // 2
    for (name, condition), rows in tests:
        places = np.arange(len(rows))
        rows = rows.iloc[np.union1d(places[:most], places[:: -(-len(rows) // most)])]
        title = f"{name}: {condition} against {rows['reference'].iloc[0]}"
        figures[title] = charts.volcano(volcano_points(rows))
    caption = (
        "Each dot is a gene, tested on the type's summed counts in each sample. Beyond the "
        f"{most:,} surest, the genes are thinned. Those that could be ambient RNA stay grey."
    )
    return [Plot("Volcano plots", figures, caption)] if figures else []


def _changes(genes: pd.DataFrame) -> pd.DataFrame:
    """The findings, and without replicates the first few changes. The largest come first."""
    untested, size = genes["note"] == NO_REPLICATES, genes["log2_fold_change"].abs()
    # With no test to weed them out, genes with a handful of counts would have the largest folds.
    sure = np.minimum(size, np.log2(genes["mean_count"])).where(untested)
    first = sure.groupby([genes[name] for name in _PAIR]).rank(ascending=False) <= 20
    kept = genes.assign(size=-size)
    return kept[first | (genes["q_value"] < FALSE_DISCOVERY_RATE)].sort_values(["ambient", "size"])


def _gene_tables(changes: pd.DataFrame) -> Iterator[Table]:
    gene_table = partial(table, file="report_tables/differential_expression.csv", in_panel=True)
    first = changes.groupby(_PAIR).cumcount().rank(method="first") <= MOST_FINDINGS
    tested = changes["q_value"].notna()
    if len(found := changes[first & tested]):
        caption = (
            f"The tests give {counted(tested.sum(), 'finding')}, and the largest changes come "
            "first. A log2 fold change of +1 is a doubling, and −1 a halving. The mean count is "
            "that of all the type's cells in a sample."
        ) + f" The table holds {len(found):,}." * int(len(found) < tested.sum())
        yield gene_table("Genes that differ", _gene_columns(found), caption)
    if len(found := changes[first & ~tested]):
        caption = (
            "The study has no replicates, so these are not findings. Any two samples differ in "
            "some genes, whatever their condition. Genes with few counts are passed over."
        )
        yield gene_table("Largest changes, not tested", _gene_columns(found), caption)


def _gene_columns(genes: pd.DataFrame) -> Columns:
    return {
        "Type": (genes["type"], ""),
        "Condition": (genes["condition"], ""),
        "Gene": (genes["feature"], ""),
        "Mean count": (genes["mean_count"], ",.0f"),
        "log2 fold change": (genes["log2_fold_change"], "+.2f"),
        "Could be ambient": (np.where(genes["ambient"], "yes", ""), ""),
        "q": (genes["q_value"], ".2g"),
    }


def progression_section(cells: AnnData, donor_key: str, progression_key: str, key: str) -> Section:
    changes = analysis.abundance(
        cells, donor_key=donor_key, progression_key=progression_key, key=key
    )
    groups, ranked = changes.iloc[0], changes.sort_values("p_value")
    n_found = int((changes["q_value"] < FALSE_DISCOVERY_RATE).sum())
    columns: Columns = {
        "Type": (ranked["type"], ""),
        "Early": (ranked["share_early"], ".2%"),
        "Late": (ranked["share_late"], ".2%"),
        "Change": (ranked["relative_change"], "+.0%"),
        "p": (ranked["p_value"], ".2g"),
        "q": (ranked["q_value"], ".2g"),
    }
    series = {"Early": changes["share_early"], "Late": changes["share_late"]}
    shares = charts.dots(changes["type"], series, "Mean share of a donor's cells", tickformat=".1%")
    caption = "p is from Welch's t-test over donors, and q corrects it for testing every type."
    figure = plot("Early and late shares", shares, "Losing one type raises the others' shares.")
    return Section(
        "Abundance",
        [figure, table("Tests", columns, caption)],
        f"This compares {groups['n_early']} early donors ({progression_key}: "
        f"{groups['early']}) with {groups['n_late']} late ones ({groups['late']}). At a false "
        f"discovery rate of {FALSE_DISCOVERY_RATE:.0%}, the share differs for "
        f"{counted(n_found, 'type')}.",
    )

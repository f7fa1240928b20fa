"""The sections that compare samples: between conditions, and along a progression."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from mmidax import analysis
from mmidax.analysis.annotations import FALSE_DISCOVERY_RATE
from mmidax.analysis.pseudobulk import volcano_points
from mmidax.analysis.study import NO_REPLICATES, Untestable
from mmidax.data.cells import Cells
from mmidax.report import charts
from mmidax.report.parts import Columns, Plot, Section, Table, counted, first_names, plot, table

logger = logging.getLogger(__name__)

MOST_POINTS = 100_000
MOST_GENES = 2_000
ALL_OR_NONE = 20
_PAIR = ["type", "condition"]


@contextmanager
def _each_warning_once() -> Iterator[None]:
    """The three tests read the same study, and have the same things to say about it."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        before = len(said)
        said.add(record.getMessage())
        return len(said) > before

    (speaker := logging.getLogger(Untestable.__module__)).addFilter(is_new)
    try:
        yield
    finally:
        speaker.removeFilter(is_new)


@_each_warning_once()
def conditions_section(cells: AnnData, source: Cells | None, study: dict[str, Any]) -> Section:
    """`study` holds the keywords that the three tests share."""
    shares = analysis.differential_abundance(cells, **study)
    tables, tests = {"differential_abundance": shares}, {}
    if f"X_{study['key']}_state" in cells.obsm:
        tests["state_shift"] = lambda: analysis.state_shift(cells, source=source, **study)
    tests["differential_expression"] = lambda: _genes(cells, source, study)
    sentences = [
        f"Each value of “{study['condition_key']}” is compared with “{shares['reference'][0]}”"
        f"{', in pairs' * bool(shares['paired'].any())}. The unit of every test is the sample "
        f"(“{study['sample_key']}”), never the cell. A type can change in number, in its cells, "
        "or in both."
    ]
    for name, test in tests.items():
        try:
            tables[name] = test()
        except Untestable as reason:
            logger.warning("%s", reason)
            sentences.append(str(reason))
    sentences += [note for each in tables.values() for note in each.attrs["notes"]]
    parts: list[Plot | Table] = [_overview(tables), _shares(shares)]
    if (genes := tables.get("differential_expression")) is not None:
        parts += [*_gene_parts(genes), *_largest_changes(genes)]
    return Section("Conditions", parts, " ".join(dict.fromkeys(sentences)), tables)


def _genes(cells: AnnData, source: Cells | None, study: dict[str, Any]) -> pd.DataFrame:
    if source is None or next(iter(source.modalities.values())).counts.scale != "counts":
        raise Untestable("Genes were not tested, since that needs the counts (--input, --layer).")
    return analysis.differential_expression(cells, source=source, **study)


def _overview(tables: dict[str, pd.DataFrame]) -> Table:
    shares = tables["differential_abundance"]
    rows = pd.MultiIndex.from_frame(shares[_PAIR])
    differs = shares["q_value"] < FALSE_DISCOVERY_RATE
    number = np.where(shares["log2_odds_ratio"] > 0, "more cells", "fewer cells")
    number = np.where(shares["share"] > ALL_OR_NONE * shares["share_reference"], "appears", number)
    number = np.where(shares["share_reference"] > ALL_OR_NONE * shares["share"], "vanishes", number)
    changed = np.zeros(len(rows), bool)
    columns: Columns = {
        f"Share in {shares['reference'][0]}": (shares["share_reference"], ".1%"),
        "Share": (shares["share"], ".1%"),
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
    untested = np.where(shares["note"] == NO_REPLICATES, f"not tested: {NO_REPLICATES}", "")
    findings = zip(np.where(differs, number, ""), cells, untested, strict=True)
    first: Columns = {
        "Type": (shares["type"], ""),
        "Condition": (shares["condition"], ""),
        "Finding": ([", ".join(filter(None, pair)) for pair in findings], ""),
    }
    return table(
        "What differs",
        first | columns,
        f"A finding has q under {FALSE_DISCOVERY_RATE}. Shares sum to one, so more of one type "
        "lowers the others. A type that appears or vanishes may be another type's cells, changed "
        "enough to be set apart. A dash for the state or the genes is a type that was not tested. "
        "Genes that ambient RNA could explain are counted apart. Where they are the majority, a "
        "shift of the state is no finding either.",
    )


def _shares(shares: pd.DataFrame) -> Plot:
    figures = {
        name: charts.dots(
            rows["type"],
            {rows["reference"].iloc[0]: rows["share_reference"], name: rows["share"]},
            "Mean share of a sample's cells",
            tickformat=".1%",
            rangemode="tozero",
        )
        for name, rows in shares.groupby("condition", sort=False)
    }
    return Plot("The share of each type", figures, "Every sample counts equally.")


def _gene_parts(genes: pd.DataFrame) -> list[Plot | Table]:
    tests, figures = genes.dropna(subset="p_value").groupby(_PAIR, sort=False), {}
    if not len(tests):
        return []
    most = int(np.clip(MOST_POINTS // max(len(tests), 1), 10, 3_000))
    for (name, condition), rows in tests:
        step = -(-len(rows) // (most // 2))
        rows = rows.iloc[
            np.union1d(np.arange(len(rows))[: most // 2], np.arange(0, len(rows), step))
        ]
        title = f"{name}: {condition} against {rows['reference'].iloc[0]}"
        figures[title] = charts.volcano(volcano_points(rows))
    found = genes[genes["q_value"] < FALSE_DISCOVERY_RATE].sort_values(["ambient", "p_value"])
    shown = found.groupby(_PAIR).head(max(MOST_GENES // max(len(tests), 1), 1))
    columns = _gene_columns(shown) | {"q": (shown["q_value"], ".2g")}
    volcano = Plot(
        "Volcano plots",
        figures,
        "Each dot is a gene, tested on the type's summed counts in each sample. Beyond the "
        f"{most // 2:,} surest, the genes are thinned. Those that could be ambient RNA stay grey.",
    )
    caption = f"The surest {len(shown):,} of {counted(len(found), 'finding')}."
    return [volcano, table("Genes that differ", columns, caption)] if len(found) else [volcano]


def _largest_changes(genes: pd.DataFrame) -> list[Table]:
    untested = genes[(genes["note"] == NO_REPLICATES) & ~genes["ambient"]]
    ranked = untested.sort_values("log2_fold_change", key=np.abs, ascending=False)
    shown = ranked.groupby(_PAIR).head(20).head(MOST_GENES)
    caption = (
        "The study has no replicates, so these are not findings. Any two samples differ in some "
        "genes, whatever their condition, and most in those with few counts."
    )
    return [table("Largest changes, not tested", _gene_columns(shown), caption)] * (len(shown) > 0)


def _gene_columns(genes: pd.DataFrame) -> Columns:
    return {
        "Type": (genes["type"], ""),
        "Condition": (genes["condition"], ""),
        "Gene": (genes["feature"], ""),
        "Mean count": (genes["mean_count"], ",.0f"),
        "log2 fold change": (genes["log2_fold_change"], "+.2f"),
        "Could be ambient": (np.where(genes["ambient"], "yes", ""), ""),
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
    return Section(
        "Abundance",
        [
            plot("Early and late shares", shares, "Losing one type raises the others' shares."),
            table(
                "Tests",
                columns,
                "p is from Welch's t-test over donors, and q corrects it for testing every type.",
            ),
        ],
        f"This compares {groups['n_early']} early donors ({progression_key}: "
        f"{groups['early']}) with {groups['n_late']} late ones ({groups['late']}). At a false "
        f"discovery rate of {FALSE_DISCOVERY_RATE:.0%}, the share differs for "
        f"{counted(n_found, 'type')}.",
    )

"""Put the sections together and write the page."""

import base64
import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import pandas as pd
from anndata import AnnData
from plotly.offline import get_plotlyjs

from mmidax import analysis
from mmidax.analysis.annotations import (
    batch_keys,
    fit_record,
    is_other_level,
    programmes_of,
    types_of,
)
from mmidax.analysis.expression import expression_of
from mmidax.analysis.gene_sets import GeneSets
from mmidax.analysis.reference import Taxonomy
from mmidax.data.cells import Cells
from mmidax.data.labels import read_column
from mmidax.data.names import examples, match_genes
from mmidax.data.write import replacing
from mmidax.errors import InputError
from mmidax.report import conditions, explorer, extras, names, sections, state
from mmidax.report.genes import for_the_page, packed
from mmidax.report.headline import headline, is_inclust
from mmidax.report.parts import Plot, Section, Table, asset, template
from mmidax.report.summaries import summaries

MOST_BYTES = 22_000_000
MOST_MENTIONED = 600
"""Of the genes in findings and names. The rest of the map's room is for markers."""
MOST_ROWS = 1_000
"""A table shows so many at a time, and searches them all."""
_SCRIPTS = ("common.js", "map.js", "panel.js", "tree.js", "tables.js", "page.js")


def write_report(
    path: str | Path,
    cells: AnnData,
    markers: pd.DataFrame,
    *,
    model: Any = None,
    source: Any = None,
    layer: str | None = None,
    condition_key: str | None = None,
    sample_key: str | None = None,
    reference: str | None = None,
    pair_key: str | None = None,
    covariates: Sequence[str] = (),
    marker_lists: GeneSets | None = None,
    root: str | None = None,
    reference_key: str | None = None,
    taxonomy: Taxonomy | None = None,
    metadata_keys: Sequence[str] = (),
    donor_key: str | None = None,
    progression_key: str | None = None,
    gene_sets: GeneSets | None = None,
    genes: Sequence[str] = (),
    key: str = "mmidax",
) -> dict[str, pd.DataFrame]:
    """Write one HTML page about the annotated `cells`, which needs no other file and no network.

    `markers` is from `analysis.markers`, and `source` is the expression if `cells` hold none.
    `model` adds the genes that follow the state, and `gene_sets` if given. `condition_key` and
    `sample_key` compare conditions, with the options of `analysis.differential_expression`.
    `marker_lists` suggest names, and `root` orders the cells. `reference_key` adds the comparison
    with labels and clusterability, with `taxonomy` if given. `metadata_keys` are predicted from
    the state. `progression_key` adds abundance. `genes` are put on the map for certain.

    Returns the full tables of the sections that were asked for, by name.
    """
    has_state = not is_inclust(fit_record(cells, key))
    if not has_state and (metadata_keys or gene_sets is not None):
        raise InputError("Metadata and gene sets are set against the state, which inClust lacks.")
    _require("Gene sets need the model", gene_sets, model)
    _require("A taxonomy needs a column of reference labels", taxonomy, reference_key)
    _require("A progression needs a column of donors", progression_key, donor_key)
    _require("A comparison of conditions needs a column of samples", condition_key, sample_key)
    for option in (sample_key, reference, pair_key, covariates or None):
        _require("Samples and their options need a column of conditions", option, condition_key)
    named = [name for name in (condition_key, sample_key, reference_key, donor_key) if name]
    for name in filter(None, [*named, progression_key, *metadata_keys]):
        read_column(cells.obs, name)
    source = expression_of(cells, source, layer)
    wanted = _as_in_the_data([genes] if isinstance(genes, str) else genes, source)

    # What was asked for comes first, since the user's files and columns can be refused.
    asked, labels = [], {}
    given: dict[str, Any] = {"source": source, "key": key}
    if marker_lists is not None:
        found = analysis.suggest_names(cells, marker_lists, **given)
        labels = names.suggested_labels(found)
        asked.append(names.names_section(names.relabelled(found, labels)))
    shown = names.relabelled_cells(cells, labels, key) if labels or root is not None else cells
    if root is not None:
        order = analysis.pseudotime(cells, root, **given)
        shown.obs[f"{key}_pseudotime"] = order["pseudotime"].to_numpy()
        asked.append(extras.order_section(names.relabelled(order, labels), labels.get(root, root)))
    if gene_sets is not None:
        found = analysis.gene_set_variation(analysis.traversal(cells, model, **given), gene_sets)
        asked.append(extras.gene_sets_section(names.relabelled(found, labels), source is not None))
    expression = source and replace(source, obs=shown.obs)
    if progression_key and donor_key:
        asked.append(conditions.progression_section(shown, donor_key, progression_key, key))
    if reference_key:
        asked += extras.reference_sections(shown, reference_key, taxonomy, expression, key)
    asked.append(extras.metadata_section(shown, metadata_keys, donor_key, key))
    if condition_key:
        study: dict[str, Any] = {"condition_key": condition_key, "sample_key": sample_key}
        study |= {"reference": reference, "pair_key": pair_key, "covariates": covariates}
        asked.insert(0, conditions.conditions_section(shown, expression, study | {"key": key}))

    mentioned = filter(None, chain(*zip_longest(*(section.genes for section in asked))))
    wanted += list(dict.fromkeys(mentioned))[:MOST_MENTIONED]
    record = names.relabelled(summaries(cells, markers, source, model, key, wanted), labels)
    markers = names.relabelled(markers, labels)
    page = _page(shown, markers, record, asked, [*named, *batch_keys(cells, key)], key)
    with replacing(path) as temporary:
        temporary.write_bytes(page.encode())  # Other line ends would change the scripts' hashes.
    tables = {name: table for section in asked for name, table in section.tables.items()}
    return names.relabelled(tables, {label: own for own, label in labels.items()})


def _as_in_the_data(genes: Sequence[str], source: Cells | None) -> list[str]:
    if not len(genes):
        return []
    if source is None:
        raise InputError("Genes for the map need the expression. Give `source` or --input.")
    found = match_genes(genes, [x for each in source.modalities.values() for x in each.features])
    if missing := [gene for gene in genes if gene not in found]:
        raise InputError(f"The data has no gene {examples(missing)}. Check the spelling.")
    return [found[gene] for gene in genes]


def _require(need: str, option: object, needed: object) -> None:
    if option is not None and needed is None:
        raise InputError(f"{need}. Give both, or neither.")


def _page(
    cells: AnnData,
    markers: pd.DataFrame,
    record: dict[str, Any],
    asked: list[Section],
    named: list[str],
    key: str,
) -> str:
    sizes = types_of(cells, key).value_counts()
    if is_other_level(cells, key):
        record |= {"types": pd.DataFrame({"type": sizes.index}), "tree": [], "programmes": None}
    # The fit's own numbers are of other cells, if these are a query or a subset.
    n_cells = sizes.reindex(record["types"]["type"].astype(str), fill_value=0).to_numpy()
    record["types"] = record["types"].assign(n_cells=n_cells)
    # The map shows the first modality's state, which may have no programme.
    record["programmes"] = programmes_of(record, next(iter(markers["modality"]), None))
    shown = [
        sections.types_section(record, markers),
        *asked,
        sections.markers_section(cells, record, markers, key),
        state.state_section(record, next(iter(batch_keys(cells, key)), "")),
        sections.paths_section(record),
        sections.batches_section(cells, record, key),
        sections.fit_section(record),
    ]
    shown = [section for section in shown if section.parts or section.text]
    parts = [part for section in shown for part in section.parts]
    data = explorer.explorer(cells, record, named, key)
    data["plots"] = [list(part.figures.values()) for part in parts if isinstance(part, Plot)]
    # The page's tables come first, in its order. The last are only for the panel.
    tables = [part for part in parts if isinstance(part, Table)]
    data["tables"] = [t._asdict() for t in tables + sections.marker_tables(markers, record)]
    figures, sentences = headline(cells, record, key)
    scripts = [get_plotlyjs(), "\n".join(map(asset, _SCRIPTS))]
    content = {
        "title": "Cell types by inClust" if is_inclust(record) else "Cell types and states",
        "figures": figures,
        "sentences": sentences,
        "most_rows": MOST_ROWS,
        "has_tree": bool(data["tree"]),
        "sections": shown,
        "settings": base64.b64encode(record["settings"].encode()).decode(),
        "scripts": scripts,
        "hashes": [base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts],
        "data": packed(json.dumps(data, allow_nan=False, separators=(",", ":")).encode()),
    }
    page = template("page.html")
    room = MOST_BYTES - len(page.render(content, genes={}).encode())
    return page.render(content, genes=for_the_page(record, types_of(cells, key), room))

"""Put the sections together and write the page."""

import base64
import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from anndata import AnnData
from plotly.offline import get_plotlyjs

from mmidax import analysis
from mmidax.analysis.annotations import batch_keys, fit_record, is_other_level, types_of
from mmidax.analysis.expression import source_of
from mmidax.analysis.gene_sets import GeneSets
from mmidax.analysis.reference import Taxonomy
from mmidax.data.labels import read_column
from mmidax.data.matching import locate
from mmidax.data.write import replacing
from mmidax.errors import InputError
from mmidax.report import conditions, explorer, extras, programmes, sections
from mmidax.report.headline import headline, is_inclust
from mmidax.report.parts import Plot, Section, Table
from mmidax.report.summaries import summaries

MOST_BYTES = 22_000_000
_ASSETS = files("mmidax.report") / "assets"
_SCRIPTS = ("common.js", "map.js", "panel.js", "tree.js", "page.js")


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
    key: str = "mmidax",
) -> dict[str, pd.DataFrame]:
    """Write one HTML page about the annotated `cells`, which needs no other file and no network.

    `markers` is from `analysis.markers`, and `source` is the expression if `cells` hold none.
    `model` adds the genes that follow the state, and `gene_sets` if given. `condition_key` and
    `sample_key` compare conditions, with the options of `analysis.differential_expression`.
    `marker_lists` suggest names, and `root` orders the cells. `reference_key` adds the comparison
    with labels and clusterability, with `taxonomy` if given. `metadata_keys` are predicted from
    the state. `progression_key` adds abundance.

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
    if (source := source_of(cells, source)) is not None:
        opened, rows = locate(source, cells.obs, layer)
        source = opened.as_cells_of(cells.obs, rows)

    # What was asked for comes first, since the user's files and columns can be refused.
    asked = []
    if marker_lists is not None:
        asked.append(extras.names_section(cells, marker_lists, source, key))
    if root is not None:
        order = analysis.pseudotime(cells, root, source=source, key=key)
        obs = cells.obs.assign(**{f"{key}_pseudotime": order["pseudotime"].to_numpy()})
        cells = AnnData(obs=obs, obsm=dict(cells.obsm), uns=cells.uns)
        source = replace(source, obs=cells.obs)
        asked.append(extras.order_section(order, root))
    if gene_sets is not None:
        asked.append(extras.gene_sets_section(cells, model, gene_sets, source, key))
    if progression_key and donor_key:
        asked.append(conditions.progression_section(cells, donor_key, progression_key, key))
    if reference_key:
        asked += extras.reference_sections(cells, reference_key, taxonomy, source, key)
    asked.append(extras.metadata_section(cells, metadata_keys, donor_key, key))
    if condition_key:
        study = {"condition_key": condition_key, "sample_key": sample_key, "key": key}
        study |= {"reference": reference, "pair_key": pair_key}
        asked.insert(
            0, conditions.conditions_section(cells, source, study | {"covariates": covariates})
        )

    record = summaries(cells, markers, source, model, key)
    page = _page(cells, markers, record, asked, [*named, *batch_keys(cells, key)], key)
    with replacing(path) as temporary:
        temporary.write_bytes(page.encode())  # Other line ends would change the scripts' hashes.
    return {name: table for section in asked for name, table in section.tables.items()}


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
    if is_other_level(cells, key):
        sizes = types_of(cells, key).value_counts().rename_axis("type").reset_index(name="n_cells")
        record = record | {"types": sizes, "tree": [], "programmes": None, "consensus_matrix": 0}
    states, links = sections.state_table(record), sections.links_table(record, both_ways=False)
    shown = [
        sections.types_section(record, markers),
        *asked,
        sections.markers_section(cells, record, key),
        Section("State")
        if is_inclust(record)
        else sections.state_section(states, programmes.all_programmes(record)),
        Section("Paths", [links] if links else []),
        sections.batches_section(cells, record, key),
        sections.fit_section(record),
    ]
    shown = [section for section in shown if section.parts or section.text]
    firsts = [section.parts[0] for section in asked if section.title in ("Conditions", "Names")]
    own = sections.marker_table(markers), programmes.programmes_by_type(record), states
    panel = [sections.evidence(record["types"]), *firsts, *own]
    panel.append(sections.links_table(record, both_ways=True))
    data = explorer.explorer(cells, record, (t for t in panel if isinstance(t, Table)), named, key)
    plots = [part for section in shown for part in section.parts if isinstance(part, Plot)]
    data["plots"] = [list(plot.figures.values()) for plot in plots]
    figures, sentences = headline(cells, record, key)
    scripts = [get_plotlyjs(), "\n".join((_ASSETS / name).read_text("utf-8") for name in _SCRIPTS)]
    templates = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = templates.from_string((_ASSETS / "page.html").read_text("utf-8"))
    content = {
        "title": "Cell types by inClust" if is_inclust(record) else "Cell types and states",
        "figures": figures,
        "sentences": sentences,
        "n_cells": cells.n_obs,
        "n_drawn": len(data["cells"]),
        "has_tree": bool(data["tree"]),
        "sections": shown,
        "settings": json.dumps(json.loads(record["settings"]), indent=2, ensure_ascii=False),
        "style": (_ASSETS / "page.css").read_text("utf-8"),
        "scripts": scripts,
        "hashes": [base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts],
        "data": explorer.packed(json.dumps(data, allow_nan=False, separators=(",", ":")).encode()),
    }
    room = MOST_BYTES - len(template.render(content, genes={}).encode())
    return template.render(content, genes=explorer.genes(cells, record, key, room))

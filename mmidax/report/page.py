"""Put the sections together and write the page."""

import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from anndata import AnnData
from matplotlib import pyplot as plt

from mmidax import analysis
from mmidax.analysis.expression import locate
from mmidax.analysis.gene_sets import GeneSets
from mmidax.analysis.reference import Taxonomy
from mmidax.data.labels import read_column
from mmidax.data.write import replacing
from mmidax.errors import InputError
from mmidax.pl.fit import fit_record
from mmidax.report import extras, inclust, overview
from mmidax.report.parts import Section


def write_report(
    path: str | Path,
    cells: AnnData,
    markers: pd.DataFrame,
    *,
    model: Any = None,
    source: Any = None,
    layer: str | None = None,
    reference_key: str | None = None,
    taxonomy: Taxonomy | None = None,
    metadata_keys: Sequence[str] = (),
    donor_key: str | None = None,
    progression_key: str | None = None,
    gene_sets: GeneSets | None = None,
    key: str = "mmidax",
) -> None:
    """Write one HTML page about the annotated `cells`, which needs no other file and no network.

    `markers` is from `analysis.markers`. The dot plot is drawn from `uns[key]["marker_profiles"]`,
    or else from `source`, the expression of the same cells. `model` adds the traversal, with
    `gene_sets` if given. `reference_key` adds the comparison and clusterability, with `taxonomy`
    if given. `metadata_keys` are predicted from the state. `progression_key` adds abundance.
    """
    record = fit_record(cells, key)
    is_inclust = inclust.is_inclust(cells, key)
    if is_inclust and (metadata_keys or gene_sets is not None):
        raise InputError("Metadata and gene sets are set against the state, which inClust lacks.")
    _require("Gene sets need the model", gene_sets, model)
    _require("A taxonomy needs a column of reference labels", taxonomy, reference_key)
    _require("A progression needs a column of donors", progression_key, donor_key)
    for name in filter(None, [reference_key, donor_key, progression_key, *metadata_keys]):
        read_column(cells.obs, name)
    if source is not None:
        source, _ = locate(source, cells.obs_names, layer)
    profiles = record.get("marker_profiles")
    if profiles is None and source is not None:
        profiles = analysis.marker_profiles(source, cells.obs[f"{key}_type"], markers)

    with _own_plot_style():
        # The optional sections come first, since the user's files and columns can be refused.
        states = []
        if model is not None and not is_inclust:
            states = extras.traversal_parts(cells, model, gene_sets, key)
        optional = []
        if progression_key and donor_key:
            optional.append(extras.abundance_section(cells, donor_key, progression_key, key))
        if reference_key:
            optional += extras.reference_sections(cells, reference_key, taxonomy, source, key)
        method = inclust if is_inclust else overview
        if is_inclust:
            own = [inclust.space_section(cells, key)]
        else:
            own = [
                Section("States", [overview.states_picture(cells, key), *states]),
                extras.metadata_section(cells, metadata_keys, donor_key, key),
            ]
        batch_keys = [*record.get("batch_keys", []), record.get("batch_key")]
        sections = [
            method.types_section(cells, markers, key),
            overview.markers_section(cells, profiles, key),
            overview.batches_section(cells, batch_keys, key),
            *own,
            *optional,
            method.fit_section(cells, key),
        ]

    figures, sentences = method.headline(cells, key)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("mmidax.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("page.html").render(
        title="Cell types by inClust" if is_inclust else "Cell types and states",
        figures=figures,
        sentences=sentences,
        sections=[section for section in sections if section and section.parts],
        settings=json.dumps(json.loads(record["settings"]), indent=2, ensure_ascii=False),
    )
    with replacing(path) as temporary:
        temporary.write_text(page, encoding="utf-8")


def _require(need: str, option: object, needed: object) -> None:
    if option is not None and needed is None:
        raise InputError(f"{need}. Give both, or neither.")


@contextmanager
def _own_plot_style() -> Iterator[None]:
    """Ignore the caller's Matplotlib settings, open no window, and leave text to the browser."""
    svg = {"svg.fonttype": "none", "svg.hashsalt": "mmidax"}
    with plt.style.context(["default", svg]), plt.ioff(), warnings.catch_warnings():
        # The browser has fonts for scripts that Matplotlib's own font lacks.
        warnings.filterwarnings("ignore", message="Glyph .* missing from font")
        yield

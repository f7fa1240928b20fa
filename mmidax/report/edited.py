"""A new run from a finished one, with its types renamed, joined or split."""

import copy
import hashlib
import json
import logging
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from mmidax.data.cells import Cells, by_barcode
from mmidax.data.edits import Edits, read_edits
from mmidax.engine import timed, timing_stages
from mmidax.errors import InputError
from mmidax.mmidas.branches import as_categories
from mmidax.mmidas.leaves import pooled
from mmidax.mmidas.model import Model
from mmidax.report.inputs import choose_input, open_input, refuse_other_types
from mmidax.report.names import TYPE_COLUMNS
from mmidax.report.results import read_results, write_results
from mmidax.run.folder import CELLS, RunFolder, read_summary
from mmidax.run.inputs import input_record, recorded_input

logger = logging.getLogger(__name__)

KEY = Model.KEY


def edit_run(
    run: Path, table: Path, out: Path, inputs: list[Path], reading: dict[str, Any], overwrite: bool
) -> Model:
    """Write the run `out`. The expression comes from `inputs`, or else from the fit's own files."""
    began, (annotated, _, key) = time.monotonic(), read_results(run)
    if key != KEY:
        raise InputError(f"{run} is a run of inClust. Only those of mmidax fit can be edited.")
    with closing(RunFolder(out, resume=False, overwrite=overwrite)) as folder:
        if folder.path.resolve() == run or folder.path.resolve().is_relative_to(run / "model"):
            raise InputError(f"An edit leaves {run} as it is. Give --out another folder.")
        folder.check([run / CELLS, table, *inputs])
        old = Model.load(run)
        edits = read_edits(table, old.type_names)
        model = old.rename(edits.names)
        exact = not inputs and not reading
        if inputs or edits.splits or reading or len(model.types) < len(old.types):
            inputs, reading = choose_input(run, inputs, reading)
            folder.check(inputs)
        if edits.splits and not inputs:
            raise InputError("A split needs the cells' expression. Give it with --input.")
        files, options = (inputs, reading) if inputs else recorded_input(run)
        facts = _facts(run, edits) | input_record(files, options, folder.path)
        with timing_stages() as facts["stage_seconds"]:
            with timed("Editing"):
                annotated, source = _renamed(annotated, old, model, edits), None
                if inputs:
                    source = open_input(inputs, reading, model, annotated.obs, exact)
                    # The model knows the cells whose labels it keeps by their barcodes.
                    source = replace(source, obs=by_barcode(source.obs))
                    for name, n_types in edits.splits.items():
                        logger.info("Splitting %s", name)
                        model = model.split(source, name, n_types)
                    annotated = _predicted(annotated, model, source, edits)
                elif len(model.types) < len(old.types):
                    logger.warning(
                        "Without the expression, a joined type lists its members' markers and no "
                        "genes of its state. Give --input for its own."
                    )
            folder.begin(facts["fingerprint"])
            write_results(folder, model, annotated, source, facts, began)
    return model


def _facts(run: Path, edits: Edits) -> dict[str, Any]:
    """For the summary. The fingerprint is new, so that no fit takes this run for its own."""
    summary = read_summary(run)
    facts = {name: summary[name] for name in ("platform", "device_kind") if name in summary}
    history = [*summary.get("edits", []), edits._asdict()]
    stamp = hashlib.sha256(json.dumps([summary.get("fingerprint"), history]).encode())
    return facts | {"edits": history, "fingerprint": stamp.hexdigest()}


def _predicted(renamed: AnnData, model: Model, source: Cells, edits: Edits) -> AnnData:
    result, before = model.predict(source), renamed.obs[f"{KEY}_type"]
    refuse_other_types(before.mask(before.isin(list(edits.splits))), result.obs[f"{KEY}_type"])
    if umap := renamed.uns[KEY].get("umap"):  # The same map, with the new types' markers.
        result.uns[KEY]["umap"] = {name: umap[name] for name in ("rows", "cells", "xy")}
    return result


def _renamed(cells: AnnData, old: Model, new: Model, edits: Edits) -> AnnData:
    """The run's cells in the terms of the `new` model, which splits nothing, with no expression."""
    names = pd.Series([edits.names.get(name, name) for name in old.type_names], old.type_names)
    to_new = pd.Index(new.type_names).get_indexer(names)
    before = pd.Index(old.type_names).get_indexer(cells.obs[f"{KEY}_type"].to_numpy(object))
    codes, rows = np.append(to_new, -1)[before], np.arange(cells.n_obs)
    earlier = sparse.csr_array(cells.obsm[f"{KEY}_probabilities"])
    probabilities = pooled(earlier, to_new, len(new.type_names))
    # What is left of a confidence without its probability is the chance of being of any known type.
    known = cells.obs[f"{KEY}_confidence"].to_numpy() / np.maximum(earlier[rows, before], 1e-30)
    classes = as_categories(new.types["class"])
    of_classes = pooled(probabilities, classes.codes, len(classes.categories))
    columns = {
        f"{KEY}_type": pd.Categorical.from_codes(codes, pd.Index(new.type_names, dtype=object)),
        f"{KEY}_class": classes.take(codes, allow_fill=True),
        f"{KEY}_confidence": (known * probabilities[rows, codes]).clip(0, 1),
        f"{KEY}_class_confidence": (known * of_classes[rows, classes.codes[codes]]).clip(0, 1),
    }
    obsm = dict(cells.obsm) | {f"{KEY}_probabilities": sparse.csr_matrix(probabilities)}
    suffixes = {"": next(iter(new.spaces))} | {f"_{name}": name for name in new.spaces}
    for suffix, name in suffixes.items():
        if (state := f"X_{KEY}_state{suffix}") in obsm:
            obsm[state] = old.states(name).carried(new.states(name), before, obsm[state])
    record = {
        name: _renamed_table(value, names, name == "markers")
        if isinstance(value, pd.DataFrame) and "type" in value
        else value
        for name, value in cells.uns[KEY].items()
    }
    uns = {KEY: record | copy.deepcopy(new.results)}
    return AnnData(obs=cells.obs.assign(**columns), obsm=obsm, uns=uns)


def _renamed_table(table: pd.DataFrame, names: pd.Series, are_markers: bool) -> pd.DataFrame:
    """Without the figures of joined types. Those keep only the names of their members' markers."""
    table = table.astype(dict.fromkeys(table.select_dtypes("category"), object))
    columns = table.columns.intersection(TYPE_COLUMNS)
    stale = table[columns].isin(list(names.index[names.duplicated(keep=False)])).any(axis=1)
    table = table.assign(**{name: table[name].map(names).fillna("") for name in columns})
    if not are_markers or not stale.any():
        return table[~stale].reset_index(drop=True)
    theirs = table[stale & (table["comparison"] == "rest")].sort_values("rank", kind="stable")
    theirs = theirs.drop_duplicates(["type", "modality", "feature"])
    theirs = theirs.assign(rank=theirs.groupby(["type", "modality"]).cumcount() + 1)
    theirs = theirs[theirs["rank"] <= table["rank"].max()].sort_values("type", kind="stable")
    theirs = theirs.assign(**dict.fromkeys(table.select_dtypes("floating"), np.nan))
    return pd.concat([table[~stale], theirs], ignore_index=True)

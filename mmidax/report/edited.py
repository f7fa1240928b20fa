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

from mmidax.data.cells import Cells, open_cells
from mmidax.data.edits import Edits, read_edits
from mmidax.data.names import examples
from mmidax.engine import timed, timing_stages
from mmidax.errors import InputError
from mmidax.mmidas.leaves import pooled
from mmidax.mmidas.model import Model
from mmidax.mmidas.type_states import carried_states
from mmidax.report.results import fitted_input, read_results, write_results
from mmidax.run.fit import origin
from mmidax.run.folder import CELLS, SUMMARY, RunFolder

logger = logging.getLogger(__name__)

KEY = Model.KEY
_NAMING_TYPES = ["type", "nearest", "other", "marks"]
"""The columns of a run's tables that hold the names of types."""
_MOST_MOVED = 0.01
"""The share of cells that another machine's rounding might move across a border."""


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
        facts = _facts(run, edits)
        if not inputs and (edits.splits or reading or len(model.types) < len(old.types)):
            inputs, as_fitted = fitted_input(run)
            reading = as_fitted | reading
        if not inputs and (edits.splits or reading):
            need = "A split" if edits.splits else f"--{next(iter(reading))}"
            raise InputError(f"{need} needs the cells' expression. Give it with --input.")
        with timing_stages() as facts["stage_seconds"]:
            with timed("Editing"):
                annotated, source = _renamed(annotated, old, model, edits), None
                if inputs:
                    source, facts = (
                        _open(inputs, reading, model, annotated),
                        facts | origin(inputs, reading),
                    )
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
    summary = json.loads((run / SUMMARY).read_bytes()) if (run / SUMMARY).exists() else {}
    facts = {
        name: summary[name] for name in ("platform", "device_kind", "input") if name in summary
    }
    history = [*summary.get("edits", []), edits._asdict()]
    stamp = hashlib.sha256(json.dumps([summary.get("fingerprint"), history]).encode())
    return facts | {"edits": history, "fingerprint": stamp.hexdigest()}


def _open(inputs: list[Path], reading: dict[str, Any], model: Model, annotated: AnnData) -> Cells:
    """With the run's own `obs`, which has the batches and labels wherever they came from."""
    cells = open_cells(inputs, **next(iter(model.spaces.values())).expectations(), **reading)
    if not cells.obs.index.astype(str).equals(annotated.obs_names):
        raise InputError(
            f"The input's {len(cells.obs):,} cells ({examples(cells.obs.index, 2)}) are not the "
            f"run's {annotated.n_obs:,} ({examples(annotated.obs_names, 2)}) in the same order. "
            "Give the files that were fitted."
        )
    return replace(cells, obs=annotated.obs)


def _predicted(renamed: AnnData, model: Model, source: Cells, edits: Edits) -> AnnData:
    result, before = model.predict(source), renamed.obs[f"{KEY}_type"]
    kept = (before.notna() & ~before.isin(list(edits.splits))).to_numpy()
    moved = before.to_numpy(object)[kept] != result.obs[f"{KEY}_type"].to_numpy(object)[kept]
    if moved.sum() > _MOST_MOVED * len(moved):
        raise InputError(
            f"The input gives {moved.sum():,} cells another type than the run did, so its values "
            "are not those that were fitted. Check --input, --layer and --scale."
        )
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
    gain = probabilities[rows, codes] / np.maximum(earlier[rows, before], 1e-30)
    classes = pd.Categorical(new.types["class"], sorted(set(new.types["class"]), key=int))
    columns = {
        f"{KEY}_type": pd.Categorical.from_codes(codes, pd.Index(new.type_names, dtype=object)),
        f"{KEY}_class": classes.take(codes, allow_fill=True),
        f"{KEY}_confidence": (cells.obs[f"{KEY}_confidence"].to_numpy() * gain).clip(0, 1),
    }
    obsm = dict(cells.obsm) | {f"{KEY}_probabilities": sparse.csr_matrix(probabilities)}
    suffixes = {"": next(iter(new.spaces))} | {f"_{name}": name for name in new.spaces}
    for suffix, name in suffixes.items():
        if (state := f"X_{KEY}_state{suffix}") in obsm:
            obsm[state] = carried_states(
                new.network, name, old.leaves, new.leaves, before, obsm[state]
            )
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
    columns = table.columns.intersection(_NAMING_TYPES)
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

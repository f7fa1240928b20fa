"""Time the markers, plots and report of a large result, and the opening of a report in Chromium.

python benchmarks/report.py --out report.html [--cells 1000000 --types 1000]
python benchmarks/report.py --open RUN/report.html

The large result is no fit. It has the true types of the simulated atlas, whose 50,000 distinct
cells are repeated, with made-up embeddings and a linear decoder.
"""

import argparse
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import psutil
from anndata import AnnData
from playwright.sync_api import sync_playwright
from scipy import sparse
from scipy.cluster import hierarchy
from sklearn.decomposition import PCA

import mmidax as mx
from mmidax.data.cells import Cells, open_cells
from mmidax.report import write_report
from mmidax.report.summaries import summaries

N_DISTINCT = 50_000
N_AXES = 10


@contextmanager
def timed(name: str) -> Iterator[None]:
    began = time.process_time()
    yield
    print(f"{name}: {time.process_time() - began:.1f} s of CPU", flush=True)


def result(n_cells: int, n_types: int) -> tuple[AnnData, Cells, Any]:
    """The annotated cells, their expression, and a model."""
    distinct, rng = mx.simulate(N_DISTINCT, 2000, n_types, atlas=True), np.random.default_rng(0)
    rows = np.sort(np.arange(n_cells) % N_DISTINCT)
    obs = distinct.obs.iloc[rows].set_axis([f"cell_{i}" for i in range(n_cells)])
    types = distinct.obs["cell_type"].array.remove_unused_categories()
    sums = sparse.csr_array((np.ones(N_DISTINCT), (types.codes, range(N_DISTINCT)))) @ distinct.X
    means = np.log1p(1e4 * sums.toarray() / sums.sum(axis=1)[:, None])
    centres = PCA(min(64, len(means)), random_state=0).fit_transform(means).astype("f4")
    states = rng.standard_normal((n_cells, N_AXES), "f4")
    states[:, 0] = 2 * obs["gradient"] / obs["gradient"].std()
    z = centres[types.codes[rows]] + 0.5 * rng.standard_normal((n_cells, 64), "f4")
    obs = obs.assign(mmidax_type=types[rows], mmidax_class=obs["class"])
    obs["donor"] = pd.Categorical(rng.integers(24, size=n_cells))
    for name in ("confidence", "novelty", "doublet"):
        obs[f"mmidax_{name}"] = rng.beta(*((9, 1) if name == "confidence" else (1, 9)), n_cells)
    sizes = obs["mmidax_type"].value_counts(sort=False)
    table = {"type": list(sizes.index), "n_cells": sizes.array, "supported": sizes.array > 100}
    record = {
        "settings": "{}",
        "summary": {"seconds": 0},
        "types": pd.DataFrame(table),
        "tree": hierarchy.linkage(centres, "average"),
        "consensus_matrix": np.diag(sizes),
        "batch_key": "donor",
    }
    cells = AnnData(obs=obs, obsm={"X_mmidax": z, "X_mmidax_state": states}, uns={"mmidax": record})
    source = open_cells(distinct).as_cells_of(cells.obs, rows)
    weights = 0.2 * rng.normal(size=(N_AXES, 2000))
    model = SimpleNamespace(
        type_names=list(sizes.index),
        features=lambda modality: list(distinct.var_names),
        feature_spread=lambda modality: np.ones(2000),
        decode=lambda names, s, modality: means[types.categories.get_indexer(names)] + s @ weights,
    )
    return cells, source, model


def write(path: Path, n_cells: int, n_types: int) -> None:
    cells, source, model = result(n_cells, n_types)
    with timed("Markers"):
        markers = mx.analysis.markers(source, cells.obs["mmidax_type"])
    with timed("UMAP, state and links"):
        cells.uns["mmidax"] = record = summaries(cells, markers, source, model, "mmidax")
    with timed("The page"):
        write_report(path, cells, markers)
    plots = dict.fromkeys(("embedding", "states", "type_sizes", "tree", "consensus_matrix"), cells)
    for name, given in (plots | {"markers": record["marker_profiles"]}).items():
        with timed(f"pl.{name}"):
            getattr(mx.pl, name)(given).figure.savefig(path.with_name(f"{path.stem}_{name}.png"))


def open_in_browser(path: Path) -> None:
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]

    def cpu_seconds() -> float:
        return sum(sum(each.cpu_times()[:2]) for each in psutil.Process().children(recursive=True))

    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        page = browser.new_page(offline=True)
        page.on("pageerror", lambda error: print("Error:", error))
        page.goto("about:blank")
        began, used = time.monotonic(), cpu_seconds()
        page.goto(path.resolve().as_uri(), timeout=0)
        page.wait_for_selector("body[data-ready]", timeout=0)
        print(
            f"{path.stat().st_size / 1e6:.1f} MB, open in {time.monotonic() - began:.1f} s "
            f"({cpu_seconds() - used:.1f} s of CPU)"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--out", type=Path, help="the page to write, with the plots beside it")
    target.add_argument("--open", type=Path, help="a page that exists")
    parser.add_argument("--cells", type=int, default=1_000_000)
    parser.add_argument("--types", type=int, default=1_000)
    options = parser.parse_args()
    if options.out:
        write(options.out, options.cells, options.types)
    open_in_browser(options.out or options.open)


if __name__ == "__main__":
    main()

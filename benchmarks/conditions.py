"""Count the true and false findings of the comparisons of conditions, beside edgeR and limma.

python benchmarks/conditions.py --data DIR --runs RUNS [--only shuffles genes abundance]

The peers need `Rscript` with both packages, and are left out without it. The one fit is kept in
RUNS and used again, so empty that folder after a change to the fit.
"""

import logging
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from analyses import annotated
from harness import Results, arguments
from scipy import stats

import mmidax as mx

COLUMNS = {"condition_key": "group", "sample_key": "donor", "reference": "control"}
PEERS = """
suppressMessages(library(edgeR))
for (file in list.files(pattern = "csv$")) {
  counts <- as.matrix(read.csv(file, row.names = 1, check.names = FALSE))
  design <- model.matrix(~ startsWith(colnames(counts), "treated"))
  if (commandArgs(TRUE)[1] == "genes") {
    y <- DGEList(counts)
    y <- calcNormFactors(y[filterByExpr(y, design), , keep.lib.sizes = FALSE])
    edger <- glmQLFTest(glmQLFit(estimateDisp(y, design), design, robust = TRUE))$table$PValue
    limma <- eBayes(lmFit(voom(y, design), design), robust = TRUE)$p.value[, 2]
    p <- data.frame(limma = limma, edgeR = edger)
  } else {
    odds <- qlogis(prop.table(counts + 0.5, 2))
    p <- data.frame(limma = eBayes(lmFit(odds, design), robust = TRUE)$p.value[, 2])
  }
  write.csv(p, file)
}
"""
Findings = dict[str, set[str]]


def by_peers(tables: list[pd.DataFrame], kind: str) -> list[Findings]:
    """Each peer's findings among the rows of counts. A column's name starts with its condition."""
    if shutil.which("Rscript") is None:
        return [{} for _ in tables]
    with tempfile.TemporaryDirectory() as name:
        paths = [Path(name, f"{i}.csv") for i in range(len(tables))]
        for table, path in zip(tables, paths, strict=True):
            table.to_csv(path)
        Path(name, "peers.R").write_text(PEERS)
        subprocess.run(["Rscript", "peers.R", kind], cwd=name, check=True, capture_output=True)
        results = [pd.read_csv(path, index_col=0).rename(index=str) for path in paths]
    return [
        {peer: set(p.index[stats.false_discovery_control(p[peer]) < 0.05]) for peer in p}
        for p in results
    ]


def genes_found(cells: anndata.AnnData) -> Findings:
    """By each method, in cells of one type."""
    table = mx.analysis.differential_expression(cells, **COLUMNS)
    bulk = mx.analysis.pseudobulk(cells, sample_key="donor")
    bulk.obs_names = bulk.obs["group"].astype(str) + bulk.obs["donor"].astype(str)
    [peers] = by_peers([bulk[bulk.obs["n_cells"] >= 10].to_df().T], "genes")
    return {"mmidax": set(table.query("q_value < 0.05")["feature"])} | peers


def shuffles(data: Path, runs: Path, n: int) -> None:
    """Real donors, whose diagnoses are shuffled. Every finding is false."""
    cells, obs, _ = annotated(data, runs, "velmeshev2019_autism_glia")
    cells.obs["donor"], results = obs["donor"], Results()
    largest = cells.obs["mmidax_type"].mode()[0]
    diagnoses = obs.groupby("donor", observed=True)["condition"].first()
    groups = np.where(diagnoses == "Control", "control", "treated")
    sizes = obs["donor"][cells.obs["mmidax_type"] == largest].value_counts()
    for seed in range(n):
        rng = np.random.default_rng(seed)
        six = rng.choice(sizes.index[sizes >= 10], 6, replace=False)
        designs = {
            "all donors": dict(zip(diagnoses.index, rng.permutation(groups), strict=True)),
            "three a side": dict(zip(six, np.repeat(["control", "treated"], 3), strict=True)),
        }
        for design, dealt in designs.items():
            some = cells[cells.obs["donor"].isin(dealt)].copy()
            some.obs["group"] = some.obs["donor"].map(dealt)
            for test in ("differential_expression", "differential_abundance", "state_shift"):
                found = getattr(mx.analysis, test)(some, **COLUMNS).query("q_value < 0.05")
                own, anywhere = float((found["type"] == largest).any()), float(len(found) > 0)
                results.add(design=design, test=test, seed=seed, largest=own, any_type=anywhere)
            alone = genes_found(some[some.obs["mmidax_type"] == largest].copy())
            for method, genes in alone.items():
                test = f"genes of the largest type alone, {method}"
                results.add(design=design, test=test, seed=seed, largest=float(len(genes) > 0))
    results.show("design", "test")


def study_of(counts: np.ndarray, donors: np.ndarray) -> anndata.AnnData:
    groups = np.where(donors > donors.max() / 2, "treated", "control")
    obs = pd.DataFrame({"donor": donors, "group": groups, "mmidax_type": "T"}).rename(index=str)
    return anndata.AnnData(counts.astype("f4"), obs)


def uneven_spread(rng: np.random.Generator) -> anndata.AnnData:
    """Six simulated donors of 200 cells, whose spread differs by gene."""
    donors, spread = np.repeat(range(6), 200), 0.2 * rng.lognormal(0, 0.5, 2000)
    means = np.exp(rng.normal(0, 1.3, 2000) + spread * rng.normal(size=(6, 2000)))[donors]
    means *= rng.lognormal(0, 0.6, (1200, 1)) * rng.gamma(5, 0.2, means.shape)
    return study_of(rng.poisson(means), donors)


def small_samples(
    cells: anndata.AnnData, donors: pd.Series | None, n: int, rng: np.random.Generator
) -> anndata.AnnData:
    """`n` samples of 15 to 30 real cells, each from a real donor or else dealt at random."""
    of_cell = rng.permutation(cells.n_obs) % n if donors is None else pd.factorize(donors)[0]
    chosen = rng.choice(np.flatnonzero(np.bincount(of_cell) >= 30), n, replace=False)
    rows = [rng.permutation(np.flatnonzero(of_cell == d))[: rng.integers(15, 31)] for d in chosen]
    counts = cells.X[np.concatenate(rows)].toarray()
    return study_of(counts, np.repeat(range(n), [len(own) for own in rows]))


def plant(cells: anndata.AnnData, n: int, rng: np.random.Generator) -> set[str]:
    """Makes up to `n` genes differ threefold, by keeping a third of their counts on one side."""
    genes = rng.permutation(np.flatnonzero(cells.X.mean(axis=0) >= 1))[:n]
    thinned = (cells.obs["group"] == "treated").to_numpy()[:, None] == (np.arange(len(genes)) % 2)
    cells.X[:, genes] = rng.binomial(cells.X[:, genes].astype(int), np.where(thinned, 1 / 3, 1))
    return set(cells.var_names[genes])


def genes(data: Path, n: int) -> None:
    blood = anndata.read_h5ad(data / "pbmc3k.h5ad")
    blood = blood[blood.obs["cell_type"] == "CD14+ Mono"].copy()
    glia = anndata.read_h5ad(data / "velmeshev2019_autism_glia.h5ad")
    glia = glia[glia.obs["cell_type"] == glia.obs["cell_type"].mode()[0]].copy()
    studies: dict[str, Callable] = {
        "uneven spread, 3 a side": uneven_spread,
        "dealt monocytes, 3 a side": partial(small_samples, blood, None, 6),
        "real donors, 3 a side": partial(small_samples, glia, glia.obs["donor"], 6),
        "real donors, 6 a side": partial(small_samples, glia, glia.obs["donor"], 12),
    }
    results = Results()
    for name, make in studies.items():
        for seed in range(n):
            cells = make(rng := np.random.default_rng(seed))
            unplanted, planted = genes_found(cells), plant(cells, 40, rng)
            for method, found in genes_found(cells).items():
                results.add(
                    study=name,
                    method=method,
                    seed=seed,
                    power=len(found & planted) / len(planted),
                    false_discovery_rate=len(found - planted) / max(len(found), 1),
                    a_finding_with_none_planted=float(len(unplanted[method]) > 0),
                )
    results.show("study", "method")


def abundance(n: int, spread: float, fold: int) -> None:
    """Ten types in six simulated donors of 2,000 cells. One type, each in turn, is multiplied."""
    donors, tables, findings = np.repeat(range(6), 2000), [], []
    cells, results = study_of(np.empty((len(donors), 0)), donors), Results()
    for seed, rng in enumerate(map(np.random.default_rng, range(n))):
        weights = np.geomspace(1, 0.05, 10) * rng.lognormal(0, spread, (6, 10))
        weights[3:, seed % 10] *= fold
        types = np.concatenate([rng.choice(10, 2000, p=own / own.sum()) for own in weights])
        cells.obs["mmidax_type"] = types
        ours = mx.analysis.differential_abundance(cells, **COLUMNS).query("q_value < 0.05")
        tables.append(pd.crosstab(types, cells.obs["group"] + cells.obs["donor"].astype(str)))
        odds = np.log((tables[-1] + 0.5) / (2000.5 - tables[-1])).to_numpy()
        q = stats.false_discovery_control(stats.ttest_ind(odds[:, :3], odds[:, 3:], axis=1).pvalue)
        plain = set(map(str, np.flatnonzero(q < 0.05)))
        findings.append({"mmidax": set(ours["type"]), "t-test": plain})
    for seed, peers in enumerate(by_peers(tables, "shares")):
        for method, found in (findings[seed] | peers).items():
            scores = {"that_type": float(str(seed % 10) in found), "any_type": float(bool(found))}
            results.add(spread=spread, fold=fold, method=method, seed=seed, **scores)
    results.show("spread", "fold", "method")


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--runs", type=Path, required=True, help="where the fit is kept")
    parser.add_argument("--only", nargs="+", default=["shuffles", "genes", "abundance"])
    parser.set_defaults(seeds=20)
    options = parser.parse_args()
    logging.getLogger("mmidax").setLevel(logging.ERROR)
    if "shuffles" in options.only:
        shuffles(options.data, options.runs, options.seeds)
    if "genes" in options.only:
        genes(options.data, options.seeds)
    if "abundance" in options.only:
        for spread, fold in product([0.2, 0.25, 0.3], [1, 2]):
            abundance(15 * options.seeds, spread, fold)


if __name__ == "__main__":
    main()

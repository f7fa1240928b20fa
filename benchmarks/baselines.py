"""What people would otherwise run: scanpy's Leiden, alone or after Harmony or scVI."""

import numpy as np
import scanpy as sc
from anndata import AnnData

RESOLUTIONS = (0.1, 0.25, 0.5, 1.0, 2.0, 4.0)
N_GENES = 2000


def leiden(counts: AnnData, seed: int) -> np.ndarray:
    """The steps and settings of scanpy's tutorial."""
    return _communities(_graph(counts, seed, scaled=False), 1.0, seed)


def leiden_at_scale(counts: AnnData) -> np.ndarray:
    """The same with scanpy's own choice of neighbour search, which is approximate and faster."""
    adata = _logged(counts)
    sc.pp.pca(adata, n_comps=50)
    sc.pp.neighbors(adata, n_neighbors=15)
    return _communities(adata, 1.0, 0)


def leiden_grid(counts: AnnData, seed: int) -> dict[tuple[bool, float], np.ndarray]:
    """Without and with scaling, every resolution, for the labels to choose from."""
    graphs = {scaled: _graph(counts, seed, scaled) for scaled in (False, True)}
    return {(s, r): _communities(graphs[s], r, seed) for s in graphs for r in RESOLUTIONS}


def harmony_leiden(counts: AnnData, batches: np.ndarray, seed: int) -> np.ndarray:
    """Harmony at its defaults on the principal components, and then default Leiden."""
    import harmonypy

    adata = _logged(counts)
    sc.pp.pca(adata, n_comps=50, random_state=seed)
    table = adata.obs.assign(batch=batches)
    harmony = harmonypy.run_harmony(
        adata.obsm["X_pca"].astype(float), table, "batch", random_state=seed, verbose=False
    )
    adata.obsm["harmony"] = np.asarray(harmony.Z_corr)
    sc.pp.neighbors(
        adata, n_neighbors=15, use_rep="harmony", transformer="sklearn", random_state=seed
    )
    return _communities(adata, 1.0, seed)


def scvi_leiden(counts: AnnData, seed: int) -> np.ndarray:
    """scVI at its defaults on the variable genes."""
    import scvi

    scvi.settings.seed = seed
    adata = counts[:, _logged(counts).var_names].copy()
    scvi.model.SCVI.setup_anndata(adata)
    model = scvi.model.SCVI(adata)
    model.train(enable_progress_bar=False)
    adata.obsm["latent"] = model.get_latent_representation()
    sc.pp.neighbors(adata, use_rep="latent", transformer="sklearn", random_state=seed)
    return _communities(adata, 1.0, seed)


def _logged(counts: AnnData) -> AnnData:
    adata = AnnData(counts.X.astype(np.float32), var=counts.var[[]])
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=min(N_GENES, adata.n_vars), subset=True)
    return adata


def _graph(counts: AnnData, seed: int, scaled: bool) -> AnnData:
    adata = _logged(counts)
    if scaled:
        adata.X = adata.X.toarray()
        sc.pp.scale(adata, max_value=10)
    sc.pp.pca(adata, n_comps=50, random_state=seed)
    sc.pp.neighbors(adata, n_neighbors=15, transformer="sklearn", random_state=seed)
    return adata


def _communities(adata: AnnData, resolution: float, seed: int) -> np.ndarray:
    sc.tl.leiden(adata, resolution=resolution, flavor="igraph", n_iterations=2, random_state=seed)
    return adata.obs["leiden"].cat.codes.to_numpy()

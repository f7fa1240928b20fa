"""Simulated counts with planted types, nested in families, and planted gradients."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from mmidax.errors import InputError

if TYPE_CHECKING:
    from anndata import AnnData

FAMILY_SIZE = 5
ABUNDANCE_RANGE = 30.0
"""The most common type over the rarest."""
NB_SHAPE = 5.0
ATLAS_LEVELS = {
    "class": (125, 0.15),
    "subclass": (25, 0.08),
    "family": (FAMILY_SIZE, 0.04),
    "type": (1, 0.025),
}
"""For each level of the atlas: how many types a group holds, and the share of genes it shifts."""
_BLOCK_VALUES = 4_000_000


@dataclass(frozen=True)
class Simulation:
    """The planted truth, from which `blocks` draws the counts."""

    log_means: np.ndarray
    """[types, genes]"""
    gradient_effect: np.ndarray
    """[genes], or in an atlas [types, genes]: the change in log mean for one sd of the gradient."""
    types: np.ndarray
    """[cells]"""
    gradient: np.ndarray
    """[cells]"""
    depths: np.ndarray
    """[cells] expected total count."""
    seed: int
    background: np.ndarray
    """[background genes] each one's share of their counts, which is the same in all cells."""

    @property
    def most_values(self) -> int:
        """A bound on the number of counts that are not zero."""
        planted = len(self.types) * self.log_means.shape[1]
        return planted + int(1.1 * self.depths.sum(dtype=float) + 1000) * bool(len(self.background))

    def blocks(self) -> Iterator[sparse.csr_array]:
        """The counts of consecutive cells, a bounded number at a time."""
        rng, other_rng = (np.random.default_rng([self.seed, stream]) for stream in (1, 2))
        size = max(1, _BLOCK_VALUES // self.log_means.shape[1])
        effects = np.broadcast_to(self.gradient_effect, self.log_means.shape)
        for start in range(0, len(self.types), size):
            cells = slice(start, start + size)
            shift = self.gradient[cells, None] * effects[self.types[cells]]
            rates = np.exp(self.log_means[self.types[cells]] + shift)
            rates *= (self.depths[cells] / rates.sum(axis=1) / NB_SHAPE)[:, None]
            rates *= rng.standard_gamma(NB_SHAPE, rates.shape, dtype=np.float32)
            block = sparse.csr_array(rng.poisson(rates).astype(np.float32))
            if len(self.background):
                others = self._background_counts(self.depths[cells], other_rng)
                block = sparse.hstack([block, others], format="csr")
            yield block

    def _background_counts(self, depths: np.ndarray, rng: np.random.Generator) -> sparse.csr_array:
        """Each count is drawn, and not each value, since most of those are zero."""
        n_genes, totals = len(self.background), rng.poisson(depths)
        genes = np.repeat(np.arange(n_genes), rng.multinomial(totals.sum(), self.background))
        places = np.repeat(np.arange(len(depths)) * n_genes, totals) + rng.permutation(genes)
        places, counts = np.unique(places, return_counts=True)
        offsets = places.searchsorted(np.arange(len(depths) + 1) * n_genes)
        return sparse.csr_array(
            (counts.astype("f4"), places % n_genes, offsets), (len(depths), n_genes)
        )

    def counts(self) -> sparse.csr_array:
        """[cells, genes] all the counts."""
        return sparse.vstack(list(self.blocks()), format="csr")


def plan_simulation(
    n_cells: int,
    n_genes: int,
    n_types: int,
    *,
    seed: int = 0,
    depth: float | None = None,
    sort: bool = False,
    atlas: bool = False,
    background: int = 0,
) -> Simulation:
    """Draw the types' profiles and each cell's type, gradient and depth. Needs only NumPy."""
    depth = (2000 if atlas else 3000) if depth is None else depth
    if min(n_cells, n_genes, n_types) < 1 or depth <= 0 or min(seed, background) < 0:
        raise InputError(
            "A simulation needs at least one cell, gene and type, a positive depth, and a seed "
            "and background of 0 or more."
        )
    rng = np.random.default_rng([seed, 0])
    log_means, gradient_effect, abundance = (_atlas if atlas else _families)(rng, n_types, n_genes)
    types = rng.choice(n_types, n_cells, p=abundance / abundance.sum()).astype(np.int32)
    if atlas:
        types = types[np.argsort(types // ATLAS_LEVELS["class"][0], kind="stable")]
    levels = np.random.default_rng([seed, 3]).lognormal(0, 2, background)
    return Simulation(
        log_means=log_means.astype(np.float32),
        gradient_effect=gradient_effect.astype(np.float32),
        types=np.sort(types) if sort else types,
        gradient=rng.standard_normal(n_cells, dtype=np.float32),
        depths=rng.lognormal(np.log(depth), 0.35, n_cells).astype(np.float32),
        seed=seed,
        background=levels / levels.sum(),
    )


def _families(rng: np.random.Generator, n_types: int, n_genes: int) -> tuple[np.ndarray, ...]:
    """The types' log means, the effect of their one gradient, and their abundances."""
    shifts = partial(_shifts, rng, n_types, n_genes)
    log_means = rng.normal(0, 1.2, n_genes) + shifts(FAMILY_SIZE, 0.10, 1.2)
    log_means += shifts(1, 0.04, 1.2)
    gradient_effect = shifts(n_types, 0.10, 0.5)[0]
    return log_means, gradient_effect, rng.permutation(np.geomspace(1, ABUNDANCE_RANGE, n_types))


def _atlas(rng: np.random.Generator, n_types: int, n_genes: int) -> tuple[np.ndarray, ...]:
    """The types' log means, the effects of their subclasses' gradients, and their abundances."""
    shifts = partial(_shifts, rng, n_types, n_genes)
    log_means = rng.normal(0, 1.2, (1, n_genes))
    for size, share in ATLAS_LEVELS.values():
        log_means = log_means + shifts(size, share, 1.2)
    gradient_effect = shifts(ATLAS_LEVELS["subclass"][0], 0.08, 0.4)
    return log_means, gradient_effect, np.exp(rng.normal(0, 1.2, n_types).clip(-2, 4))


def _shifts(
    rng: np.random.Generator, n_types: int, n_genes: int, size: int, share: float, sd: float
) -> np.ndarray:
    """[types, genes] normal shifts of a share of the genes, alike in each run of `size` types."""
    groups = np.arange(n_types) // size
    order = rng.permuted(np.tile(np.arange(n_genes), (groups[-1] + 1, 1)), axis=1)
    return ((order < share * n_genes) * rng.normal(0, sd, order.shape))[groups]


def simulate(n_cells: int, n_genes: int, n_types: int, **options: Any) -> AnnData:
    """Negative binomial counts of cell types that come in families of five.

    The options are `seed`, `depth`, `sort`, `atlas` and `background`.

    A family shifts 10% of the genes' log means and a type 4%, each by sd 1.2, and one standard
    normal gradient shifts 10% by sd 0.5. Abundances span 30-fold. `depth` is the median total
    count, 3,000 by default, and `sort` orders the cells by type. The truth is in
    `obs["cell_type"]`, `obs["family"]`, `obs["gradient"]` and `var["gradient_effect"]`.

    An `atlas` nests its types as `ATLAS_LEVELS` says, so that 1,000 types are 8 classes divided
    5 x 5 x 5. Each subclass has its own gradient, on 8% of the genes by sd 0.4. Abundances are
    log-normal, the default depth is 2,000, and the cells are in order of class. It adds
    `obs["class"]` and `obs["subclass"]`, and the effects are in `varm["gradient_effect"]`, with
    a column for each subclass.

    `background` adds that many genes that are alike in all cells, as most of a transcriptome is.
    They have log-normal means (sd 2) and Poisson noise, and together as many counts as the others.
    """
    simulation = plan_simulation(n_cells, n_genes, n_types, **options)
    adata = _annotations(simulation)
    adata.X = sparse.csr_matrix(simulation.counts())
    return adata


def write_simulation(path: str | Path, *sizes: int, compress: bool = False, **options: Any) -> None:
    """Write what `simulate` returns to an h5ad file, holding few cells in memory at a time."""
    from mmidax.data.write import write_h5ad

    plan = plan_simulation(*sizes, **options)
    cells = _annotations(plan)
    write_h5ad(cells, path, blocks=plan.blocks(), most_values=plan.most_values, compress=compress)


def _annotations(simulation: Simulation) -> AnnData:
    import pandas as pd
    from anndata import AnnData

    def named(prefix: str, codes: np.ndarray) -> pd.Categorical:
        return pd.Categorical(codes).rename_categories(lambda code: f"{prefix}_{code}")

    obs = pd.DataFrame(
        {
            "cell_type": named("type", simulation.types),
            "family": named("family", simulation.types // FAMILY_SIZE),
            "gradient": simulation.gradient,
        },
        index=[f"cell_{i}" for i in range(len(simulation.types))],
    )
    effects, more = simulation.gradient_effect, (0, len(simulation.background))
    effects = np.pad(effects, [(0, 0)] * (effects.ndim - 1) + [more])
    var = pd.DataFrame(index=[f"gene_{i}" for i in range(effects.shape[-1])])
    if effects.ndim == 1:
        return AnnData(obs=obs, var=var.assign(gradient_effect=effects))
    for level in ("subclass", "class"):
        obs[level] = named(level, simulation.types // ATLAS_LEVELS[level][0])
    of_subclasses = effects[:: ATLAS_LEVELS["subclass"][0]]
    return AnnData(obs=obs, var=var, varm={"gradient_effect": of_subclasses.T})

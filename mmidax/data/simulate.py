"""Simulated counts with planted types, families of similar types and a shared gradient."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from mmidax.errors import InputError

if TYPE_CHECKING:
    from anndata import AnnData

FAMILY_SIZE = 5
ABUNDANCE_RANGE = 30.0
"""The most common type over the rarest."""
NB_SHAPE = 5.0
_BLOCK_VALUES = 4_000_000


@dataclass(frozen=True)
class Simulation:
    """The planted truth, from which `blocks` draws the counts."""

    log_means: np.ndarray
    """[types, genes]"""
    gradient_effect: np.ndarray
    """[genes] change in log mean for one standard deviation of the gradient."""
    types: np.ndarray
    """[cells]"""
    gradient: np.ndarray
    """[cells]"""
    depths: np.ndarray
    """[cells] expected total count."""
    seed: int

    def blocks(self) -> Iterator[sparse.csr_array]:
        """The counts of consecutive cells, a bounded number at a time."""
        rng = np.random.default_rng([self.seed, 1])
        size = max(1, _BLOCK_VALUES // len(self.gradient_effect))
        for start in range(0, len(self.types), size):
            cells = slice(start, start + size)
            shift = np.outer(self.gradient[cells], self.gradient_effect)
            rates = np.exp(self.log_means[self.types[cells]] + shift)
            rates *= (self.depths[cells] / rates.sum(axis=1) / NB_SHAPE)[:, None]
            rates *= rng.standard_gamma(NB_SHAPE, rates.shape, dtype=np.float32)
            yield sparse.csr_array(rng.poisson(rates).astype(np.float32))

    def counts(self) -> sparse.csr_array:
        """[cells, genes] all the counts."""
        return sparse.vstack(list(self.blocks()), format="csr")


def plan_simulation(
    n_cells: int,
    n_genes: int,
    n_types: int,
    *,
    seed: int = 0,
    depth: float = 3000,
    sort: bool = False,
) -> Simulation:
    """Draw the types' profiles and each cell's type, gradient and depth. Needs only NumPy."""
    if min(n_cells, n_genes, n_types) < 1 or depth <= 0 or seed < 0:
        raise InputError(
            "A simulation needs at least one cell, gene and type, a positive depth and a seed "
            "of 0 or more."
        )
    rng = np.random.default_rng([seed, 0])

    def shifts(n: int, share: float, sd: float) -> np.ndarray:
        shifted = rng.permuted(np.tile(np.arange(n_genes), (n, 1)), axis=1) < share * n_genes
        return shifted * rng.normal(0, sd, (n, n_genes))

    families = np.arange(n_types) // FAMILY_SIZE
    log_means = rng.normal(0, 1.2, n_genes) + shifts(families[-1] + 1, 0.10, 1.2)[families]
    log_means += shifts(n_types, 0.04, 1.2)
    gradient_effect = shifts(1, 0.10, 0.5)[0]
    abundance = rng.permutation(np.geomspace(1, ABUNDANCE_RANGE, n_types))
    types = rng.choice(n_types, n_cells, p=abundance / abundance.sum()).astype(np.int32)
    return Simulation(
        log_means=log_means.astype(np.float32),
        gradient_effect=gradient_effect.astype(np.float32),
        types=np.sort(types) if sort else types,
        gradient=rng.standard_normal(n_cells, dtype=np.float32),
        depths=rng.lognormal(np.log(depth), 0.35, n_cells).astype(np.float32),
        seed=seed,
    )


def simulate(
    n_cells: int,
    n_genes: int,
    n_types: int,
    *,
    seed: int = 0,
    depth: float = 3000,
    sort: bool = False,
) -> AnnData:
    """Negative binomial counts of cell types that come in families of five.

    A family shifts 10% of the genes' log means and a type 4%, each by sd 1.2, and one standard
    normal gradient shifts 10% by sd 0.5. Abundances span 30-fold. `depth` is the median total
    count and `sort` orders the cells by type. The truth is in `obs["cell_type"]`,
    `obs["family"]`, `obs["gradient"]` and `var["gradient_effect"]`.
    """
    simulation = plan_simulation(n_cells, n_genes, n_types, seed=seed, depth=depth, sort=sort)
    adata = _annotations(simulation)
    adata.X = sparse.csr_matrix(simulation.counts())
    return adata


def write_simulation(
    path: str | Path,
    n_cells: int,
    n_genes: int,
    n_types: int,
    *,
    seed: int = 0,
    depth: float = 3000,
    sort: bool = False,
) -> None:
    """Write what `simulate` returns to an h5ad file, holding few cells in memory at a time."""
    from mmidax.data.write import write_h5ad

    simulation = plan_simulation(n_cells, n_genes, n_types, seed=seed, depth=depth, sort=sort)
    write_h5ad(_annotations(simulation), path, blocks=simulation.blocks())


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
    var = pd.DataFrame(
        {"gradient_effect": simulation.gradient_effect},
        index=[f"gene_{i}" for i in range(len(simulation.gradient_effect))],
    )
    return AnnData(obs=obs, var=var)

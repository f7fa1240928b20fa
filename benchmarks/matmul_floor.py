"""The step's gene-wide matrix products alone, each done in the fastest way to hand.

Every kind of product is tried in JAX and in PyTorch, as it stands and transposed. Results
overwrite old ones, so that no time goes to allocating memory.
"""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from step_workload import Workload

Run = Callable[[int], None]
"""Does some work that many times, and waits until it is done."""


class Product(NamedTuple):
    """`n` products a step, of a [rows, inner] and an [inner, columns] matrix."""

    n: int
    rows: int
    inner: int
    columns: int
    left_transposed: bool = False
    """The left factor lies in memory as [inner, rows], as the cells do in a weight's gradient."""

    @property
    def flops(self) -> int:
        return 2 * self.n * self.rows * self.inner * self.columns


def large_products(workload: Workload) -> list[Product]:
    """The first layers and the outputs, forward and backward. The input needs no gradient."""
    m, cells = workload.modality, workload.batch
    a, genes = m.architecture, m.n_features
    outputs = [a.hidden] * m.likelihood.n_outputs
    outputs[0] += a.categories if a.profiles else 0
    inputs = [a.hidden if a.encoder_layers else a.embedding] + [a.categories] * a.own_genes
    if m.arm.has_programmes:  # The dictionary both reads a cell and decodes it.
        n_programmes = min(a.programmes, a.categories * a.state, genes)
        outputs, inputs = [n_programmes + a.categories], [n_programmes, a.categories]
    layers = inputs + outputs
    products = [Product(m.n_arms * outputs.count(w), cells, w, genes) for w in set(outputs)]
    for width in set(layers):
        n = m.n_arms * layers.count(width)
        products += [Product(n, cells, genes, width), Product(n, genes, cells, width, True)]
    return products


def fastest_products(workload: Workload, seconds_of: Callable[[Run, int], float]) -> Run:
    """One step's products. `seconds_of(run, n)` times the candidates."""
    return fastest_of(large_products(workload), workload.modality.architecture.dtype, seconds_of)


def fastest_of(products: list[Product], dtype: str, seconds_of: Callable[[Run, int], float]) -> Run:
    def best_time(run: Run) -> float:
        run(1)
        return min(seconds_of(run, 1) for _ in range(2))

    chosen = [min(_ways(p, dtype), key=best_time) for p in products]

    def run_all(n_steps: int) -> None:
        for run in chosen:
            run(n_steps)

    return run_all


def _ways(p: Product, dtype: str) -> Iterator[Run]:
    libraries = [_in_jax] + ([_in_torch] if find_spec("torch") else [])
    rng = np.random.default_rng(0)
    left = rng.random((p.inner, p.rows) if p.left_transposed else (p.rows, p.inner), np.float32)
    right = rng.random((p.inner, p.columns), np.float32)
    for library, flipped in product(libraries, (False, True)):
        if flipped and p.left_transposed:
            yield library(p.n, right, left, (True, False), dtype)
        else:
            stored = np.ascontiguousarray(right.T) if flipped else right
            yield library(p.n, left, stored, (p.left_transposed, flipped), dtype)


def _in_jax(n: int, a: np.ndarray, b: np.ndarray, turned: tuple[bool, bool], dtype: str) -> Run:
    @partial(jax.jit, donate_argnums=0, keep_unused=True)
    def multiply(_: object, a: jax.Array, bs: list[jax.Array]) -> list[jax.Array]:
        return [(a.T if turned[0] else a) @ (b.T if turned[1] else b) for b in bs]

    factors = jnp.array(a, dtype), [jnp.array(b, dtype) for _ in range(n)]
    results = multiply(None, *factors)

    def run(n_steps: int) -> None:
        nonlocal results
        for _ in range(n_steps):
            results = multiply(results, *factors)
        jax.block_until_ready(results)

    return run


def _in_torch(n: int, a: np.ndarray, b: np.ndarray, turned: tuple[bool, bool], dtype: str) -> Run:
    import torch
    from torch_baseline import DEVICE

    left, right = (torch.from_numpy(x).to(DEVICE, getattr(torch, dtype)) for x in (a, b))
    left, right = left.T if turned[0] else left, right.T if turned[1] else right
    result = left @ right

    def run(n_steps: int) -> None:
        for _ in range(n_steps * n):
            torch.mm(left, right, out=result)
        result[0, 0].item()  # Waits for the device.

    return run

"""The trained network, applied to cells a block at a time."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse, special

from mmidax.data.counts import Counts, padded
from mmidax.data.scale import is_expression
from mmidax.engine.blocks import joined, on_cells
from mmidax.inclust.objective import Context, Objective, call, reconstruct
from mmidax.inclust.settings import Settings
from mmidax.nn.layers import Tree
from mmidax.nn.vae import ArithmeticVae

BLOCK = 256
"""Blocks are padded to this size, so that one compiled program gives every cell's result."""
_GAIN = 5.0


class Sizes(NamedTuple):
    """What the data decide of a network."""

    features: int
    clusters: int
    known: int
    covariates: int
    auxiliary: int
    shares_encoder: bool


class Encoded(NamedTuple):
    """Each is [cells, latent]."""

    mean: np.ndarray
    unified: np.ndarray


def build_objective(settings: Settings, scale: str, sizes: Sizes) -> Objective:
    a, published = settings.architecture, settings.as_published
    activation: Any = "tanh" if published and not is_expression(scale) else "relu"
    vae = ArithmeticVae(
        sizes.features,
        sizes.clusters,
        sizes.covariates,
        sizes.auxiliary,
        a.hidden,
        a.narrow,
        a.latent,
        activation,
        sizes.shares_encoder,
        1.0 if published else _GAIN,
        a.leak,
        a.dtype,
    )
    output: Any = "softplus" if is_expression(scale) else "linear"
    return Objective(vae, activation if published else output, a.input_dropout, sizes.known)


@dataclass(frozen=True)
class Network:
    """The network with its weights."""

    objective: Objective
    params: Tree
    context: Context

    @property
    def sizes(self) -> Sizes:
        vae = self.objective.vae
        counts = vae.n_features, vae.n_clusters, self.objective.n_known
        return Sizes(*counts, vae.n_covariates, vae.n_auxiliary, vae.shares_encoder)

    @property
    def embedding(self) -> np.ndarray:
        """[covariates, latent] E of each column."""
        return self.objective.vae.gain * self.params["removed"]

    def with_embedding(self, embedding: np.ndarray) -> "Network":
        vae = self.objective.vae.clone(n_covariates=len(embedding))
        params = self.params | {"removed": (embedding / vae.gain).astype(np.float32)}
        return replace(self, objective=self.objective._replace(vae=vae), params=params)

    def encode(
        self,
        rows: Counts,
        covariates: sparse.csr_array,
        auxiliary: np.ndarray,
        found: np.ndarray | None = None,
    ) -> Encoded:
        """Of log-normalised rows on the network's features. Only those `found` are used."""
        weights = np.ones(rows.shape[1], "f4") if found is None else found / found.mean(dtype="f4")
        cells = rows, Counts.of(covariates), auxiliary
        fixed = self.params, self.context, weights
        return Encoded(*joined(on_cells(_encode, cells, *fixed, static=(self.objective,))))

    def classify(self, unified: np.ndarray) -> np.ndarray:
        """[cells, clusters] probabilities."""
        layer = self.params["classifier"]
        return special.softmax(unified.astype(float) @ layer["kernel"] + layer["bias"], axis=1)

    def decode(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For at most `BLOCK` cells: the decoder's hidden layer, and its log-normalised mean."""
        block = padded(z.astype("f4"), BLOCK)
        hidden, mean = _decode(self.objective, self.params, self.context, block)
        return np.asarray(hidden)[: len(z)], np.asarray(mean)[: len(z)]


def _encode(
    block: tuple, params: Tree, context: Context, weights: jax.Array, objective: Objective
) -> tuple[jax.Array, jax.Array]:
    values, covariates, auxiliary = (x.astype(np.float32) for x in block)
    x = context.encoder_input(values) * weights  # A missing gene is treated as dropout treats it.
    latent = call(objective.vae, params, "infer", x, covariates, context.auxiliary(auxiliary))
    return latent.mean, latent.unified


@partial(jax.jit, static_argnums=0)
def _decode(
    objective: Objective, params: Tree, context: Context, z: jax.Array
) -> tuple[jax.Array, jax.Array]:
    mean = reconstruct(objective, params, context.normaliser, z)
    return call(objective.vae, params, "features", z), context.normaliser.invert(mean, 1.0)

"""The trained network, applied to cells a block at a time."""

from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct
from scipy import special

from mmidax.data.scale import is_expression
from mmidax.engine.blocks import joined, on_cells
from mmidax.inclust.objective import Context, Objective, reconstruct
from mmidax.inclust.settings import Settings
from mmidax.nn.layers import Tree
from mmidax.nn.vae import ArithmeticVae

_GAIN = 5.0


class Sizes(NamedTuple):
    """What the data decide of a network."""

    features: int
    clusters: int
    known: int
    covariates: int
    auxiliary: int
    shares_encoder: bool


def build_objective(settings: Settings, scale: str, sizes: Sizes) -> Objective:
    a, published = settings.architecture, settings.as_published
    activation: Any = "tanh" if published and not is_expression(scale) else "relu"
    data = sizes.features, sizes.clusters, sizes.covariates, sizes.auxiliary
    layers, gain = (a.hidden, a.narrow, a.latent), 1.0 if published else _GAIN
    vae = ArithmeticVae(*data, *layers, activation, sizes.shares_encoder, gain, a.leak, a.dtype)
    output: Any = "softplus" if is_expression(scale) else "linear"
    return Objective(vae, activation if published else output, a.input_dropout, sizes.known)


class Network(struct.PyTreeNode):
    """The network with its weights, which a compiled program can take whole."""

    objective: Objective = struct.field(pytree_node=False)
    params: Tree
    context: Context

    @property
    def vae(self) -> ArithmeticVae:
        return self.objective.vae.bind({"params": self.params})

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
        return self.replace(objective=self.objective._replace(vae=vae), params=params)

    def encode(self, cells: tuple, found: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """μ and u, each [cells, latent], of the cells' logs, covariates and auxiliary values.

        Each is an array or `Counts`. Only the network's features that were `found` are used.
        """
        return joined(on_cells(_encode, cells, self, found / found.mean(dtype="f4")))

    def classify(self, unified: np.ndarray) -> np.ndarray:
        """[cells, clusters] probabilities, on the host."""
        layer = self.params["classifier"]
        return special.softmax(unified.astype(float) @ layer["kernel"] + layer["bias"], axis=1)

    def decode(self, z: jax.Array) -> jax.Array:
        """[cells, features] the decoder's log-normalised mean."""
        scaler = self.context.normaliser
        return scaler.invert(reconstruct(self.objective, self.params, scaler, z), 1.0)


def _encode(block: tuple, network: Network, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    (values, covariates, auxiliary), context = (x.astype("f4") for x in block), network.context
    x = context.encoder_input(values) * weights  # A missing gene is treated as dropout treats it.
    latent = network.vae.infer(x, covariates, context.auxiliary(auxiliary))
    return latent.mean, latent.unified

"""MNIST digits with an augmenter of the caller's own: small random turns, shifts and zooms."""

import anndata
import jax
import jax.numpy as jnp
import pandas as pd
from harness import Results, arguments, unlabelled
from jax.scipy.ndimage import map_coordinates
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans

import mmidax as mx

SIDE = 28
CONFIG = {
    "start": {"method": "graph"},
    "architecture": {"encoder_layers": 2, "decoder_layers": 1},
    "training": {"refining": 2000, "anchored": 0.0},
}


def affine(key: jax.Array, cell: jax.Array, neighbour: jax.Array) -> jax.Array:
    """The image or its neighbour, slightly distorted."""
    draw = jax.random.uniform(key, (7,), minval=-1, maxval=1)
    image = jnp.where(draw[6] > 0, cell, neighbour).reshape(SIDE, SIDE)
    centre = (SIDE - 1) / 2
    grid = jnp.indices((SIDE, SIDE)).reshape(2, -1) - centre
    moved = (jnp.eye(2) + 0.2 * draw[:4].reshape(2, 2)) @ grid + 1.5 * draw[4:6, None]
    return map_coordinates(image, list(moved + centre), order=1)


def matched_accuracy(truth: pd.Series, found: object) -> float:
    table = pd.crosstab(truth.to_numpy(), found).to_numpy()
    return table[linear_sum_assignment(-table)].sum() / len(truth)


def main() -> None:
    options, results = arguments(__doc__).parse_args(), Results()
    images, obs = unlabelled(anndata.read_h5ad(options.data / "mnist_5k.h5ad"))
    for seed in range(options.seeds):
        model = mx.fit(
            images, n_types=10, n_genes=SIDE**2, augmenter=affine, config=CONFIG, seed=seed
        )
        found = {
            "mmidax": model.predict(images).obs["mmidax_type"].to_numpy(),
            "k-means": KMeans(10, n_init=10, random_state=seed).fit_predict(images.X),
        }
        for method, digits in found.items():
            results.add(
                method=method, seed=seed, accuracy=matched_accuracy(obs["cell_type"], digits)
            )
    results.show("method")


if __name__ == "__main__":
    main()

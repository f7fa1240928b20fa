"""mmidax's own Louvain and UMAP against igraph's and umap-learn's, on the same simulated points."""

import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import igraph
import numpy as np
import pandas as pd
from harness import Results, arguments
from scipy import sparse

from mmidax.analysis import embedding_map
from mmidax.cluster.louvain import louvain
from mmidax.cluster.neighbours import shared_neighbour_graphs
from mmidax.data.groups import to_labels


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    began = time.monotonic()
    return work(), time.monotonic() - began


def compare_louvain(points: list[np.ndarray], results: Results) -> None:
    graphs, rng = shared_neighbour_graphs(points), np.random.default_rng(0)
    louvain(graphs, rng)  # Compiles it.

    def converted(graph: sparse.csr_array) -> igraph.Graph:
        edges = sparse.triu(graph).tocoo()
        pairs, weights = np.column_stack(edges.coords), {"weight": edges.data.tolist()}
        return igraph.Graph(graph.shape[0], pairs, edge_attrs=weights)

    def ours() -> list[Any]:
        return [to_labels(found, sum(map(len, found))) for found in louvain(graphs, rng)]

    def theirs() -> list[Any]:
        return [converted(graph).community_multilevel("weight").membership for graph in graphs]

    for name, method in {"mmidax": ours, "igraph": theirs}.items():
        labels, seconds = timed(method)
        reached = converted(graphs[0]).modularity(list(labels[0]), "weight")
        task = f"Louvain, {len(points)} of {len(points[0]):,} cells"
        results.add(task=task, method=name, seconds=seconds, modularity=reached)


def compare_umap(points: np.ndarray, results: Results) -> None:
    def theirs() -> np.ndarray:
        import umap  # Its compiling counts, as it does in a command.

        return umap.UMAP(min_dist=0.5).fit_transform(points)

    obs = pd.DataFrame({"mmidax_type": np.full(len(points), "0")})
    cells = SimpleNamespace(obs=obs, obsm={"X_mmidax": points}, uns={})
    for name, method in {"mmidax": lambda: embedding_map(cells), "umap-learn": theirs}.items():
        results.add(task=f"UMAP, {len(points):,} cells", method=name, seconds=timed(method)[1])


def main() -> None:
    arguments(__doc__, data=False).parse_args()
    rng, results = np.random.default_rng(0), Results()
    centres = rng.normal(size=(100, 40))
    points = (centres[np.arange(30_000) % 100] + rng.normal(size=(30_000, 40))).astype(np.float32)
    compare_louvain([points], results)
    compare_louvain([points[i::100] for i in range(100)], results)
    compare_umap(points, results)
    results.show("task", "method")


if __name__ == "__main__":
    main()

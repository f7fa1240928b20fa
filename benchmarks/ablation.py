"""The default with one thing changed at a time, all from the same start."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
from harness import scores
from sklearn.linear_model import LogisticRegression

from mmidax.data.counts import Counts
from mmidax.data.survey import measure
from mmidax.mmidas.augmenters import swap_with_neighbour
from mmidax.mmidas.gan import gan_augmenter
from mmidax.mmidas.recipe import Fit, fit_arrays
from mmidax.mmidas.settings import load_settings
from mmidax.mmidas.start import find_start
from mmidax.nn.gan import GanSettings

VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "no coupling": {"loss": {"agreement": 0.0, "distance": 0.0}},
    "no perturbed distance": {"loss": {"distance": 0.0}},
    "shared genes": {"architecture": {"own_genes": False}},
    "no augmenter": {"augmenter": "none"},
    "GAN augmenter": {"augmenter": "gan"},
    "Gaussian": {"likelihood": "gaussian"},
    "ZINB": {"likelihood": "zinb"},
    "1 arm": {"arms": 1},
    "3 arms": {"arms": 3},
    "5 arms": {"arms": 5},
}
PAPER = "paper recipe, equal time"


def ablate(counts: Any, truth: Any, seed: int, chosen: Sequence[str]) -> Iterator[dict[str, Any]]:
    """A row for the start alone and for each chosen variant. Times include the start's."""
    data, began = {"rna": measure(counts)}, time.monotonic()
    start = find_start(data, np.full(counts.shape[0], -1), load_settings(None, {"seed": seed}))
    start_seconds = time.monotonic() - began
    started = start.rows[~start.held_out]
    row = scores(truth[started], start.labels[~start.held_out])
    yield {"variant": "start alone", **row, "seconds": start_seconds}

    def describe(name: str, fit: Fit, seconds: float) -> dict[str, Any]:
        """Scored on the cells that the start saw, so that every row is comparable with it."""
        row = scores(truth[started], fit.assignment.category[started])
        agreement = {"consensus": fit.held_out.overall, "across views": fit.across_views.overall}
        return {"variant": name, **row, **agreement, "seconds": seconds}

    budget = 0.0
    for name, changes in VARIANTS.items():
        if name == "default" or name in chosen:
            began = time.monotonic()
            fit = fit_arrays(data, load_settings(None, {"seed": seed}, changes), start=start)
            seconds = start_seconds + time.monotonic() - began
            budget = budget or seconds
            row = describe(name, fit, seconds)
            if name in ("default", "GAN augmenter"):
                row["copies keep type"] = _copies_keep_type(fit, counts, truth)
            yield row
    if PAPER in chosen:
        yield describe(PAPER, *_paper_recipe(data, seed, budget))


def _copies_keep_type(fit: Fit, counts: Any, truth: Any) -> float:
    """How often a logistic regression on the authors' labels says the same of a cell's copy."""
    start, normaliser = fit.start, fit.network.variables.normalisers["rna"]
    cells = counts[start.rows][:, start.columns["rna"]].toarray().astype(np.float32)
    labels = pd.Categorical(truth[start.rows]).codes
    trained = ~start.held_out & (labels >= 0)
    comparer = LogisticRegression(C=0.01, max_iter=300).fit(
        normaliser(cells[trained]), labels[trained]
    )
    augmenter: Any = swap_with_neighbour
    if fit.generators:
        augmenter = gan_augmenter(fit.generators["rna"], normaliser, GanSettings(), real_share=0)
    tested, rng = np.flatnonzero(start.held_out), np.random.default_rng(0)
    neighbours = cells[rng.permuted(start.neighbours[tested], axis=1)[:, 0]]
    keys = jax.random.split(jax.random.key(0), len(tested))
    copies = jax.jit(jax.vmap(augmenter))(keys, cells[tested], neighbours)
    return float(
        np.mean(comparer.predict(normaliser(copies)) == comparer.predict(normaliser(cells[tested])))
    )


def _paper_recipe(data: dict[str, Counts], seed: int, seconds: float) -> tuple[Fit, float]:
    """The Smart-seq preset, with no time spent on the GAN, on pruning or on compiling.

    Its batch of 5,000 would allow only a few steps, so it gets one of 256.
    """

    def run(n_steps: int) -> tuple[Fit, float]:
        changes = {
            "seed": seed,
            "augmenter": "none",
            "n_genes": 2000,
            "training": {
                "unit": "steps",
                "coupling": n_steps,
                "pruning_round": 0,
                "batch_size": 256,
            },
            "pruning": {"min_consensus": 0.0, "per_round": 120},
        }
        began = time.monotonic()
        return fit_arrays(data, load_settings("paper-smartseq", changes)), time.monotonic() - began

    run(1)
    overhead = run(1)[1]
    return run(int(100 * seconds / max(run(101)[1] - overhead, 1)))

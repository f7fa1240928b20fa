"""Linear discriminant analysis on thousands of genes, which needs few cells of a type."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from mmidax.cluster.criterion import N_REDRAWS
from mmidax.data.groups import Groups, group_means, to_groups, to_labels
from mmidax.preprocess.sampling import thinned

_CELLS_FOR_COVARIANCE = 6000


class Discriminant(NamedTuple):
    """Gives each class's log-probability, up to a constant."""

    kernel: np.ndarray
    """[features, classes]"""
    bias: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x @ self.kernel + self.bias


def within_covariance(x: np.ndarray, labels: np.ndarray, means: np.ndarray) -> np.ndarray:
    """[features, features] about the `means` of the classes. Cells labelled -1 are left out."""
    some = thinned(np.flatnonzero(labels >= 0), _CELLS_FOR_COVARIANCE)
    within = x[some] - means[labels[some]]
    return within.T @ within / len(some)


def fit_discriminant(means: np.ndarray, sizes: np.ndarray, covariance: np.ndarray) -> Discriminant:
    """Classes are equally likely. The covariance gets its own mean variance added to each gene."""
    ridge = max(float(np.trace(covariance)) / len(covariance), 1e-3 * means.var(0).mean(), 1e-12)
    inverse = linalg.inv(covariance + ridge * np.eye(len(covariance), dtype=np.float32))
    centre = means.mean(0)
    kernel = inverse @ (means - centre).T
    lengths = np.einsum("kg,gk->k", means - centre, kernel)
    # The noise in a small class's mean makes it look further from every cell than it is.
    noise = np.einsum("gh,gh->", inverse, covariance) / np.maximum(sizes, 1)
    bias = np.where(sizes > 0, (np.minimum(noise, lengths / 2) - lengths) / 2, -lengths.max())
    return Discriminant(kernel.astype(np.float32), (bias - centre @ kernel).astype(np.float32))


def redrawn(points: np.ndarray, groups: Groups) -> Groups:
    """The `groups` of `points` [cells, a few], with each cell moved to its likeliest, a few times.

    Neighbours follow the strongest gradient, and so mix close types. A discriminant looks past it.
    """
    for _ in range(N_REDRAWS):
        labels = to_labels(groups, len(points))
        means, sizes = group_means(points, labels, len(groups)), np.bincount(labels)
        covariance = within_covariance(points, labels, means).astype(float)
        covariance += (1e-6 * np.trace(covariance) + 1e-12) * np.eye(len(covariance))
        kernel = np.linalg.solve(covariance, means.T)
        scores = points @ kernel - (means * kernel.T).sum(1) / 2 + np.log(sizes)
        groups = to_groups(scores.argmax(1))
    return groups


def deal_genes(means: np.ndarray, n_arms: int) -> np.ndarray:
    """[arms, genes] disjoint sets of genes, each with its share of every class's markers.

    Only a feature that is most of what marks a class goes to every arm.
    """
    products = means @ means.T
    distances = np.diag(products) - 2 * products + np.diag(np.full(len(means), np.inf))
    marks = np.square(means - means[distances.argmin(1)]).T
    marks /= marks.sum(0) + 1e-12
    held, arm_of = np.zeros((n_arms, len(means))), np.zeros(len(marks), int)
    for turn, gene in enumerate(np.argsort(-marks.max(1), kind="stable")):
        needs = np.roll(held @ marks[gene], -turn)  # Ties go round.
        arm_of[gene] = (needs.argmin() + turn) % n_arms
        held[arm_of[gene]] += marks[gene]
    dealt = (arm_of == np.arange(n_arms)[:, None]) | (marks.max(1) > 0.4)
    return dealt | ~dealt.any(1, keepdims=True)

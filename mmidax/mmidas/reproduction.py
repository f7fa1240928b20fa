"""Which axes of a type's state are real: those that two arms with no gene in common both see."""

from itertools import combinations_with_replacement

import numpy as np

from mmidax.preprocess.residuals import Residuals

_SIGNIFICANCE = 3.1
"""In standard errors: one type in a hundred then gets a false axis among ten."""
_LEAST_CORRELATION = 0.2
"""In a large type, the least trace of a stronger axis would otherwise be significant."""
_ITS_OWN = 1 / 3
"""The share of the arms' agreement that must be left once the stronger axes are allowed for."""
_CURVED = 4
"""The strongest axes whose curves are allowed for. More would use up a small type's cells."""


def reproduced(directions: np.ndarray, unseen: Residuals) -> np.ndarray:
    """[axes] true for the `directions` [axes, features] that hold in cells that did not draw them.

    Each arm places the cells along a direction by its own half of the genes. The two must agree
    beyond what depth and the stronger axes tell, whether in a line or in a curve.
    """
    information = np.square(unseen.weights).sum(1, keepdims=True) + 1e-3
    found = np.zeros(len(directions), bool)
    if len(information) < 2:
        return found
    places = [
        _places(directions[:, own], *(x[:, own] for x in unseen)) for own in _deal(directions)
    ]
    depth = _standard(np.log(information))
    for axis in range(len(directions)):
        first, second = (_rest(own[:, axis], own[:, found], depth) for own in places)
        in_common = places[0][:, axis] @ places[1][:, axis]
        found[axis] = _agree(first, second) and first @ second > _ITS_OWN * in_common
    return found


def _deal(directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two masks [features], each with every other one of the genes that lead each direction."""
    sizes = np.abs(directions)
    first = np.argsort(np.lexsort([-sizes.max(0), sizes.argmax(0)])) % 2 == 0
    return first, ~first


def _places(directions: np.ndarray, residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[cells, axes] less what all these genes have in common, such as error in a cell's size."""
    information = np.square(weights).sum(1, keepdims=True) + 1e-3
    common = (residuals * weights).sum(1, keepdims=True) / information
    return _standard((residuals - common * weights) @ directions.T / np.sqrt(information))


def _rest(place: np.ndarray, stronger: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """[cells] An arm uses only its own places, so that the two rests share no noise."""
    curved = list(stronger.T[:_CURVED])
    terms = [np.ones(len(place)), *depth.T, *depth.T**2, *stronger.T, *(x**3 for x in curved)]
    known = np.array(terms + [a * b for a, b in combinations_with_replacement(curved, 2)]).T
    if 2 * known.shape[1] > len(place):
        return 0 * place
    return place - known @ np.linalg.lstsq(known, place)[0]


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Ranks show what all cells have, and roots what a few do. Neither trusts one odd cell."""
    ranks = (_standard(np.argsort(np.argsort(x))) for x in (first, second))
    precision = np.sqrt(max(len(first) - 6, 0) / 1.06)
    by_ranks = np.arctanh(0.999 * np.multiply(*ranks).mean()) * precision
    a, b = (_standard(np.sign(x) * np.sqrt(np.abs(x))) for x in (first, second))
    significant = max(by_ranks, a @ b / (np.linalg.norm(a * b) + 1e-12)) > _SIGNIFICANCE
    return significant and (_standard(first) * _standard(second)).mean() > _LEAST_CORRELATION


def _standard(x: np.ndarray) -> np.ndarray:
    return (x - x.mean(0)) / (x.std(0) + 1e-12)

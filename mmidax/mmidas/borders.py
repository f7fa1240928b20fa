"""The borders along which a type can be split, the best first."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import jax
import numpy as np
from scipy import optimize, special

from mmidax.cluster.contrasts import summarise
from mmidax.cluster.criterion import FEW_CELLS
from mmidax.cluster.discriminant import deal_genes, fit_discriminant, within_covariance
from mmidax.cluster.joining import Comparer
from mmidax.cluster.kmeans import k_means_of_rows
from mmidax.cluster.tree import closest_pair, divide_into_subtypes
from mmidax.data.groups import Groups, group_means, group_sizes, to_groups, to_labels
from mmidax.mmidas.leaves import links, tops
from mmidax.mmidas.subtypes import Subtypes

_JOIN, _KNOWN_SUBTYPE, _SUBTYPE, _STAGE, _FEW, _OWN_STATE, _ANY_STATE = range(7)
"""The kinds of border, from the best down."""
_SLOPES = 0.01, 2.0
_OWN_COUNTS = 0.25
"""How far a cell's own counts of a named gene are trusted over what its state predicts."""
_FOLLOWS = 0.7
"""With this correlation a shared programme explains half of a border, which is then a treatment's.
Real types differ less in such programmes, as T and NK cells do in their ribosomes."""


class Sample(NamedTuple):
    """Some cells of the type that is being split."""

    rows: np.ndarray
    """Their places among the comparer's cells."""
    x: np.ndarray
    """[cells, features] the arms' inputs."""
    states: np.ndarray
    own: np.ndarray
    shared: np.ndarray
    """[cells, S] Each is true for some supported axes: the type's own, and those of many types."""
    named: np.ndarray | None
    """[cells, genes] the logs of genes that the user chose, which every border then follows."""

    def follows(self, sides: Groups, axes: np.ndarray) -> bool:
        """Whether one of the `axes` [cells, S] of the state explains the border between `sides`."""
        rows, n = np.concatenate(sides), [len(side) for side in sides]
        states = (self.states * axes)[rows]
        side = np.repeat([n[1], -n[0]], n) / np.sqrt(np.prod(n))
        return bool((np.abs(side @ states) / len(rows) > _FOLLOWS * states.std(0) + 1e-6).any())


class Partition(NamedTuple):
    """A type on its way to being several, and a sample of its cells."""

    subtypes: Subtypes
    groups: np.ndarray
    """[leaves] each one's type, with new numbers for the parts."""
    leaf: np.ndarray
    """[cells]"""


class _Border(NamedTuple):
    rank: tuple[int, float]
    """The lowest is taken first."""
    leaves: np.ndarray
    """Those that move to the new part, or those that a new plane divides."""
    plane: tuple[np.ndarray, float] | None = None


def partitions(now: Partition, comparer: Comparer, cells: Sample) -> Iterator[Partition]:
    """Each has one part more."""
    borders: dict[int, _Border | None] = {}
    for new in count(now.groups.max() + 1):
        for part in set(now.groups[now.leaf].tolist()) - borders.keys():
            old = _old_border(now, part, cells) if cells.named is None else None
            borders[part] = old or _new_border(now, part, comparer, cells)
        if not (options := {part: border for part, border in borders.items() if border}):
            return
        part = min(options, key=lambda each: options[each].rank)
        (subtypes, groups, leaf), (_, leaves, plane) = now, options[part]
        del borders[part]
        if plane is None:
            groups = np.where(np.isin(np.arange(len(groups)), leaves), new, groups)
        else:
            beyond = cells.x @ plane[0] + plane[1] > 0
            for divided in leaves:
                leaf = np.where((leaf == divided) & beyond, len(groups), leaf)
                subtypes, groups = subtypes.extended(divided, *plane), np.append(groups, new)
        yield (now := Partition(subtypes, groups, leaf))


def _old_border(now: Partition, part: int, cells: Sample) -> _Border | None:
    """Between the members of a joined type, or else between the fit's subtypes or stages."""
    above, inside = links(now.subtypes, now.groups), now.groups[now.leaf] == part
    members = to_groups(np.where(inside, tops(above)[now.leaf], -1))
    if len(members) > 1:
        gain, (_, moved) = _two_sides(cells.x, members)
        return _Border(
            (_JOIN, -gain), np.flatnonzero(np.isin(tops(above), tops(above)[now.leaf[moved]]))
        )
    borders = []
    for leaf, is_cut in enumerate(now.subtypes.cuts, len(above) - len(now.subtypes.cuts)):
        if now.groups[leaf] != part or above[leaf] == leaf:
            continue
        below = np.flatnonzero(tops(np.where(np.arange(len(above)) == leaf, leaf, above)) == leaf)
        sides = [
            np.flatnonzero(inside & (np.isin(now.leaf, below) == side)) for side in (True, False)
        ]
        if not all(map(len, sides)):
            continue
        # A cut has no valley to show that it is more than depth or noise.
        if cells.follows(sides, ~cells.own if is_cut else cells.shared):
            break  # The later borders would lie within one treatment.
        # A handful of odd cells, such as doublets, is seldom what the user is after.
        kind = _FEW if min(map(len, sides)) < FEW_CELLS else _STAGE if is_cut else _KNOWN_SUBTYPE
        borders.append(_Border((kind, leaf), below))
    return min(borders, key=lambda border: border.rank, default=None)


def _new_border(now: Partition, part: int, comparer: Comparer, cells: Sample) -> _Border | None:
    """A plane through all of a part's leaves."""
    inside, least = now.groups[now.leaf] == part, comparer.criterion.min_cells
    if inside.sum() < 2 * least:
        return None
    cells = jax.tree.map(lambda x: x[inside], cells)
    for kind, gain, sides in _proposals(comparer, cells):
        if len(sides) > 1 and min(map(len, sides)) >= least:
            kernel, bias = _plane(cells.x, to_labels(sides, inside.sum()))
            if least <= np.count_nonzero(cells.x @ kernel + bias > 0) <= inside.sum() - least:
                return _Border((kind, -gain), np.flatnonzero(now.groups == part), (kernel, bias))
    return None


def _proposals(comparer: Comparer, cells: Sample) -> Iterator[tuple[int, float, Groups]]:
    """Ways to halve these cells, the best first, each with its kind, its gain and its sides."""

    def halves(points: np.ndarray) -> tuple[float, Groups]:
        found = k_means_of_rows(
            points, np.arange(len(points)), 2, int(comparer.rng.integers(2**31))
        )
        return _two_sides(points, found) if len(found) > 1 else (0.0, found)

    if cells.named is not None:
        named = cells.named - cells.named.mean(0)
        states = cells.states - cells.states.mean(0)
        expected = states @ np.linalg.lstsq(states, named)[0]
        yield _OWN_STATE, *halves(expected + _OWN_COUNTS * (named - expected))
        return
    (division,) = divide_into_subtypes(comparer, summarise(comparer.cells, [cells.rows]))
    if division and not division.is_cut:
        sides = [cells.rows.searchsorted(side) for side in division.rows]
        if not cells.follows(sides, cells.shared):
            yield _SUBTYPE, division.distinctness, sides
    if cells.own.any():
        yield _OWN_STATE, *halves(cells.states * cells.own)
    yield _ANY_STATE, *halves(cells.states)


def _two_sides(points: np.ndarray, groups: Groups) -> tuple[float, Groups]:
    """Ward's joins until two remain: the sum of squares between them, and the larger first."""
    groups, means = list(groups), np.array([points[rows].mean(0) for rows in groups])
    while True:
        sizes = np.array([len(rows) for rows in groups])
        a, b, cost = closest_pair(means, sizes)
        if len(groups) == 2:
            return cost, sorted(groups, key=len, reverse=True)
        means[a] = np.average(means[[a, b]], 0, sizes[[a, b]])
        groups[a], means = np.append(groups[a], groups.pop(b)), np.delete(means, b, 0)


def _plane(x: np.ndarray, sides: np.ndarray) -> tuple[np.ndarray, float]:
    """The log-odds of the second side, only as steep as cells that did not place it bear out."""

    def fitted(rows: np.ndarray) -> tuple[np.ndarray, float]:
        kernel, bias = _discriminant(x[rows], sides[rows], 2)
        return kernel[:, 1] - kernel[:, 0], float(bias[1] - bias[0])

    folds, odds = _folds(sides), np.zeros(len(x))
    for unseen in folds:
        kernel, bias = fitted(~unseen)
        odds[unseen] = x[unseen] @ kernel + bias
    slope = optimize.minimize_scalar(
        lambda slope: np.square(special.expit(slope * odds) - sides).sum(), bounds=_SLOPES
    ).x
    kernel, bias = fitted(np.ones(len(x), bool))
    return kernel * np.float32(slope), bias * slope


def agreement_within(x: np.ndarray, parts: np.ndarray, n_parts: int) -> np.ndarray:
    """[parts, parts] what two discriminants with no gene in common say of cells that neither saw.

    They stand in for the arms, which know no part of a category.
    """
    matrix = np.zeros((n_parts, n_parts))
    for unseen in _folds(parts):
        choices = []
        for genes in deal_genes(group_means(x[~unseen], parts[~unseen], n_parts), 2):
            kernel, bias = _discriminant(x[~unseen][:, genes], parts[~unseen], n_parts)
            choices.append((x[unseen][:, genes] @ kernel + bias).argmax(1))
        np.add.at(matrix, tuple(choices), 1)
    return matrix


def _discriminant(x: np.ndarray, labels: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
    """With the classes as likely as they are frequent."""
    means, sizes = group_means(x, labels, n), group_sizes(labels, n)
    kernel, bias = fit_discriminant(means, sizes, within_covariance(x, labels, means))
    return kernel, bias + np.log(sizes + 0.5).astype(np.float32)


def _folds(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two masks, each of every other cell of each label."""
    first = np.argsort(np.argsort(labels, kind="stable")) % 2 == 0
    return first, ~first

"""The tables of a fit, carried over to types that were joined or split."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from mmidax.cluster.criterion import CLASS_DISTANCE
from mmidax.mmidas.evidence import WEAKNESSES
from mmidax.mmidas.leaves import Leaves
from mmidax.mmidas.pruning import Agreement
from mmidax.mmidas.subtypes import Subtypes


class Tables(NamedTuple):
    """Those of the results that go by type. Here `nearest` is the number of a row, or -1."""

    types: pd.DataFrame
    matrix: np.ndarray
    gaps: np.ndarray
    """As from `rival_gaps`."""

    @classmethod
    def of(cls, results: Mapping[str, Any]) -> "Tables":
        types = results["types"]
        types = types.assign(nearest=pd.Index(types["type"]).get_indexer(types["nearest"]))
        return cls(types, results["consensus_matrix"], results["gaps"])

    def joined(self, to_new: np.ndarray, bar: float) -> "Tables":
        """`to_new` [types] is each one's new number."""
        old, flow = self.types, np.eye(to_new.max() + 1)[to_new]
        new = self._renumbered(old["n_cells"].groupby(to_new).idxmax().to_numpy(), to_new)
        types, matrix = new.types, (flow.T @ self.matrix @ flow).round().astype(int)
        types["n_held_out"] = old["n_held_out"].groupby(to_new).sum()
        gaps = new.gaps[new.gaps[:, 0] != new.gaps[:, 1]]
        several = np.flatnonzero(flow.sum(0) > 1).tolist()
        for k in several:
            members, rivals = old[to_new == k], gaps[gaps[:, 0] == k]
            if not len(rivals):  # All that the members were compared with is now inside.
                rivals = gaps[gaps[:, 1] == k][:, [1, 0, 2, 3, 4]]
            # Where the arms chose different members, they now agree.
            before, after = _disputed(self.matrix)[to_new == k].sum(), _disputed(matrix)[k]
            known = members.dropna(subset="consensus")
            if len(known):
                doubt = 1 - np.average(known["consensus"], weights=known["n_cells"] + 1e-9)
                types.loc[k, "consensus"] = 1 - doubt * (
                    after / before if before else len(types) > 1
                )
            _fill_in_evidence(types, k, rivals, bar)
            if not len(rivals) and len(types) > 1:
                types.loc[k, "supported"] = members["supported"].all()
        return Tables(types, matrix, gaps)

    def split(
        self, parts: np.ndarray, sizes: np.ndarray, within: np.ndarray, gaps: np.ndarray, bar: float
    ) -> "Tables":
        """The type `parts[0]` becomes the `parts` of these `sizes`, the others being new rows.

        `within` is the agreement among them, and `gaps` are measured for them.
        """
        whole, n_old = parts[0], len(self.types)
        source = np.append(np.arange(n_old), parts[1:] * 0 + whole)
        types, flow = self.types.iloc[source].reset_index(drop=True), np.eye(n_old)[:, source]
        flow[whole, parts] = shares = sizes / sizes.sum()
        matrix = flow.T @ self.matrix @ flow
        matrix[np.ix_(parts, parts)] = self.matrix[whole, whole] * within / within.sum()
        types.loc[parts, "n_held_out"] = whole_numbers(types["n_held_out"][whole] * shares)
        types.loc[parts, "consensus"] *= Agreement(within, sizes).by_category
        for k in (measured := np.unique(gaps[:, 0]).astype(int)):
            _fill_in_evidence(types, k, gaps[gaps[:, 0] == k], bar)
        # A type that was nearest to the whole is nearest to the part that it lies closest to.
        for k in np.setdiff1d(np.flatnonzero(types["nearest"] == whole), measured):
            if len(theirs := gaps[gaps[:, 1] == k]):
                types.loc[k, "nearest"] = int(theirs[theirs[:, 2].argmin(), 0])
        gaps = np.vstack([self.gaps[~np.isin(self.gaps[:, 0], measured)], gaps])
        return Tables(types, whole_numbers(matrix), gaps)

    def added(
        self, rows: pd.DataFrame, agreement: np.ndarray, gaps: np.ndarray, bar: float
    ) -> "Tables":
        """With new `rows`, whose `gaps` and `agreement` [types, types] were measured in a query."""
        n_old, old = len(self.types), self.types.assign(markers=self.types.get("markers", ""))
        types = pd.concat([old, rows.assign(supported=True)], ignore_index=True)
        for k, nearest in enumerate(rows["nearest"], n_old):
            _fill_in_evidence(types, k, gaps[gaps[:, 0] == k], bar)
            if types["nearest"][k] < 0:
                types.loc[k, "nearest"] = nearest
        matrix = agreement.astype(int)
        matrix[:n_old, :n_old] = self.matrix
        return Tables(types, matrix, np.vstack([self.gaps, gaps]))

    def results(
        self, old: Mapping[str, Any], names: list[str], subtypes: Subtypes, leaves: Leaves
    ) -> tuple[dict[str, Any], Leaves]:
        """The `old` results with these tables, and the `leaves`, with types by falling size."""
        sizes = np.bincount(leaves.types, leaves.sizes).astype(int)
        order = np.argsort(-sizes, kind="stable")
        leaves = leaves._replace(types=np.argsort(order)[leaves.types])
        named = self._replace(types=self.types.assign(type=names, n_cells=sizes))
        types, _, gaps = named._renumbered(order, np.argsort(order))
        chief, matrix = _chief_leaves(leaves), self.matrix[np.ix_(order, order)]
        _restore(types, leaves, leaves.roots[chief])
        types["nearest"] = [[*types["type"], ""][k] for k in types["nearest"]]
        summary = old["summary"] | {
            "n_types": len(types),
            "n_classes": int(types["class"].nunique()),
            "n_subtypes": len(leaves.types),
            "consensus": Agreement(matrix, sizes).overall,
            "n_supported": int(types["supported"].sum()),
        }
        tree = _tree(subtypes, leaves, chief)
        tables = {"types": types, "tree": tree, "consensus_matrix": matrix, "gaps": gaps}
        return {**old, "summary": summary, **tables}, leaves

    def _renumbered(self, rows: np.ndarray, to_new: np.ndarray) -> "Tables":
        types, gaps = self.types.iloc[rows].reset_index(drop=True), self.gaps.copy()
        gaps[:, :2] = to_new[gaps[:, :2].astype(int)]
        return Tables(
            types.assign(nearest=np.append(to_new, -1)[types["nearest"]]), self.matrix, gaps
        )


def with_branches(
    tree: np.ndarray, classes: np.ndarray, distances: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    """The tree and the types' classes, with new types at `distances` [new, old and new].

    Each joins the branch that it is closest to on average, and the old types keep their distances.
    """
    names, heights = list(map(str, classes)), np.zeros((distances.shape[1],) * 2)
    if len(tree):
        heights[: len(names), : len(names)] = squareform(hierarchy.cophenet(tree))
    for k, own in enumerate(distances, len(names)):
        nearest = own[:k].argmin()
        height = own[:k][heights[nearest, :k] <= own[nearest]].mean()
        heights[k, :k] = heights[:k, k] = np.maximum(height, heights[nearest, :k])
        names.append(names[nearest] if height <= CLASS_DISTANCE else str(max(map(int, names)) + 1))
    return hierarchy.linkage(squareform(heights, checks=False), "average"), names


def failed_tests(types: pd.DataFrame, gaps: np.ndarray, bar: float) -> np.ndarray:
    """[types] the first test that each failed, or nothing for one that is supported."""

    def has(weakness: str) -> np.ndarray:
        return np.isin(np.arange(len(types)), gaps[gaps[:, 4] == WEAKNESSES[weakness], 0])

    cases = [types["supported"], types["consensus"] < bar, has("markers") & ~has("valley")]
    return np.select(cases, ["", "consensus", "markers"], "valley")


def fitted_classes(leaves: Leaves) -> list[str]:
    """[types] the number of each one's class."""
    return leaves.fitted["class"][leaves.roots[_chief_leaves(leaves)]].tolist()


def whole_numbers(values: np.ndarray) -> np.ndarray:
    """Rounded so that the total, and every value that is whole already, stays the same."""
    return np.diff(np.floor(np.cumsum(values) + 0.499), prepend=0).astype(int).reshape(values.shape)


def _disputed(matrix: np.ndarray) -> np.ndarray:
    return matrix.sum(0) + matrix.sum(1) - 2 * np.diag(matrix)


def _fill_in_evidence(types: pd.DataFrame, k: int, gaps: np.ndarray, bar: float) -> None:
    """Fill in the evidence for a type from its gaps. Its nearest is the least separated."""
    nearest, *gap = gaps[gaps[:, 2].argmin(), 1:4] if len(gaps) else (-1, np.nan, np.nan)
    types.loc[k, "nearest"], types.loc[k, ["separation", "valley"]] = int(nearest), gap
    types.loc[k, "supported"] = bool(
        (gaps[:, 4] == WEAKNESSES[""]).all() and not types["consensus"][k] < bar
    )


def _restore(types: pd.DataFrame, leaves: Leaves, roots: np.ndarray) -> None:
    """Class and flag follow each type's chief root. One that is as fitted has the fit's verdict."""
    as_fitted = np.array(
        [np.array_equal(leaves.types == k, leaves.roots == root) for k, root in enumerate(roots)]
    )
    for name in ("class", "flag"):
        types[name] = leaves.fitted[name][roots].tolist()
    joined = np.bincount(leaves.types, leaves.roots != roots[leaves.types]) > 0
    types["confined_to"] = np.where(joined, "", leaves.fitted["confined_to"][roots]).tolist()
    for name in ("supported", "consensus", "n_held_out"):
        types[name] = np.where(as_fitted, leaves.fitted[name][roots], types[name])


def _chief_leaves(leaves: Leaves) -> np.ndarray:
    """[types] the largest leaf of the fitted type that gives each most of its cells."""
    table = pd.DataFrame({"type": leaves.types, "root": leaves.roots, "size": leaves.sizes})
    table["member"] = table.groupby(["type", "root"])["size"].transform("sum")
    table = table.sort_values(["type", "member", "size"], ascending=[True, False, False])
    return table.drop_duplicates("type").index.to_numpy()


def _tree(subtypes: Subtypes, leaves: Leaves, chief: np.ndarray) -> np.ndarray:
    """The fit's tree over the `chief` leaves. A division is half as high as the fork above."""
    if len(chief) < 2:
        return np.empty((0, 4))
    tree, roots, at = leaves.fitted_tree, leaves.roots[chief], chief.copy()
    fitted = squareform(hierarchy.cophenet(tree)) if len(tree) else np.zeros((1, 1))
    heights = list((fitted + np.diag(np.full(len(fitted), np.inf))).min(1).clip(0, CLASS_DISTANCE))
    forks, distances = [], fitted[np.ix_(roots, roots)]
    for parent in subtypes.parents:
        heights[parent] /= 2
        heights.append(heights[parent])
        forks.append((parent, len(heights) - 1, heights[parent]))
    for old, new, height in reversed(forks):
        distances[np.ix_(at == old, at == new)] = distances[np.ix_(at == new, at == old)] = height
        at[at == new] = old
    return hierarchy.linkage(squareform(distances, checks=False), "average")

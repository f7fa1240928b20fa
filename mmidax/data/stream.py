"""An endless shuffled stream of cells."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from mmidax.data.counts import Counts
from mmidax.errors import InputError


class ShuffledRows:
    """Every eligible cell once an epoch, in an order that depends only on `seed` and `share`.

    With `share=(index, count)` this process owns every `count`-th cell.
    """

    def __init__(
        self,
        matrices: Mapping[str, Counts],
        eligible: np.ndarray,
        seed: int,
        share: tuple[int, int] = (0, 1),
    ) -> None:
        index, count = share
        cells = np.flatnonzero(eligible)
        if len(cells) < count:
            raise InputError(f"{len(cells)} usable cells are too few for {count} process(es).")

        @lru_cache(2)
        def order(epoch: int) -> np.ndarray:
            return np.random.default_rng([seed, *share, epoch]).permutation(cells[index::count])

        self._matrices, self._order = dict(matrices), order

    def read(self, position: int, n: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The rows and the values of the `n` cells from any `position` on."""
        length = len(cells := self._order(0))
        epochs, places = np.divmod(position + np.arange(n), length)
        rows = np.empty(n, cells.dtype)
        for epoch in np.unique(epochs).tolist():
            rows[epochs == epoch] = self._order(epoch)[places[epochs == epoch]]
        rising, back = np.unique(rows, return_inverse=True)
        return rows, {name: counts.dense(rising)[back] for name, counts in self._matrices.items()}

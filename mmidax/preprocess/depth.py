"""What sampling alone does to a gene's logs, in a cell that is deeper or shallower than usual."""

from functools import cache

import numpy as np

_LOG_DEPTHS = np.linspace(-3, 3, 49)
_LOG_MEANS = np.linspace(-7, 7, 281)


def depth_bins(relative_depths: np.ndarray) -> np.ndarray:
    """[cells] rows of the `sampling_moments`."""
    return _nearest(_LOG_DEPTHS, np.log(relative_depths))


def noise_variance(bins: np.ndarray, means: np.ndarray) -> np.ndarray:
    """[genes] the variance that sampling gives to logs of these `means`, in cells of these bins."""
    typical_means, variances = _typical_moments(bins)
    return np.interp(means, typical_means, variances)


def depth_trend(bins: np.ndarray, means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[genes] `levels` and `offsets`: a cell's expected log is `table[bin, levels] + offsets`.

    The table is the first of the `sampling_moments`, and `means` are those of the cells in `bins`.
    """
    typical = _typical_moments(bins)[0]
    levels = _nearest(np.maximum.accumulate(typical), means)
    return levels, (means - typical[levels]).astype(np.float32)


def _typical_moments(bins: np.ndarray) -> list[np.ndarray]:
    shares = np.bincount(bins, minlength=len(_LOG_DEPTHS)) / len(bins)
    return [shares @ table for table in sampling_moments()]


def _nearest(grid: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.rint(np.interp(values, grid, np.arange(len(grid)))).astype(np.int32)


@cache
def sampling_moments() -> tuple[np.ndarray, np.ndarray]:
    """[relative depth, mean count] the mean and variance of the logs, for negative binomials."""
    shape, counts = 10.0, np.arange(1, 200)[:, None]
    levels, moments = np.exp(_LOG_MEANS), []
    for depth in np.exp(_LOG_DEPTHS):
        rate = np.minimum(levels * depth, 40)  # Above this, depth no longer matters.
        ratios = (counts - 1 + shape) / counts * rate / (rate + shape)
        mass = (shape / (rate + shape)) ** shape * np.cumprod(ratios, axis=0)
        logs = np.log1p(counts * levels / rate)
        moments.append([(mass * logs).sum(0), (mass * logs**2).sum(0)])
    means, squares = np.array(moments, np.float32).transpose(1, 0, 2)
    return means, squares - means**2

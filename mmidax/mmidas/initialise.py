"""An untrained network for the data at hand, with its decoder set from the start's types."""

from collections.abc import Mapping
from dataclasses import replace

import jax
import numpy as np

from mmidax.cluster.discriminant import deal_genes, fit_discriminant, within_covariance
from mmidax.data.groups import group_means, group_sizes, to_groups
from mmidax.data.scale import Scale
from mmidax.errors import InputError
from mmidax.mmidas import objective
from mmidax.mmidas.first_weights import from_types
from mmidax.mmidas.network import Network, Variables, standardised_cells
from mmidax.mmidas.objective import Modality
from mmidax.mmidas.parts import BUILT_IN, Parts
from mmidax.mmidas.settings import OPEN_CATEGORIES, Settings
from mmidax.mmidas.training_set import TrainingSet
from mmidax.nn.arm import with_markers
from mmidax.nn.layers import Tree
from mmidax.nn.likelihoods import LIKELIHOODS, Gaussian, Likelihood
from mmidax.nn.normalise import LOG_TOTAL, Normaliser, log_normalised
from mmidax.preprocess.batch_shifts import batch_shifts, log_ratios
from mmidax.preprocess.pca import type_axes
from mmidax.preprocess.sampling import thinned

_MILLION = 1e6
_CELLS_FOR_MOMENTS = 10_000


def choose_likelihood(settings: Settings, scale: Scale, is_first: bool = True) -> Likelihood:
    name = settings.likelihood if is_first else "auto"
    if name == "auto":
        name = "nb" if scale == "counts" else "gaussian"
    if name != "gaussian" and scale != "counts":
        raise InputError(
            f"The {name} likelihood needs counts, but the values are on the {scale} scale. "
            "Use --likelihood gaussian, or choose counts with --layer."
        )
    if settings.as_published and scale in ("counts", "log") and name != "nb":
        return LIKELIHOODS[f"paper-{name}"]
    return LIKELIHOODS[name]


def build_modalities(
    settings: Settings,
    shapes: Mapping[str, tuple[Scale, int]],
    n_categories: int,
    n_batches: int = 0,
    parts: Parts = BUILT_IN,
) -> dict[str, Modality]:
    """From each modality's scale and number of features."""
    modalities: dict[str, Modality] = {}
    for name, (scale, n_features) in shapes.items():
        architecture = settings.other_architecture if modalities else settings.architecture
        likelihood = choose_likelihood(settings, scale, is_first=not modalities)
        own = BUILT_IN if modalities else parts
        # Modalities are independent evidence already, and a deeper encoder is there to be used.
        direct = settings.start.enabled and len(shapes) == 1
        direct &= own.encoder is None and not architecture.encoder_layers
        architecture = replace(
            architecture, categories=n_categories, own_genes=architecture.own_genes and direct
        )
        modalities[name] = Modality(
            architecture,
            settings.arms,
            n_features,
            own.likelihood or likelihood,
            own.encoder,
            n_batches,
            own.decoder,
        )
    return modalities


def build_network(
    training_set: TrainingSet, settings: Settings, parts: Parts = BUILT_IN
) -> Network:
    """The simplex has a vertex for each of the start's types, or `max_types` without a start."""
    sample, labels = training_set.sample, training_set.start.labels
    n_categories = settings.n_types or settings.max_types or OPEN_CATEGORIES
    if settings.start.enabled:
        n_categories = int(max(labels.max(), training_set.given.max())) + 1
    shapes = {name: (m.scale, m.shape[1]) for name, m in training_set.data.items()}
    modalities = build_modalities(settings, shapes, n_categories, training_set.n_batches, parts)
    params, statistics = jax.device_get(objective.init(jax.random.key(settings.seed), modalities))
    normalisers, shifts, axes = {}, {}, {}
    for name, modality in modalities.items():
        values, used = sample.values[name], _trained(training_set, name)
        some = thinned(used, _CELLS_FOR_MOMENTS)
        normalisers[name] = _normaliser(values[some], labels[some], shapes[name][0], settings)
        effects = None
        if sample.batches is not None:
            known = values[used], labels[used], sample.batches[used], training_set.n_batches
            shifts[name] = batch_shifts(normalisers[name](known[0]), *known[1:])
            gaussian = isinstance(modality.likelihood, Gaussian)
            effects = shifts[name] if gaussian else log_ratios(*known)
        batches = None if sample.batches is None else sample.batches[used]
        known_cells = normalisers[name], values[used], labels[used], batches, effects
        params[name] = from_types(params[name], modality, *known_cells)
        architecture = modality.architecture
        linear = modality.encoder is None and not architecture.encoder_layers
        if architecture.own_genes or (linear and modality.arm.has_programmes):
            x = standardised_cells(values, normalisers[name], shifts.get(name), sample.batches)
            typed = np.where(sample.present[name], labels * settings.start.enabled, -1)
            axes[name] = type_axes(x, typed, architecture.embedding)
        if architecture.own_genes:
            seen = np.where(~training_set.hidden & (labels >= 0)[:, None], labels[:, None], -1)
            params[name], statistics[name] = _with_markers(
                params[name], statistics[name], x, seen.T, training_set
            )
    active = np.ones(n_categories, bool)
    return Network(modalities, Variables(params, statistics, normalisers, active, shifts, axes))


def _with_markers(
    params: Tree, statistics: Tree, x: np.ndarray, labels: np.ndarray, training_set: TrainingSet
) -> tuple[Tree, Tree]:
    """Each arm begins as the discriminant of its own genes, in its own `labels` [arms, cells]."""
    everyone, n_categories = training_set.start.labels, params["markers"]["bias"].shape[1]
    means = group_means(x, everyone, n_categories)
    covariance, arm_genes = within_covariance(x, everyone, means), deal_genes(means, len(labels))
    kernels, biases = [], []
    for genes, seen in zip(arm_genes, labels, strict=True):
        means, sizes = group_means(x, seen, n_categories), group_sizes(seen, n_categories)
        kernel, bias = fit_discriminant(means[:, genes], sizes, covariance[np.ix_(genes, genes)])
        drawn = np.log(np.maximum(sizes, 1)) * (1 - training_set.balance(np.arange(n_categories)))
        kernels.append(kernel)
        biases.append(bias + drawn)
    return with_markers(params, statistics, arm_genes, kernels, np.array(biases))


def feature_spread(training_set: TrainingSet, name: str) -> np.ndarray:
    """[features] the standard deviation over cells, after log-normalising counts."""
    used = _trained(training_set, name)
    values = training_set.sample.values[name][thinned(used, _CELLS_FOR_MOMENTS)]
    x = log_normalised(values, LOG_TOTAL if training_set.data[name].scale == "counts" else None)
    known = np.ma.masked_invalid(x) if np.isnan(x).any() else x
    return np.ma.filled(known.std(0), 0).astype(np.float32)


def _trained(training_set: TrainingSet, name: str) -> np.ndarray:
    return np.flatnonzero(training_set.sample.present[name] & ~training_set.start.held_out)


def _normaliser(
    values: np.ndarray, labels: np.ndarray, scale: Scale, settings: Settings
) -> Normaliser:
    """Centred, with unit variance within types, which is what the Gaussian likelihood assumes."""
    if settings.as_published and scale in ("counts", "log"):
        return Normaliser(total=_MILLION if scale == "counts" else None)
    total = float(np.clip(np.median(values.sum(1)), 1, 2e4)) if scale == "counts" else None
    x = log_normalised(values, total)
    measured = ~np.isnan(x)
    centre = np.nansum(x, axis=0, dtype=float) / np.maximum(measured.sum(0), 1)
    x = np.where(measured, x - centre.astype(np.float32), 0)
    unit = x.std(0) if scale == "units" else np.ones(x.shape[1], np.float32)
    unit[unit == 0] = 1
    within = sum(
        (x[rows] / unit).var(0).mean() * len(rows) for rows in to_groups(labels + 1)
    ) / len(x)
    spread = unit * (np.sqrt(within) or 1)
    return Normaliser(centre.astype(np.float32), spread.astype(np.float32), total)

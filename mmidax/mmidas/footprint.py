"""A lower bound on the memory of a fit."""

from collections.abc import Sequence

import jax

from mmidax.mmidas.settings import Settings

_FLOAT = 4


def needed_bytes(
    settings: Settings, shapes: Sequence[tuple[int, ...]], n_batches: int
) -> dict[str, float]:
    """By the settings that each part grows with, for modalities of `shapes` (cells, features)."""
    categories = settings.n_types or (1 if settings.start.enabled else settings.max_types)
    cells = settings.training.batch_size / jax.device_count()
    sample = weights = activations = 0.0
    for i, (n_cells, n_features) in enumerate(shapes):
        a = settings.other_architecture if i else settings.architecture
        genes, layers = min(n_features, settings.n_genes), a.encoder_layers + a.decoder_layers
        wide = (a.hidden if a.encoder_layers else a.embedding) + n_batches + a.profiles * categories
        wide += a.hidden if a.decoder_layers else 0
        narrow = max(layers - 2, 0) * a.hidden**2 + (a.embedding + a.hidden) * (
            categories + a.state
        )
        sample += min(n_cells, settings.training.sample_size) * genes
        weights += settings.arms * (genes * wide + narrow)
        activations += settings.arms * cells * (3 * genes + layers * a.hidden + categories)
    pairs = (settings.arms * len(shapes)) ** 2 * cells * categories
    return {
        "training.sample_size or n_genes": _FLOAT * sample,
        # With their gradient and Adam's two moments.
        "the architecture's sizes, max_types, arms or n_genes": 4 * _FLOAT * weights,
        "training.batch_size or arms": _FLOAT * (activations + pairs),
    }

"""The parts of a fit that a user may swap for code of their own."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax

from mmidax.errors import InputError
from mmidax.mmidas.objective import Augmenter, Distance, ExtraLoss, Modality, StatePrior, init
from mmidax.nn.layers import Tree
from mmidax.nn.likelihoods import LIKELIHOODS, Likelihood


class Parts(NamedTuple):
    """As the keywords of `mmidas.algorithm`. The first three are the first modality's."""

    encoder: nn.Module | None = None
    decoder: nn.Module | None = None
    likelihood: Likelihood | None = None
    augmenter: Augmenter | None = None
    distance: Distance | None = None
    extra_loss: ExtraLoss | None = None
    optimiser: optax.GradientTransformation | None = None
    state_prior: StatePrior | None = None

    @classmethod
    def of_model(cls, modality: Modality) -> "Parts":
        """Those that a trained modality cannot run without."""
        own = None if modality.likelihood in LIKELIHOODS.values() else modality.likelihood
        return cls(modality.encoder, modality.decoder, own)

    def given(self) -> dict[str, Any]:
        return {name: part for name, part in self._asdict().items() if part is not None}

    def names(self) -> dict[str, str]:
        """All that is recorded of them: the name of each one's function or class."""
        return {k: getattr(x, "__name__", type(x).__name__) for k, x in self.given().items()}

    def check(self) -> None:
        """Refuse what would otherwise fail only once training begins."""
        for name, part in self.given().items():
            if name in ("encoder", "decoder"):
                wanted = "an instance of a Flax Linen module, with hashable fields"
                usable = isinstance(part, nn.Module) and _can_be_hashed(part)
            elif name == "likelihood":
                wanted = "a name, or a hashable object with n_outputs, init, log_prob and mean"
                usable = all(hasattr(part, x) for x in ("n_outputs", "init", "log_prob", "mean"))
                usable &= _can_be_hashed(part) and not isinstance(part, type)
            elif name == "optimiser":
                wanted = "an Optax optimiser, such as optax.adam(1e-3)"
                usable = hasattr(part, "update")
            else:
                wanted, usable = "a function", callable(part)
            if not usable:
                raise InputError(f"The {name} must be {wanted}, not {part!r}.")


BUILT_IN = Parts()


def require_parts(saved: dict[str, str], modalities: Mapping[str, Modality], params: Tree) -> None:
    """Refuse modalities that lack the parts named in a saved model, or do not fit its weights."""
    given = Parts.of_model(next(iter(modalities.values()))).names()
    if given != saved:
        call = "".join(f", {keyword}={name}(...)" for keyword, name in saved.items())
        raise InputError(
            f"This model was fitted with {'its own' if saved else 'no other'} "
            f"{' and '.join(saved or given)}, and code is not saved. "
            f"Open it in Python with mmidax.load(folder{call})."
        )
    if given:
        expected, _ = jax.eval_shape(lambda: init(jax.random.key(0), modalities))
        if _shapes(expected) != _shapes(params):
            raise InputError(
                f"The saved weights do not fit this {' and '.join(given)}. "
                "Give the layers and sizes that the model was fitted with."
            )


def _shapes(params: Tree) -> Tree:
    """Apart from the markers', which depend on how the genes were dealt."""
    return jax.tree.map(np.shape, {name: own | {"markers": {}} for name, own in params.items()})


def _can_be_hashed(part: Hashable) -> bool:
    try:
        hash(part)
    except TypeError:
        return False
    return True

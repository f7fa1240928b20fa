"""Brings a saved model of format 1 or 2 up to today's. Nothing else knows those formats.

A model of format 1 that was saved again has format 2 and still lacks what format 1 did. So each
step asks what is missing, and not which format it is.
"""

from typing import Any

import numpy as np

from mmidax.cluster.criterion import Criterion
from mmidax.cluster.tree import branches, count_classes, type_tree
from mmidax.confidence.type_model import TYPE_FACTORS, TypeModel
from mmidax.data.scale import Scale, is_expression
from mmidax.nn.layers import Tree
from mmidax.nn.normalise import Normaliser

_UNTESTED = -1
_CLASS_DISTANCE = 0.8
"""What the classes of format 1 have always been cut at."""


def migrate(description: dict[str, Any], arrays: Tree) -> None:
    """In place. The model gives the types, states and confidence that it gave."""
    if description["format"] > 2:
        return
    is_mmidas = description["kind"] == "mmidas"
    for space in description["modalities"].values() if is_mmidas else [description["space"]]:
        # Format 1 took any positive fractions for logs, and its model may have learnt them so.
        unmarked = space["scale"] == "log" and not space.get("log_total")
        space.setdefault("prefer", "X" if unmarked or space.get("given_scale") else "unscaled")
    if not is_mmidas:
        return
    for table in ("architecture", "other_architecture"):
        description["settings"][table].setdefault("own_genes", False)
        description["settings"][table]["programmes"] = 0
    variables, means = arrays["variables"], next(iter(arrays["type_means"].values()))
    none = {"parents": np.zeros(0, int), "kernel": means[:0], "bias": np.zeros(0, "f4")}
    subtypes = arrays.setdefault("subtypes", none)
    subtypes["cuts"] = np.zeros(len(subtypes["parents"]), bool)
    variables |= {"axes": variables.get("axes", {}), "effects": {}}
    variables["confidence"] = _confidence(description, arrays)
    _complete_tables(description, arrays)
    _give_each_type_the_shared_axes(variables, arrays.get("edits"))


def _confidence(description: dict[str, Any], arrays: Tree) -> Tree:
    """Format 2 kept the types' means twice, and again within its factors. Format 1 has only one."""
    variables, types, scorers = arrays["variables"], {}, {}
    old = variables.pop("screening", {"screens": {}, "calibrations": {}})
    for name, space in description["modalities"].items():
        normaliser = Normaliser(**variables["normalisers"][name])
        model = model_from_means(arrays["type_means"][name], normaliser, space["scale"])
        if screen := old["screens"].get(name):
            own, factors = screen.pop("reference"), old["factors"][name]
            means, noise, own["between"] = (own.pop(key) for key in ("means", "noise", "telling"))
            states = factors["loadings"].T[min(TYPE_FACTORS, *means.shape) :]
            model = TypeModel(means, states, noise, factors["abundance"], factors["detection"])
            scorers[name] = {"discriminants": own, "baseline": screen.pop("usual"), **screen}
        types[name] = model._asdict()
    return {"types": types, "scorers": scorers, "calibrations": old["calibrations"]}


def model_from_means(means: np.ndarray, normaliser: Normaliser, scale: Scale) -> TypeModel:
    """What the types' means alone allow: filling in absent genes, but no novelty or calibration."""
    ones, logs = np.ones(means.shape[1], "f4"), means * normaliser.spread + normaliser.centre
    abundance = np.expm1(logs.clip(0)).mean(0) if is_expression(scale) else ones
    return TypeModel(means, means[:0], ones, abundance, 0 * ones)


def _complete_tables(description: dict[str, Any], arrays: Tree) -> None:
    """Format 1 has no classes or flags, no verdict, and only each type's gap to its nearest."""
    types, findings = description["tables"]["types"], arrays["findings"]
    if "class" not in types:
        means = arrays["type_means"][next(iter(description["modalities"]))]
        n_classes = count_classes(type_tree(means), _CLASS_DISTANCE)
        types["class"] = branches(findings["tree"], n_classes, np.array(types["n_cells"]))
        types["flag"] = [""] * len(types["type"])
    types.setdefault("supported", _has_clean_valley(types).tolist())
    types["confined_to"] = [""] * len(types["type"])
    if "edits" in arrays:
        fitted = arrays["edits"]["fitted"]
        fitted["confined_to"] = np.full(len(fitted["type"]), "")
        fitted.setdefault("supported", _has_clean_valley(fitted))
    columns = (types[name] for name in ("nearest", "separation", "valley", "supported"))
    gaps = [
        (k, types["type"].index(nearest), *gap)
        for k, (nearest, *gap) in enumerate(zip(*columns, strict=True))
        if nearest in types["type"]
    ]
    findings.setdefault("gaps", np.array(gaps, float).reshape(-1, 5))
    description["summary"] = {
        "n_supported": sum(types["supported"]),
        "n_classes": len(set(types["class"])),
        "n_subtypes": len(types["type"]),
    } | description["summary"]


def _has_clean_valley(types: Tree) -> np.ndarray:
    return ~(np.asarray(types["valley"], float) > Criterion.clean_valley)


def _give_each_type_the_shared_axes(variables: Tree, edits: Tree | None) -> None:
    """Their spreads were not kept, and are taken to fall evenly. No axis has been tested."""

    def rows(turn: np.ndarray, n: int) -> Tree:
        spreads = np.tile(np.geomspace(1, 0.1, len(turn), dtype="f4"), (n, 1))
        untested = np.full(spreads.shape, _UNTESTED)
        return {"turns": np.tile(turn, (n, 1, 1)), "spreads": spreads, "programmes": untested}

    shared, offsets = variables.get("state_axes", {}), {} if edits is None else edits.pop("offsets")
    variables["state_axes"], joined = {}, {}
    for name, params in variables["params"].items():
        same = np.eye(params["state_mean"]["bias"].shape[-1], dtype="f4")
        variables["state_axes"][name] = rows(shared.get(name, same), len(variables["active"]))
        if name in offsets:
            joined[name] = rows(same, len(offsets[name])) | {"offsets": offsets[name]}
    if edits is not None:
        edits["states"] = joined

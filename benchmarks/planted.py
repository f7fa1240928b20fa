"""Simulated counts, where the types, the gradient and a donor's score are known."""

from dataclasses import replace
from typing import Any

import anndata
import numpy as np
from harness import Results, arguments, linear_r2, scores, unlabelled
from sklearn.metrics import roc_auc_score

import mmidax as mx
from mmidax.data.simulate import plan_simulation


def hundred_types(seed: int) -> dict[str, Any]:
    counts, obs = unlabelled(mx.simulate(20_000, 1000, 100, seed=seed))
    model = mx.fit(counts, seed=seed)
    cells = model.predict(counts)
    return scores(obs["cell_type"], cells.obs["mmidax_type"]) | {
        "state R2": linear_r2(cells.obsm["X_mmidax_state"], obs["gradient"]),
        "consensus": model.summary["consensus"],
        "seconds": model.summary["seconds"],
    }


def gradient(seed: int) -> dict[str, Any]:
    counts, obs = unlabelled(mx.simulate(3000, 1000, 1, seed=seed))
    model = mx.fit(counts, seed=seed)
    states = model.predict(counts).obsm["X_mmidax_state"]
    return {"types": len(model.type_names), "state R2": linear_r2(states, obs["gradient"])}


def forced(seed: int) -> dict[str, Any]:
    """Four types asked of one population, with no structure and with a gradient."""
    plan, row = plan_simulation(3000, 1000, 1, seed=seed), {}
    flat = replace(plan, gradient_effect=0 * plan.gradient_effect)
    for name, counts in (("noise", flat.counts()), ("gradient", plan.counts())):
        model = mx.fit(anndata.AnnData(counts), n_types=4, seed=seed)
        row[f"consensus on {name}"] = model.summary["consensus"]
        row[f"supported on {name}"] = model.summary["n_supported"]
    return row


def analyses(seed: int) -> dict[str, Any]:
    """Each of 20 donors has a score, and its cells lie around that point of the gradient."""
    simulated, rng = mx.simulate(3000, 1000, 5, seed=seed), np.random.default_rng(seed)
    counts, obs = unlabelled(simulated)
    model = mx.fit(counts, seed=seed)
    cells = model.predict(counts)

    table = mx.analysis.traversal(cells, model, source=counts)
    planted = (simulated.var["gradient_effect"] != 0)[table["feature"]].to_numpy()
    by_type = table.assign(planted=planted).groupby("type", observed=True)
    aurocs = {name: roc_auc_score(rows["planted"], rows["variation"]) for name, rows in by_type}
    by_cell = cells.obs["mmidax_type"].astype(str).map(aurocs)

    position = obs["gradient"].to_numpy() + rng.normal(0, 0.5, len(obs))
    donor = position.argsort().argsort() * 20 // len(obs)
    cells.obs["donor"], cells.obs["score"] = donor.astype(str), donor / 19
    cells.obs["shuffled"] = rng.permutation(20)[donor] / 19
    r2 = {
        f"{key} R2": mx.analysis.state_against_metadata(cells, key)["score"].mean()
        for key in ("score", "shuffled")
    }
    return {"AUROC by type": np.mean([*aurocs.values()]), "AUROC by cell": by_cell.mean(), **r2}


CASES = {case.__name__: case for case in (hundred_types, gradient, forced, analyses)}


def main() -> None:
    parser = arguments(__doc__, data=False)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    for name in options.cases:
        results = Results()
        for seed in range(options.seeds):
            results.add(case=name, seed=seed, **CASES[name](seed))
        results.show("case")


if __name__ == "__main__":
    main()

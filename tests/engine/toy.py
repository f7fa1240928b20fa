"""A small model with batch statistics and per-cell noise, and a program that fits it."""

import argparse
import logging
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils

from mmidax import engine
from mmidax.batch import AXIS, Batch, View
from mmidax.run.saved import pack

DATA = np.random.default_rng(0).normal(1, 2, (64, 6)).astype(np.float32)
CONTEXT = {"weight": 1.0}


@dataclass(frozen=True)
class Fed:
    batch_size: int = 16

    def feed(self, first_step, n_steps, slots):
        steps = range(first_step, first_step + n_steps)
        rows = [np.random.default_rng(s).integers(len(DATA), size=self.batch_size) for s in steps]
        rows = np.array(rows)[:, slots]
        return {"values": DATA[rows], "rows": rows}

    def draw(self, context, fed, slots, key):
        return as_batch(fed["values"], fed["rows"], slots)


@dataclass(frozen=True)
class CellArrays:
    batch_size: int = 16

    def feed(self, first_step, n_steps, slots):
        return None

    def draw(self, context, fed, slots, key):
        rows = jax.random.randint(key, (self.batch_size,), 0, len(DATA))[slots]
        return as_batch(context["data"][rows], rows, slots)


def as_batch(values, rows, slots):
    return Batch({"x": View(values, jnp.ones((len(rows), 1), bool))}, rows, slots)


def global_mean(x):
    return jax.lax.pmean(x.mean(0), AXIS)


def loss(params, statistics, batch, context, key, mean=global_mean):
    x, weights = batch.views["x"].values, params["model"]
    noise = jax.vmap(lambda slot: jax.random.normal(jax.random.fold_in(key, slot), (3,)))
    hidden = jnp.tanh(x @ weights["encoder"]) + 0.1 * noise(batch.slots)
    centre = mean(hidden)
    hidden = (hidden - centre) / jnp.sqrt(mean((hidden - centre) ** 2))
    error = mean(((hidden @ weights["decoder"] - x) ** 2).sum(1))
    # A term that involves no cells must not be counted once for each device.
    penalty = (weights["encoder"] ** 2).sum()
    statistics = {"centre": 0.9 * statistics["centre"] + 0.1 * centre}
    return context["weight"] * error + penalty, (statistics, {"error": error})


TASKS = [engine.Task("model", loss, optax.adam(0.02))]


def start(tasks=TASKS):
    rng = np.random.default_rng(1)
    shapes = {"encoder": (6, 3), "decoder": (3, 6)}
    weights = {k: rng.normal(0, 0.3, shape).astype(np.float32) for k, shape in shapes.items()}
    statistics = {"centre": np.zeros(3, np.float32)}
    return engine.init_state({"model": weights}, statistics, tasks, jax.random.key(2))


def fit(folder, devices, after_round=lambda step: None, always_save=True):
    """Six rounds of seven steps, resumed from `folder` if it has a checkpoint."""
    trainer = engine.Trainer(TASKS, Fed(), devices, steps_per_dispatch=3)
    with engine.Checkpoints(folder, "toy") as checkpoints:
        state = checkpoints.restore(start()) if checkpoints.latest() else start()
        first_step = int(state.step)
        while int(state.step) < 42:
            state, _ = trainer.run(state, CONTEXT, 7)
            after_round(int(state.step))
            if checkpoints.due() or always_save:
                checkpoints.save(state, {}, {"step": int(state.step)})
    return {"params": devices.to_host(state.params), "first_step": first_step}


def die_before_next_rename():
    """Be killed with a checkpoint written but not yet given its final name."""

    def hook(event, arguments):
        if event == "os.rename" and os.fspath(arguments[1]).rpartition("/")[2].isdecimal():
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("--fault", choices=["kill", "kill-while-saving", "terminate"])
    parser.add_argument("--coordinator")
    parser.add_argument("--index", type=int, default=0)
    args = parser.parse_args()
    logging.basicConfig()
    if args.coordinator:
        engine.start_distributed(args.coordinator, 2, args.index)
    devices = engine.Devices.use()

    def fault(step):
        if step == 21 and args.fault == "kill-while-saving":
            die_before_next_rename()
        elif step == 21 and args.fault:
            os.kill(os.getpid(), signal.SIGKILL if args.fault == "kill" else signal.SIGTERM)

    result = fit(f"{args.folder}/checkpoints", devices, fault, args.fault != "terminate")
    result["message"] = devices.broadcast({"data": DATA.astype(float)} if args.index == 0 else None)
    Path(args.folder, f"gpus{args.index}").write_text(jax.config.values["jax_cuda_visible_devices"])
    Path(args.folder, f"result{args.index}.npz").write_bytes(pack(result))
    multihost_utils.sync_global_devices("written")


if __name__ == "__main__":
    main()

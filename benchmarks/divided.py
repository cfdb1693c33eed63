"""Optimizers that divide their work under pmap, beside the same ones repeated on each device."""

import functools

import jax
import numpy as np
import optax

import haiku_aux as hka
from benchmarks import models, timing
from haiku_aux.distributed import replicate

DEVICES = 4
MODELS = ["8 blocks of 256", "8 stacked of 256", "resnet50"]
OPTIMIZERS = {
    "Muon": lambda aux, **axis: hka.optim.muon(
        aux, 0.02, readout=hka.where(path=("head/*", "*/logits/*")).optional(), **axis
    ),
    "AdamW, 50 settings": lambda aux, **axis: hka.optim.per_parameter(
        aux, lambda info: models.adamw_setting(info.order % 50), **axis
    ),
}


def nbytes(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def optimizer_step(tx, state, grads):
    params, moments = state
    updates, moments = tx.update(jax.lax.pmean(grads, "i"), moments, params)
    return optax.apply_updates(params, updates), moments


def training_step(tx, model, state, model_state, x):
    loss = lambda params: (model.apply(params, model_state, None, x)[0] ** 2).mean()
    return optimizer_step(tx, state, jax.grad(loss)(state[0]))


def compare(name, optimizer):
    devices = jax.devices() if jax.device_count() >= DEVICES else jax.devices("cpu")
    devices = devices[:DEVICES]
    model, x = models.haiku(name), models.example(name)
    aux = hka.describe(model, x)
    params, model_state = hka.fast_init(model, jax.random.key(0), x)
    grads = jax.tree.map(lambda p: np.random.default_rng(0).normal(size=p.shape), params)
    grads, model_state, x = replicate((grads, model_state, x), devices)
    txs = {"repeated": optimizer(aux), "divided": optimizer(aux, axis_name="i")}
    states = {
        n: lambda tx=tx: replicate((params, tx.init(params)), devices) for n, tx in txs.items()
    }
    sizes = {n: nbytes(state()[1]) for n, state in states.items()}

    def run(step, *args):
        compiling, steps = {}, {}
        for n, tx in txs.items():
            state = states[n]()
            parallel = jax.pmap(step(tx), "i", devices=devices, donate_argnums=0)
            jax.clear_caches()
            compiled, compiling[n] = timing.timed(
                lambda p=parallel, s=state: p.lower(s, *args).compile()
            )
            steps[n] = timing.stepping(compiled, state, *args)
        return compiling, timing.warm(steps, rounds=3 if name == "resnet50" else 9)

    compiling, alone = run(lambda tx: functools.partial(optimizer_step, tx), grads)
    whole_compiling, whole = run(
        lambda tx: functools.partial(training_step, tx, model), model_state, x
    )
    return {
        **timing.shown(alone),
        "speed-up": timing.speedup(alone, "divided"),
        "whole step": timing.speedup(whole, "divided"),
        "state": f"{sizes['divided'] / sizes['repeated']:.2f}",
        "compile": f"{compiling['divided'] / compiling['repeated']:.2f}x",
        "compile, whole step": f"{whole_compiling['divided'] / whole_compiling['repeated']:.2f}x",
        "updates": f"{nbytes(params) / 1e6:.0f} MB",
    }


def tables():
    for title, optimizer in OPTIMIZERS.items():
        rows = [{"model": name, **compare(name, optimizer)} for name in MODELS]
        yield f"{title}, on {DEVICES} devices", rows

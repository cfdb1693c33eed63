"""Pre-trains on Python's reference manual, then fine-tunes on the source of `argparse`."""

import argparse
import inspect
from pydoc_data.topics import topics

import haiku as hk
import jax
import numpy as np
import optax
from char_model import Block, batches, forward

import haiku_aux as hka

model = hka.wrap(hk.without_apply_rng(hk.transform(forward)))


def train(params, tx, data):
    @jax.jit
    def step(params, moments, batch):
        loss, grads = jax.value_and_grad(model.apply)(params, batch)
        updates, moments = tx.update(grads, moments, params)
        return optax.apply_updates(params, updates), moments, loss

    moments = tx.init(params)
    for count, batch in enumerate(data, 1):
        params, moments, loss = step(params, moments, batch)
        if count % 100 == 0:
            print(f"  step {count}  loss {loss:.3f}", flush=True)
    return params


prose, code = batches("\n".join(topics.values()), 400), inspect.getsource(argparse)
cut = len(code) * 9 // 10
held_out = batches(code[cut:], 1, size=256)[0]

params, aux = hka.split(hka.fast_init(model, jax.random.key(0), prose[0]))
decay = hka.mask(aux, hka.where(role="weight"))
print("Pre-training")
params = train(params, optax.adamw(5e-3, weight_decay=0.1, mask=decay), prose)

frozen = hka.where(role="embedding")
by_depth = hka.optim.layerwise_decay(aux, 0.7, blocks=Block)
adamw = optax.adamw(2e-3, weight_decay=0.1, mask=decay)
tx = hka.optim.freeze(optax.chain(optax.clip_by_global_norm(1.0), adamw, by_depth), aux, frozen)
print("Fine-tuning")
tuned = train(params, tx, batches(code[:cut], 200))

# Read each rate back from the optimizer, and each change from the parameters.
ones = optax.tree.ones_like(params)
rates = hka.optim.freeze(optax.chain(optax.scale(2e-3), by_depth), aux, frozen)
rates = rates.update(ones, rates.init(ones))[0]
by_layer = lambda info, x: x.reshape(*info.stack_shape, -1)[..., 0].reshape(-1)
rates = jax.tree.map(lambda i, x: " ".join(f"{abs(r):.2g}" for r in by_layer(i, x)), aux, rates)
moved = jax.tree.map(lambda new, old: float(np.abs(new - old).max()), tuned, params)
print("", hka.summary(aux, frozen=frozen, decay=decay, rate=rates, moved=moved), "", sep="\n")
evaluate = jax.jit(model.apply)
print(
    f"Held-out loss: {evaluate(params, held_out):.3f} before, {evaluate(tuned, held_out):.3f} after"
)

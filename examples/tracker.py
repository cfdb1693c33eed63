"""Keeps statistics of each parameter's gradient as aux, in a pmapped train state."""

import dataclasses
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

import haiku_aux as hka

jax.config.update("jax_num_cpu_devices", 4)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tracker:
    owner: str = dataclasses.field(metadata={"static": True})
    # What changes must be an array from the start. A Python number would be static.
    steps: jax.Array
    total: jax.Array
    peak: jax.Array

    def observe(self, grad):
        norm = jnp.linalg.norm(grad)
        return Tracker(self.owner, self.steps + 1, self.total + norm, jnp.maximum(self.peak, norm))

    def report(self):
        mean = self.total / self.steps
        return f"{self.owner}: {self.steps} steps, gradient norm {mean:.3f}, peak {self.peak:.3f}"


class TrainState(NamedTuple):
    params: Any
    moments: Any
    aux: Any


def forward(x):
    with hka.attach(lambda ctx: Tracker(ctx.full_name, jnp.int32(0), jnp.zeros(()), jnp.zeros(()))):
        return hk.nets.MLP([32, 1])(x)


model, tx = hk.without_apply_rng(hk.transform(forward)), optax.adam(0.01)


def step(state, x):
    loss = lambda params: jnp.mean((model.apply(params, x) - jnp.sin(3 * x)) ** 2)
    grads = jax.lax.pmean(jax.grad(loss)(state.params), "batch")
    updates, moments = tx.update(grads, state.moments)
    # With the gradients first, `tree.map` stops at each whole Tracker.
    aux = jax.tree.map(lambda grad, tracker: tracker.observe(grad), grads, hka.unpack(state.aux))
    return TrainState(optax.apply_updates(state.params, updates), moments, hka.pack(aux))


batches = np.random.default_rng(0).uniform(-1, 1, (100, jax.local_device_count(), 16, 1))
params, aux = hka.split(model.init(jax.random.key(0), jnp.ones((1, 1))))
state = hka.distributed.replicate(TrainState(params, tx.init(params), hka.pack(aux)))
step = jax.pmap(step, "batch")
for x in batches:
    state = jax.block_until_ready(step(state, x))

for trackers in hka.unpack(hka.distributed.unreplicate(state.aux)).values():
    for tracker in trackers.values():
        print(tracker.report())

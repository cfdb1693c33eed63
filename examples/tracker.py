"""Keeps statistics of each layer's gradient as aux, in a pmapped train state."""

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
    info: hka.Info
    # What changes must be an array from the start. In a stack, it has one value for each layer.
    steps: jax.Array
    total: jax.Array

    def observe(self, norm):
        return Tracker(self.info, self.steps + 1, self.total + norm)


class TrainState(NamedTuple):
    params: Any
    moments: Any
    aux: Any


def forward(x):
    x = hk.Linear(32, name="first")(x)
    x = hk.layer_stack(3, name="stack")(lambda x: jnp.tanh(hk.Linear(32, False)(x)))(x)
    return hk.Linear(1, False, name="head")(x)


model = hka.wrap(
    hk.without_apply_rng(hk.transform(forward)),
    lambda ctx: Tracker(hka.infer(ctx), jnp.int32(0), jnp.zeros(())),
)
tx = optax.adam(0.01)


def step(state, x):
    loss = lambda params: jnp.mean((model.apply(params, x) - jnp.sin(3 * x)) ** 2)
    grads = jax.lax.pmean(jax.grad(loss)(state.params), "batch")
    updates, moments = tx.update(grads, state.moments)
    aux = hka.unpack(state.aux)
    # With the norms first, `tree.map` stops at each whole Tracker.
    aux = jax.tree.map(lambda norm, tracker: tracker.observe(norm), hka.norms(grads, aux), aux)
    return TrainState(optax.apply_updates(state.params, updates), moments, hka.pack(aux))


batches = np.random.default_rng(0).uniform(-1, 1, (100, jax.local_device_count(), 16, 1))
params, aux = hka.split(model.init(jax.random.key(0), jnp.ones((1, 1))))
state = hka.distributed.replicate(TrainState(params, tx.init(params), hka.pack(aux)))
step = jax.pmap(step, "batch")
for x in batches:
    state = jax.block_until_ready(step(state, x))

aux = hka.unpack(hka.distributed.unreplicate(state.aux))
column = lambda function: jax.tree.map(lambda _, tracker: function(tracker), params, aux)
print(
    hka.summary(
        column(lambda tracker: tracker.info),
        seen=column(lambda tracker: f"{tracker.steps.max()} steps"),
        mean_gradient_norm=column(lambda tracker: tracker.total / tracker.steps),
    )
)

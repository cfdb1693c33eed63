"""Trains one unedited transformer on one device, by FSDP, and on a mesh of two axes."""

from pydoc_data.topics import topics

import haiku as hk
import jax
import numpy as np
import optax
from char_model import batches, forward
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import haiku_aux as hka
from haiku_aux import distributed

jax.config.update("jax_num_cpu_devices", 8)
devices = jax.devices("cpu")

model = hka.wrap(hk.without_apply_rng(hk.transform(forward)))
data = batches("\n".join(topics.values()), 20)
aux = hka.describe(model, data[0])
tx = optax.adamw(3e-3, mask=hka.mask(aux, hka.where(role="weight")))


def init():
    params, _ = hka.split(model.init(jax.random.key(0), data[0]))
    return params, tx.init(params)


def step(state, batch):
    params, moments = state
    loss, grads = jax.value_and_grad(model.apply)(params, batch)
    updates, moments = tx.update(grads, moments, params)
    return (optax.apply_updates(params, updates), moments), loss


def train(step, state):
    for batch in data:
        state, loss = jax.block_until_ready(step(state, batch))
    return state, loss


def report(name, state, loss):
    leaves = jax.tree.leaves(state)
    share = sum(x.addressable_shards[0].data.nbytes for x in leaves) / sum(x.nbytes for x in leaves)
    print(f"{name:14} loss {loss:.4f}  one device holds {share:.0%}", flush=True)


def sharded(mesh, placed):
    """`init` and `step`, with the parameters placed so and the moments beside them."""
    both = (placed, distributed.optimizer_shardings(tx, aux, placed))
    rows = NamedSharding(mesh, PartitionSpec("data"))
    return (
        jax.jit(init, out_shardings=both),
        jax.jit(step, in_shardings=(both, rows), out_shardings=(both, None)),
    )


report("one device", *train(jax.jit(step), jax.jit(init)()))

mesh = Mesh(devices, "data")
create, advance = sharded(mesh, distributed.fsdp(aux, mesh, "data"))
report("FSDP", *train(advance, create()))

mesh = Mesh(np.reshape(devices, (2, 4)), ("data", "model"))
rules = {"heads": "model", "out": "model", "vocab": "model"}
create, advance = sharded(mesh, distributed.shardings(aux, mesh, rules))
report("data by model", *train(advance, create()))

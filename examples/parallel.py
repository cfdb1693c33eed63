"""Trains with Muon under pmap: repeated on each device, divided, and resumed on fewer devices."""

import pathlib
import statistics
import tempfile
import time
from pydoc_data.topics import topics
from typing import NamedTuple

import haiku as hk
import jax
import optax
import orbax.checkpoint as ocp
from char_model import batches, forward

import haiku_aux as hka
from haiku_aux import distributed

jax.config.update("jax_num_cpu_devices", 4)
devices = jax.devices("cpu")

model = hka.wrap(hk.without_apply_rng(hk.transform(forward)))
data = batches("\n".join(topics.values()), 20, size=4)
params, aux = hka.split(hka.fast_init(model, jax.random.key(0), data[0]))


def optimizer(axis_name=None):
    head = hka.where(path="head/*")
    return hka.optim.muon(aux, 0.02, readout=head, adam_learning_rate=3e-3, axis_name=axis_name)


class Run(NamedTuple):
    halfway: object  # The whole train state.
    milliseconds: float
    megabytes: float


def train(name, tx, state, data, devices):
    """Nothing in here knows whether the optimizer is divided."""

    def step(state, batch):
        params, moments = state
        loss, grads = jax.lax.pmean(jax.value_and_grad(model.apply)(params, batch), "batch")
        updates, moments = tx.update(grads, moments, params)
        return (optax.apply_updates(params, updates), moments), loss

    step = jax.pmap(step, "batch", devices=devices)
    state, seconds = distributed.replicate(state, devices), []
    for count, batch in enumerate(data.reshape(len(data), len(devices), -1, data.shape[-1]), 1):
        start = time.perf_counter()
        state, loss = jax.block_until_ready(step(state, batch))
        seconds.append(time.perf_counter() - start)
        if count == len(data) // 2:
            halfway = distributed.unreplicate(state)

    milliseconds = statistics.median(seconds) * 1000
    megabytes = sum(x.nbytes for x in jax.tree.leaves(state[1])) / len(devices) / 1e6
    print(
        f"{name:8} on {len(devices)} devices: loss {distributed.unreplicate(loss):.4f}, "
        f"a step takes {milliseconds:.0f} ms, "
        f"each device holds {megabytes:.2f} MB of optimizer state",
        flush=True,
    )
    return Run(halfway, milliseconds, megabytes)


repeated, divided = optimizer(), optimizer(axis_name="batch")
before = train("repeated", repeated, (params, repeated.init(params)), data, devices)
start = params, divided.init(params)
after = train("divided", divided, start, data, devices)
print(
    f"Dividing saves {1 - after.megabytes / before.megabytes:.0%} of that memory, "
    f"and {1 - after.milliseconds / before.milliseconds:.0%} of the time."
)

with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(pathlib.Path(folder, "halfway"), after.halfway)
    checkpointer.wait_until_finished()
    saved = checkpointer.restore(pathlib.Path(folder, "halfway"), start)
train("resumed", divided, saved, data[len(data) // 2 :], devices[:2])

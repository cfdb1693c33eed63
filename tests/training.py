"""One training job, on one device or under `pmap`. As a script, one of two processes."""

import json
import sys

import haiku as hk
import jax
import numpy as np
import optax

import haiku_aux as hka
from haiku_aux import distributed, optim, where

X = np.random.default_rng(0).normal(size=(16, 8)).astype(np.float32)
HEAD = where(path="head/*")
RULES = [optax.adamw, optax.lamb, optax.adafactor, optax.contrib.schedule_free_sgd]
OPTIMIZERS = {
    "per_parameter": lambda aux: optim.per_parameter(
        aux, lambda i: optax.lamb(0.1 / (1 + i.order))
    ),
    "scale_by": lambda aux: optax.chain(
        optax.adam(0.01), optim.scale_by(aux, lambda i: lambda t: 1 / (1 + t))
    ),
    "freeze": lambda aux: optim.freeze(optax.adamw(0.01), aux, HEAD),
    "layerwise_decay": lambda aux: optax.chain(optax.adam(0.01), optim.layerwise_decay(aux, 0.5)),
    "muon": lambda aux, **axis: optim.muon(aux, 0.02, readout=HEAD, **axis),
}
# Under `pmap`, these are given its axis.
DIVIDED = {
    "divided_muon": OPTIMIZERS["muon"],
    "divided_rules": lambda aux, **axis: optim.per_parameter(
        aux, lambda info: RULES[info.order % len(RULES)](0.01), **axis
    ),
}
OPTIMIZERS |= DIVIDED
IN_TWO_PROCESSES = ["freeze", *DIVIDED]


def forward(x):
    x = hk.layer_stack(2)(lambda x: jax.nn.tanh(hk.Linear(32)(x)))(hk.Linear(32)(x))
    return hk.Linear(8, name="head")(x)


MODEL = hka.wrap(hk.without_apply_rng(hk.transform(forward)))


def step_of(tx, axis=None):
    def step(state, x):
        params, opt_state, packed = state
        loss, grads = jax.value_and_grad(lambda p: ((MODEL.apply(p, x) - x) ** 2).mean())(params)
        if axis:
            loss, grads = jax.lax.pmean((loss, grads), axis)
        updates, opt_state = tx.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state, packed), loss

    return step


def train(name, parallel):
    params, aux = hka.split(MODEL.init(jax.random.key(0), X))
    tx = OPTIMIZERS[name](aux, **{"axis_name": "i"} if parallel and name in DIVIDED else {})
    state, step, x = (params, tx.init(params), hka.pack(aux)), jax.jit(step_of(tx)), X
    if parallel:
        state, step = (
            distributed.replicate(state),
            jax.pmap(step_of(tx, "i"), "i", donate_argnums=0),
        )
        x = X.reshape(jax.process_count(), jax.local_device_count(), -1, 8)[jax.process_index()]
    losses = []
    for count in range(4):
        if parallel and count == 2:
            state = distributed.replicate(distributed.unreplicate(state))
        state, loss = step(state, x)
        losses.append(float(distributed.unreplicate(loss) if parallel else loss))
    params, _, packed = distributed.unreplicate(state) if parallel else state
    assert hka.unpack(packed) == aux
    return [*losses, float(optax.tree.norm(params))]


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{sys.argv[1]}"
    jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)
    result = json.dumps({name: train(name, parallel=True) for name in IN_TWO_PROCESSES})
    with open(sys.argv[3], "w") as file:
        file.write(result)

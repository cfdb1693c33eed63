"""Trains a classifier under pmap on four devices, with a learning rate for each parameter."""

from typing import NamedTuple

import haiku as hk
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import haiku_aux as hka

DEVICES, BATCH, EPOCHS = 4, 128, 30
jax.config.update("jax_num_cpu_devices", DEVICES)
devices = jax.devices() if jax.device_count() >= DEVICES else jax.devices("cpu")
devices = devices[:DEVICES]


def forward(x):
    x = jax.nn.relu(hk.Conv2D(16, 3)(x.reshape(-1, 8, 8, 1)))
    x = hk.LayerNorm(-1, True, True)(hk.Linear(128)(hk.Flatten()(x)))
    return hk.Linear(10, name="head")(jax.nn.relu(x))


class Aux(NamedTuple):
    info: hka.Info
    rate: float


def annotate(ctx):
    """Runs while each parameter is created. A weight with more inputs takes smaller steps."""
    info = hka.infer(ctx)
    return Aux(info, rate=0.1 / info.fan_in**0.5 if info.fan_in else 0.01)


images, labels = load_digits(return_X_y=True)
x, test_x, y, test_y = train_test_split(
    images.astype(np.float32) / 16, labels, test_size=0.25, random_state=0
)

model = hka.wrap(hk.without_apply_rng(hk.transform(forward)), annotate)
params, aux = hka.split(hka.fast_init(model, jax.random.key(0), x[:1]))

decay = hka.mask(aux, hka.where(role="weight"))
print(hka.summary(aux, decay=decay), end="\n\n")

schedule = optax.cosine_decay_schedule(1.0, EPOCHS * (len(x) // BATCH))
tx = optax.chain(
    optax.adamw(schedule, weight_decay=0.05, mask=decay),
    hka.optim.scale_by(aux, lambda own: own.rate),
)


def step(state, x, y):
    params, moments = state

    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y).mean()

    value, grads = jax.lax.pmean(jax.value_and_grad(loss)(params), "batch")
    updates, moments = tx.update(grads, moments, params)
    return (optax.apply_updates(params, updates), moments), value


step = jax.pmap(step, "batch", devices=devices)
predict = jax.jit(lambda params, x: model.apply(params, x).argmax(-1))
state = hka.distributed.replicate((params, tx.init(params)), devices)
rng = np.random.default_rng(0)
for epoch in range(1, EPOCHS + 1):
    order = rng.permutation(len(x))[: len(x) // BATCH * BATCH]
    for rows in order.reshape(-1, DEVICES, BATCH // DEVICES):
        state, loss = jax.block_until_ready(step(state, x[rows], y[rows]))
    if epoch % 5 == 0:
        params, loss = hka.distributed.unreplicate((state[0], loss))
        accuracy = np.mean(predict(params, test_x) == test_y)
        print(f"epoch {epoch:2}  loss {loss:.4f}  held-out accuracy {accuracy:.1%}", flush=True)

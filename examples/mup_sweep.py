"""Sweeps Adam's learning rate on scikit-learn's digits at three widths, with and without muP.

Usage: python examples/mup_sweep.py [figure.png]
"""

import sys

import haiku as hk
import jax
import numpy as np
import optax
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import haiku_aux as hka

WIDTHS, POWERS, SEEDS, STEPS, BATCH = (64, 256, 1024), np.arange(-12, -1), 3, 40, 64

images, labels = load_digits(return_X_y=True)
images = (images.astype(np.float32) - 8) / 8


def mlp(width):
    def forward(x):
        x = hk.nets.MLP([width] * 3, activate_final=True)(x)
        return hk.Linear(10, name="head")(x)

    return hk.without_apply_rng(hk.transform(forward))


def sweep(model, optimizer):
    """The loss on all the data after a short run, for each learning rate."""

    def loss(params, rows):
        logits = model.apply(params, jax.numpy.asarray(images)[rows])
        targets = jax.numpy.asarray(labels)[rows]
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    @jax.jit
    def run(rate, seed):
        init_key, data_key = jax.random.split(jax.random.key(seed))
        params, aux = hka.split(model.init(init_key, images[:1]))
        tx = optimizer(aux, rate)

        def step(state, rows):
            updates, moments = tx.update(jax.grad(loss)(state[0], rows), state[1])
            return (optax.apply_updates(state[0], updates), moments), None

        rows = jax.random.randint(data_key, (STEPS, BATCH), 0, len(images))
        (params, _), _ = jax.lax.scan(step, (params, tx.init(params)), rows)
        return loss(params, slice(None))

    return [np.mean([run(2.0**power, seed) for seed in range(SEEDS)]) for power in POWERS]


base = hka.describe(mlp(WIDTHS[0]), images[:1])
setups = {
    "plain": (hka.wrap, lambda aux, rate: optax.adam(rate)),
    "muP": (lambda model: hka.mup.wrap(model, base, hka.where(path="head/*")), hka.mup.adam),
}
figure = Figure(figsize=(8, 3.2), layout="constrained")
panels = figure.subplots(1, 2, sharey=True)
for panel, (name, (wrap, optimizer)) in zip(panels, setups.items()):
    for width in WIDTHS:
        losses = sweep(wrap(mlp(width)), optimizer)
        best = np.nanargmin(losses)
        print(
            f"{name:5}  width {width:4}  best rate 2^{POWERS[best]}  loss {losses[best]:.3f}",
            flush=True,
        )
        (line,) = panel.semilogy(POWERS, losses, label=f"width {width}")
        panel.plot(POWERS[best], losses[best], "o", color=line.get_color())
    panel.set(title=name, xlabel="log2 of the learning rate")
panels[0].set(ylabel=f"loss after {STEPS} steps", ylim=(None, 4))
panels[1].legend()
figure.savefig(path := sys.argv[1] if len(sys.argv) > 1 else "mup_sweep.png", dpi=110)
print(f"Wrote {path}")

"""Our optimizers beside the best that one can write with Optax alone."""

import functools

import haiku as hk
import jax
import jax.numpy as jnp
import optax

import haiku_aux as hka
from benchmarks import models, timing


def by_hand(factors):
    return optax.stateless(lambda updates, _: jax.tree.map(lambda u, f: u * f, updates, factors))


def pairs(aux):
    """Each job, done by us and by its rival."""
    adamw, setting = optax.adamw(1e-3), lambda info: info.order % 50
    tuned = models.adamw_setting
    rate = lambda info: 1 / (1 + setting(info))
    modules = list(
        dict.fromkeys(i.module for i in sorted(jax.tree.leaves(aux), key=lambda i: i.order))
    )
    decay = jax.tree.map(lambda info: 0.99 ** modules[::-1].index(info.module), aux)
    frozen = lambda info: info.order < len(jax.tree.leaves(aux)) // 2
    labels = jax.tree.map(setting, aux)
    return {
        "per_parameter": (
            hka.optim.per_parameter(aux, lambda info: tuned(setting(info))),
            optax.partition({i: tuned(i) for i in set(jax.tree.leaves(labels))}, labels),
        ),
        "scale_by": (
            optax.chain(adamw, hka.optim.scale_by(aux, rate)),
            optax.chain(adamw, by_hand(jax.tree.map(rate, aux))),
        ),
        "layerwise_decay": (
            optax.chain(adamw, hka.optim.layerwise_decay(aux, 0.99)),
            optax.chain(adamw, by_hand(decay)),
        ),
        "freeze": (
            hka.optim.freeze(adamw, aux, frozen),
            optax.partition({False: adamw, True: optax.set_to_zero()}, jax.tree.map(frozen, aux)),
        ),
    }


def compare(aux):
    grads = jax.tree.map(lambda info: jnp.ones(info.shape), aux)

    compiled = {}

    def compile_time(tx):
        @jax.jit(donate_argnums=0)
        def step(state, grads):
            updates, moments = tx.update(grads, state[1], state[0])
            return optax.apply_updates(state[0], updates), moments

        jax.clear_caches()
        state = grads, jax.eval_shape(tx.init, grads)
        return timing.seconds(lambda: compiled.update({tx: step.lower(state, grads).compile()}))

    def step_time(tx):
        # Each round gets new buffers, so that no rival keeps a lucky place in memory.
        advance = timing.stepping(
            compiled[tx], jax.tree.map(jnp.copy, (grads, tx.init(grads))), grads
        )
        return timing.warm({"step": advance}, rounds=3, calls=3)["step"]

    for job, txs in pairs(aux).items():
        named = dict(zip(("ours", "rival"), txs))
        first = timing.medians({n: functools.partial(compile_time, t) for n, t in named.items()}, 3)
        times = timing.medians({n: functools.partial(step_time, t) for n, t in named.items()}, 21)
        ours, rival = (compiled[tx].cost_analysis()["bytes accessed"] for tx in txs)
        yield {
            "job": job,
            **timing.shown(times),
            "step speed-up": timing.speedup(times, "ours"),
            "bytes moved": f"{ours / rival:.3f}x",
            **{f"compile, {name}": value for name, value in timing.shown(first).items()},
            "compile speed-up": timing.speedup(first, "ours"),
        }


def tables():
    deep = hka.describe(models.haiku("24 blocks"), models.example("24 blocks"))
    yield "AdamW on 24 blocks of width 128, with 50 settings", list(compare(deep))
    wide = hk.transform(lambda x: hk.nets.MLP([2048] * 4, with_bias=False)(x))
    yield "AdamW on four matrices of 2048 x 2048", list(compare(hka.describe(wide, jnp.ones(2048))))

"""A LoRA step with AdamW, beside merging, hand-written layers and quax."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import quax
from quax.examples.lora import LoraArray

import haiku_aux as hka
from benchmarks import models, timing

RANK = 8
# Blocks, width, tokens, and whether the blocks are stacked.
SIZES = [(6, 768, 32, False), (6, 768, 32, True), (6, 768, 256, False), (2, 64, 32, False)]


def add_factors_by_hand(next_method, args, kwargs, context):
    """Makes each `hk.Linear` compute `x @ W + x @ A @ B`."""
    y = next_method(*args, **kwargs)
    if context.orig_class is not hk.Linear or context.method_name != "__call__":
        return y
    (x,) = args
    with hk.name_scope("lora"):
        a = hk.get_parameter("a", (x.shape[-1], RANK), init=jnp.ones)
        b = hk.get_parameter("b", (RANK, y.shape[-1]), init=jnp.zeros)
    return y + x @ a @ b


def rivals(depth, stacked, x):
    """For each: what it trains, what is frozen, and a function of those and the input."""

    def forward(x):
        block = lambda x: models.Block()(x)
        return (hk.layer_stack(depth)(block) if stacked else hk.Sequential([block] * depth))(x)

    def forward_by_hand(x):
        with hk.intercept_methods(add_factors_by_hand):
            return forward(x)

    key = jax.random.key(0)
    model, by_hand = (hk.without_apply_rng(hk.transform(f)) for f in (forward, forward_by_hand))
    params, aux = hka.split(hka.fast_init(hka.wrap(model), key, x))
    tuned = hka.finetune(model, aux, lora=hka.where(role="weight"), rank=RANK)
    trainable, _ = hka.split(tuned.init(key, params))

    is_factor = lambda module, name, value: name in "ab" and module.endswith("lora")
    parts = hk.data_structures.partition(is_factor, hka.fast_init(by_hand, key, x))

    def with_quax(trainable, params, x):
        adapted = jax.tree.map(lambda x: x, params)
        for module, factors in trainable.items():
            weight = LoraArray(params[module]["w"], rank=RANK, key=key)
            leaves = params[module]["w"], factors["w_lora_a"], factors["w_lora_b"]
            adapted[module]["w"] = jax.tree.structure(weight).unflatten(leaves)
        return quax.quaxify(model.apply)(adapted, x)

    return {
        "finetune": (trainable, params, tuned.apply),
        "merged": (trainable, params, lambda t, p, x: model.apply(tuned.merge(t, p), x)),
        "by hand": (*parts, lambda t, p, x: by_hand.apply(hk.data_structures.merge(t, p), x)),
        "quax": (trainable, params, with_quax),
    }


def compare(depth, width, tokens, stacked):
    x = jnp.asarray(np.random.default_rng(0).normal(size=(1, tokens, width)), jnp.float32)
    tx = optax.adamw(1e-4)
    steps, temporary = {}, {}
    for name, (trainable, frozen, apply) in rivals(depth, stacked, x).items():

        def step(state, frozen, x, apply=apply):
            trainable, moments = state
            grads = jax.grad(lambda t: (apply(t, frozen, x) ** 2).mean())(trainable)
            updates, moments = tx.update(grads, moments, trainable)
            return optax.apply_updates(trainable, updates), moments

        state = jax.tree.map(jnp.copy, (trainable, tx.init(trainable)))
        compiled = jax.jit(step, donate_argnums=0).lower(state, frozen, x).compile()
        temporary[name] = compiled.memory_analysis().temp_size_in_bytes
        steps[name] = timing.stepping(compiled, state, frozen, x)
    times = timing.warm(steps, rounds=21, calls=20 if width < 100 else 1)
    return {
        "model": f"{depth} {'stacked' if stacked else 'blocks'} of {width}, {tokens} tokens",
        **timing.shown(times),
        "speed-up over merged": timing.speedup(times, "finetune", ["merged"]),
        "cost over by hand": timing.overhead(times, "finetune", "by hand"),
        "memory over merged": f"{temporary['finetune'] / temporary['merged']:.2f}",
    }


def tables():
    yield f"LoRA of rank {RANK} on every matrix", [compare(*size) for size in SIZES]

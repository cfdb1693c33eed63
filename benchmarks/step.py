"""What aux costs in the training step."""

import re

import jax
import jax.numpy as jnp
from flax import linen

import haiku_aux as hka
from benchmarks import models, timing


def program(model, params, state, x):
    grad = jax.grad(lambda params, state, x: model.apply(params, state, None, x)[0].mean())
    return re.sub(r"loc\(.*", "", jax.jit(grad).lower(params, state, x).as_text())


def same_program(name):
    model, x = models.haiku(name), models.example(name)
    args = (*jax.eval_shape(model.init, jax.random.key(0), x), x)
    return {"model": name, "same program": program(model, *args) == program(hka.wrap(model), *args)}


def call(name, transform):
    """A step that does next to no work, so that passing its arguments is all that is timed."""
    aux = hka.describe(models.haiku(name), models.example(name))
    params = jax.tree.map(lambda _: jnp.zeros(1), aux)
    if transform is jax.pmap:
        params = hka.distributed.replicate(params)
    states = {
        "no aux": (params,),
        "pack(aux)": (params, hka.pack(aux)),
        "Linen boxes": (
            jax.tree.map(lambda p, info: linen.Partitioned(p, info.axes), params, aux),
        ),
    }
    step = transform(lambda state: state, donate_argnums=0)

    def stepper(state):
        return timing.stepping(step, step(jax.tree.map(jnp.copy, state)))

    count = len(jax.tree.leaves(params))
    times = timing.warm({n: stepper(s) for n, s in states.items()}, rounds=31, calls=4000 // count)
    return {
        "call": f"{transform.__name__}, {count} arrays",
        **timing.shown(times),
        "pack cost": timing.overhead(times, "pack(aux)", "no aux"),
        "speed-up over Linen": timing.speedup(times, "pack(aux)", ["Linen boxes"]),
    }


def tables():
    names = ["mlp", "resnet50", "24 blocks", "24 stacked"]
    yield "The gradient of wrapped and plain apply, as lowered", [same_program(n) for n in names]
    yield (
        "A call that takes and returns the train state",
        [call(n, t) for t in (jax.jit, jax.pmap) for n in ("mlp", "24 blocks")],
    )

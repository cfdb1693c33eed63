"""Metadata with no parameter allocated."""

import sys

import haiku as hk
import jax
from flax import linen, nnx

import haiku_aux as hka
from benchmarks import flax_models, models, timing


def rivals(name):
    model, x, key = models.haiku(name), models.example(name), jax.random.key(0)
    # A new function each time, or `eval_shape` would answer from its cache.
    linen_shapes = lambda: jax.eval_shape(lambda: flax_models.Linen(name).init(key, x))
    return {
        "describe": lambda: hka.describe(model, x),
        "Linen": lambda: linen.get_partition_spec(linen_shapes()),
        "NNX": lambda: nnx.get_partition_spec(
            nnx.state(nnx.eval_shape(lambda: flax_models.nnx_model(name)))
        ),
        "eval_summary": lambda: hk.experimental.eval_summary(model)(x),
    }


def from_use(name):
    model, x = models.haiku(name), models.example(name)
    unknown = lambda info: hka.Info(
        info.path, info.shape, info.dtype, info.axes, info.order, stack_shape=info.stack_shape
    )
    aux = jax.tree.map(unknown, hka.describe(model, x))
    times = timing.warm(
        {
            "abstract init": lambda: jax.eval_shape(lambda: model.init(jax.random.key(0), x)),
            "infer_from_use": lambda: hka.infer_from_use(aux, model, x),
        },
        rounds=3,
    )
    return {
        "model": name,
        **timing.shown(times),
        "ratio": f"{times['infer_from_use'] / times['abstract init']:.2f}",
    }


def tables():
    rows = []
    for name in models.NAMES:
        times = timing.cold(__name__, name, rivals(name))
        rows.append(
            {"model": name, **timing.shown(times), "speed-up": timing.speedup(times, "describe")}
        )
    yield "First description in a fresh process", rows
    yield "Reading every role from use", [from_use(name) for name in models.NAMES]


if __name__ == "__main__":
    print(timing.seconds(rivals(sys.argv[1])[sys.argv[2]]))

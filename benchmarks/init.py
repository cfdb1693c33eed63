"""From a model to params and aux."""

import sys

import jax

import haiku_aux as hka
from benchmarks import models, timing


def rivals(name):
    model, x, key = models.haiku(name), models.example(name), jax.random.key(0)
    split = lambda result: (hka.split(result[0]), result[1])
    return {
        "eager": lambda: model.init(key, x),
        "jit": lambda: jax.jit(model.init)(key, x),
        "fast_init": lambda: split(hka.fast_init(hka.wrap(model), key, x)),
        "wrap": lambda: split(hka.wrap(model).init(key, x)),
    }


def tables():
    cold = []
    for name in [*models.NAMES, "unet", "12 blocks of 768"]:
        times = timing.cold(__name__, name, ["eager", "jit", "fast_init", "wrap"])
        ratios = {
            "over eager": timing.speedup(times, "fast_init", ["eager"]),
            "over jit": timing.speedup(times, "fast_init", ["jit"]),
            "wrap cost": timing.overhead(times, "wrap", "eager"),
        }
        cold.append({"model": name, **timing.shown(times), **ratios})
    yield "First init in a fresh process", cold


if __name__ == "__main__":
    print(timing.seconds(rivals(sys.argv[1])[sys.argv[2]]))

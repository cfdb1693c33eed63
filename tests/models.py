"""Models and helpers that several test files use."""

import contextlib
import functools

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import haiku_aux as hka

KEY = jax.random.key(0)


def cases(values, quick):
    """Arguments for `parametrize`. Only `make test-all` runs those that are not in `quick`."""
    assert set(quick) <= set(values)
    return [
        pytest.param(
            *(value if isinstance(value, tuple) else [value]),
            marks=() if value in quick else pytest.mark.exhaustive,
        )
        for value in values
    ]


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def like(tree, seed=0):
    """Random arrays of the same shapes and dtypes."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: jnp.asarray(rng.normal(size=x.shape), x.dtype), tree)


def flat(tree):
    return {f"{m}/{n}": value for m, bundle in tree.items() for n, value in bundle.items()}


def ordered(aux):
    return sorted(flat(aux).values(), key=lambda info: info.order)


def describe(forward, *args, **kwargs):
    return hka.describe(hk.transform_with_state(forward), *args, **kwargs)


def build(forward, *args):
    model = hka.wrap(hk.without_apply_rng(hk.transform(forward)))
    return model, *hka.split(model.init(KEY, *args))


def assert_identical(actual, expected):
    """Same structure, dtypes, shapes and bits."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected)):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape), path
        assert a.tobytes() == b.tobytes(), path


class Unstack(hk.LayerStackTransparencyMapping):
    def __init__(self, stem="layer"):
        self.stem = stem

    def stacked_to_flat(self, stacked_module_name, scan_idx):
        return f"{self.stem}_{scan_idx}/{stacked_module_name}"

    def flat_to_stacked(self, unstacked_module_name):
        head, _, rest = unstacked_module_name.partition("/")
        stem, _, index = head.rpartition("_")
        return (rest, int(index)) if stem == self.stem else None


def transparent_stack(count, stem="layer"):
    return hk.layer_stack(count, transparent=True, transparency_map=Unstack(stem))


class Calls(hk.Module):
    """Gives the modules that a function makes the same names at each call."""

    def __call__(self, function, x):
        return function(x)


def hand_stack(count):
    """A stack made of a creator that prepends an axis and a getter that slices it."""

    def creator(next_creator, shape, dtype, init, context):
        def stacked(shape, dtype):
            return jnp.stack([init(shape[1:], dtype) for _ in range(count)])

        return next_creator((count, *shape), dtype, stacked)

    def decorate(layer):
        def body(module, x, index):
            def getter(next_getter, value, context):
                return next_getter(value[index])

            with hk.custom_creator(creator), hk.custom_getter(getter):
                return module(layer, x), None

        return lambda x: hk.scan(functools.partial(body, Calls()), x, jnp.arange(count))[0]

    return decorate


@contextlib.contextmanager
def bfloat16_compute():
    def creator(next_creator, shape, dtype, init, context):
        return next_creator(shape, jnp.float32, init)

    def getter(next_getter, value, context):
        return next_getter(value.astype(jnp.bfloat16))

    with hk.custom_creator(creator), hk.custom_getter(getter):
        yield


class Block(hk.Module):
    def __init__(self, heads=2, name=None):
        super().__init__(name=name)
        self.heads = heads

    def __call__(self, x):
        width = x.shape[-1]
        init = hk.initializers.VarianceScaling()
        h = hk.LayerNorm(-1, True, True)(x)
        x = x + hk.MultiHeadAttention(self.heads, width // self.heads, w_init=init)(h, h, h)
        h = hk.Linear(2 * width, name="up")(hk.LayerNorm(-1, True, True)(x))
        return x + hk.Linear(width, name="down")(jax.nn.gelu(h))


def transformer(width=16, depth=2, stacked=False, heads=2, vocab=24):
    def forward(tokens):
        x = hk.Embed(vocab, width)(tokens)
        if stacked:
            x = hk.layer_stack(depth, name="stack")(lambda x: Block(heads)(x))(x)
        else:
            for _ in range(depth):
                x = Block(heads)(x)
        return hk.Linear(vocab, name="head")(hk.LayerNorm(-1, True, True)(x))

    return forward


TOKENS = np.random.default_rng(0).integers(0, 24, (8, 5), dtype=np.int32)

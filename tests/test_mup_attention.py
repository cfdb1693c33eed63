"""Hand-written attention under muP must be marked, unless its heads are seen to keep their size."""

import haiku as hk
import jax
import jax.numpy as jnp
import pytest

import haiku_aux as hka
from haiku_aux import mup, where
from tests.models import TOKENS, cases

HEAD = where(path="head/*")


def heads(x, size):
    return x.reshape(*x.shape[:-1], -1, size)


def attend(q, k, v):
    return jnp.einsum("bhst,bthd->bshd", jax.nn.softmax(jnp.einsum("bshd,bthd->bhst", q, k)), v)


def projections(x, size):
    return [heads(hk.Linear(x.shape[-1], name=name)(x), size) for name in "qkv"]


def separate(x, size, mark):
    q, k, v = projections(x, size)
    return attend(mark(q), k, v)


def fused(x, size, mark):
    q, k, v = jnp.split(heads(hk.Linear(3 * x.shape[-1], name="q")(x), size), 3, -2)
    return attend(mark(q), k, v)


def normalized_rotated_and_masked(x, size, mark):
    def rotated(y):
        angles = jnp.arange(x.shape[1])[:, None, None] * 0.9 ** jnp.arange(size // 2)
        a, b = jnp.split(y, 2, -1)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

    q, k, v = projections(x, size)
    q, k = (hk.LayerNorm(-1, False, False)(y) for y in (q, k))
    scores = jnp.einsum("bshd,bthd->bhst", rotated(mark(q)), rotated(k)) / size**0.5
    scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), 30 * jnp.tanh(scores / 30), -1e9)
    weights = jax.nn.softmax(scores.astype(jnp.bfloat16)).astype(v.dtype)
    return jnp.einsum("bhst,bthd->bshd", weights, v)


def library_call(x, size, mark):
    q, k, v = projections(x, size)
    return jax.nn.dot_product_attention(mark(q), k, v, is_causal=True)


def stacked(x, size, mark):
    return hk.layer_stack(2)(hk.remat(lambda x: separate(x, size, mark).reshape(x.shape)))(x)


def one_projection(x, size, mark):
    x = jnp.tanh(hk.Linear(x.shape[-1], name="q")(x))
    return jax.nn.softmax(mark(x) @ x.mT) @ x


def with_an_axis_of_heads(x, size, mark):
    shape, init = (x.shape[-1], x.shape[-1] // size, size), hk.initializers.RandomNormal(0.1)
    q, k, v = (jnp.einsum("bsw,whd->bshd", x, hk.get_parameter(n, shape, init=init)) for n in "qkv")
    return attend(mark(q), k, v)


def of_a_fixed_size(x, size, mark):
    q, k = (hk.Linear(6)(x) for _ in range(2))
    return jax.nn.softmax(q @ k.mT) @ hk.Linear(x.shape[-1])(x)


def model(style, width, size, mark=lambda q: q):
    def forward(ids):
        x = hk.Embed(24, width)(ids)
        return hk.Linear(24, name="head")(style(x, size, mark).reshape(x.shape))

    return hk.transform(forward)


def base_of(narrow):
    return hka.infer_from_use(hka.describe(narrow, TOKENS), narrow, TOKENS)


def describe(wide, base):
    return hka.describe(mup.wrap(wide, base, HEAD), TOKENS)


STYLES = [
    separate, fused, normalized_rotated_and_masked, library_call, stacked, one_projection,
    with_an_axis_of_heads,
]  # fmt: skip


@pytest.mark.parametrize("style", cases(STYLES, quick=[fused, normalized_rotated_and_masked]))
def test_heads_that_may_grow_need_the_marker_or_the_tag(style):
    base, wide = base_of(model(style, 8, 4)), model(style, 32, 16)
    with pytest.raises(ValueError, match=r"The outputs of .*q.*mup\.query"):
        describe(wide, base)
    describe(wide, hka.retag(base, ~HEAD, mup_keep_attention=True))
    with pytest.raises(ValueError, match="mup_keep_attention"):
        describe(wide, hka.retag(base, HEAD, mup_keep_attention=True))
    describe(model(style, 32, 16, mup.query), base_of(model(style, 8, 4, mup.query)))


@pytest.mark.parametrize("style", [with_an_axis_of_heads, of_a_fixed_size])
def test_heads_that_are_seen_to_keep_their_size_need_neither(style):
    aux = describe(model(style, 32, 4), base_of(model(style, 8, 4)))
    assert aux["head"]["w"].tags["mup_in"] == 4


def test_a_marker_serves_only_its_own_attention():
    def twice(x, size, mark):
        x = separate(x, size, mup.query).reshape(x.shape)
        return separate(x, size, mark)

    with pytest.raises(ValueError, match="The outputs of q_1/w, k_1/w grow"):
        describe(model(twice, 32, 16), base_of(model(twice, 8, 4)))

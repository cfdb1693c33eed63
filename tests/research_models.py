"""Whole models, written by hand as research code is, that use none of Haiku's layers.

Names state the truth as in `styles.py`. Each model has three `Layer`s, run in order.
"""

import functools

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.styles import D, F, H, K, T, V, dense, layer_norm, p, rms, standardized


class Layer(hk.Module):
    def __call__(self, body, x):
        return body(x)


def three_layers(body, x, stacked):
    if stacked:
        return hk.layer_stack(3)(lambda x: Layer()(body, x))(x)
    return functools.reduce(lambda x, _: Layer()(body, x), range(3), x)


def causal_attention(x):
    qkv = jnp.einsum("btd,dchk->cbhtk", x, p("weight_0_123.qkv", D, 3, H, K))
    scores = jnp.where(np.tri(T, dtype=bool), qkv[0] @ qkv[1].mT / np.sqrt(K), -1e9)
    mixed = jax.nn.softmax(scores) @ qkv[2]
    return jnp.einsum("bhtk,hkd->btd", mixed, p("weight_01_2.out", H, K, D)) + p("bias.out", D)


def gpt(ids, stacked):
    def block(x):
        x += causal_attention(layer_norm(x, "1"))
        return x + dense(jax.nn.gelu(dense(layer_norm(x, "2"), F, "up")), D, "down")

    table = p("embedding_0_1.tokens", V, D)
    x = table[ids] + p("embedding_0_1.positions", 2 * T, D)[:T]
    return layer_norm(three_layers(block, x, stacked)) @ table.T


def standardized_resnet(ids, stacked):
    def conv(x, size, tag):
        w = p(f"weight_012_3.{tag}", size, size, x.shape[-1], D)
        w = standardized(w, p(f"other.gain{tag}", D))
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        return y + p(f"bias.{tag}", D)

    def block(x):
        y = conv(jax.nn.gelu(conv(jax.nn.gelu(x + p("other.shift")), 1, "a")), 3, "b")
        y *= 2 * jax.nn.sigmoid(dense(y.mean((1, 2), keepdims=True), tag="excite"))
        return x + 0.2 * p("other.skip") * y

    image = (ids[:, :, None, None] * ids[:, None, :, None]).astype(float)
    return dense(three_layers(block, conv(image, 3, "stem"), stacked).mean((1, 2)))


def mixture_of_experts(ids, stacked):
    def block(x):
        h = rms(x) * p("norm", D)
        weights, chosen = lax.top_k(jax.nn.softmax(h @ p("weight_0_1.router", D, K)), 2)
        routing = (jax.nn.one_hot(chosen, K) * weights[..., None]).sum(-2)
        gate, up = (jnp.einsum("btd,edf->btef", h, p(f"weight_1_2.{n}", K, D, F)) for n in "gu")
        y = jnp.einsum("btef,efd->bted", jax.nn.silu(gate) * up, p("weight_1_2.down", K, F, D))
        return x + (routing[..., None] * y).sum(2)

    return dense(three_layers(block, p("embedding_0_1", V, D)[ids], stacked))


def triangle_updates(ids, stacked):
    def project(x, tag, size=D):
        return x @ p(f"weight_0_1.{tag}", x.shape[-1], size)

    def block(pair):
        z = layer_norm(pair, "in")
        left, right = (project(z, n) * jax.nn.sigmoid(dense(z, D, f"gate{n}")) for n in "lr")
        update = layer_norm(jnp.einsum("bikc,bjkc->bijc", left, right), "out")
        pair += project(update, "out") * jax.nn.sigmoid(project(z, "gate"))

        q, k, v = (
            jnp.einsum("bijc,chk->bihjk", pair, p(f"weight_0_12.{n}", D, H, K)) for n in "qkv"
        )
        scores = q @ k.mT + project(pair, "pair_bias", H).transpose(0, 3, 1, 2)[:, None]
        mixed = jax.nn.softmax(scores) @ v
        return pair + jnp.einsum("bihjk,hkc->bijc", mixed, p("weight_01_2", H, K, D))

    offsets = jnp.clip(ids[:, :, None] - ids[:, None], 0, V - 1)
    return dense(three_layers(block, dense(jax.nn.one_hot(offsets, V), tag="offsets"), stacked))


RESEARCH_MODELS = {
    f.__name__: f for f in (gpt, standardized_resnet, mixture_of_experts, triangle_updates)
}

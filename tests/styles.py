"""Hand-written layers whose roles and axes are known by construction.

Each parameter's name states the truth: `weight_01_2` has fan-in axes (0, 1) and fan-out axis 2 of
one layer. `other` must stay unknown, but be known to be no weight. A `maybe_` role cannot be told
from its use, so unknown is fine too. Anything after a dot only keeps names apart.
"""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from tests.models import Calls, bfloat16_compute, hand_stack, transparent_stack

B, T, D, H, K, F, V = 2, 5, 8, 2, 4, 12, 11
STYLES = {}


def style(function):
    """Registers `function(x[B, T, D], ids[B, T])`."""
    STYLES[function.__name__] = function
    return function


def p(name, *shape):
    return hk.get_parameter(name, shape, init=hk.initializers.RandomNormal())


def dense(x, out=D, tag=""):
    return x @ p(f"weight_0_1.{tag}", x.shape[-1], out) + p(f"bias.{tag}", out)


def rms(x):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def layer_norm(x, tag=""):
    centred = x - x.mean(-1, keepdims=True)
    normed = centred / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return normed * p(f"norm.g{tag}", D) + p(f"norm.b{tag}", D)


def block(x):
    return x + dense(jax.nn.gelu(dense(layer_norm(x), F, "up")), D, "down")


@style
def in_out(x, ids):
    return dense(jax.nn.relu(dense(x, F, "a")), 1, "b")


@style
def out_in(x, ids):
    return x @ p("weight_1_0", F, D).T + p("bias", F)


@style
def weight_on_the_left(x, ids):
    return p("weight_1_0", F, D) @ x[0].T + p("bias", F, 1)


@style
def square_out_in(x, ids):
    return p("bias", 1, 1, D) + jnp.einsum("oi,bti->bto", p("weight_1_0", D, D), x)


@style
def attention(x, ids):
    q, k, v = (
        jnp.einsum("btd,dhk->bthk", x, p(f"weight_0_12.{n}", D, H, K)) + p(f"bias.{n}", H, K)
        for n in "qkv"
    )
    weights = jax.nn.softmax(jnp.einsum("bthk,bshk->bhts", q, k) / np.sqrt(K))
    y = jnp.einsum("bhts,bshk->bthk", weights, v)
    return jnp.einsum("bthk,hkd->btd", y, p("weight_01_2", H, K, D)) + p("bias.o", D)


@style
def heads_first(x, ids):
    return jnp.einsum("btd,chdk->cbthk", x, p("weight_2_013", 3, H, D, K))


@style
def flattened_kernel(x, ids):
    y = x.reshape(-1, D) @ p("weight_0_12", D, H, K).reshape(D, -1)
    return y.reshape(-1, T, H, K) + p("bias", H, K)


@style
def unflattened_kernel(x, ids):
    y = jnp.einsum("btd,dhk->bthk", x, p("weight_0_1", D, H * K).reshape(D, H, K))
    return y + p("bias", H * K).reshape(H, K)


@style
def tensordot(x, ids):
    return jnp.tensordot(x, p("weight_02_1", T, F, D), ((1, 2), (0, 2))) + p("bias", F)


@style
def fused_then_split(x, ids):
    w, b = p("weight_0_1", D, 2 * F), p("bias", 2 * F)
    return jax.nn.silu(x @ w[:, :F] + b[:F]) * (x @ w[:, F:] + b[F:])


@style
def fused_at_use(x, ids):
    return x @ jnp.concatenate([p("weight_0_1.a", D, K), p("weight_0_1.b", D, F)], 1)


@style
def token_mixing(x, ids):
    return jnp.einsum("btd,ts->bsd", x, p("weight_0_1", T, T)) + p("bias", T, 1)


@style
def equalised_rate(x, ids):
    return x @ (p("weight_0_1", D, F) / np.sqrt(D)) + 0.1 * p("bias", F)


@style
def masked(x, ids):
    return x @ (p("weight_0_1", D, D) * np.tri(D, dtype=np.float32)) + p("bias", D)


@style
def routed_experts(x, ids):
    y = jnp.einsum("etd,edf->etf", jnp.stack([x[0], x[-1]]), p("weight_1_2", B, D, F))
    return y + p("bias", B, 1, F)


@style
def low_rank_adapter(x, ids):
    return x @ p("weight_0_1", D, F) + x @ p("weight_0_1.a", D, 2) @ p("weight_0_1.b", 2, F)


@style
def convolution_channels_last(x, ids):
    numbers = ("NWC", "WIO", "NWC")
    y = lax.conv_general_dilated(
        x, p("weight_01_2", 3, D, F), (1,), "SAME", dimension_numbers=numbers
    )
    return y + p("bias", F)


@style
def convolution_channels_first(x, ids):
    return (
        lax.conv(x[..., None], p("weight_123_0", F, T, 3, 1), (1, 1), "SAME")
        + p("bias", F)[:, None, None]
    )


@style
def transposed_convolution(x, ids):
    return lax.conv_transpose(x, p("weight_02_1", 3, F, D), (2,), "SAME", transpose_kernel=True)


@style
def depthwise(x, ids):
    numbers = ("NWC", "OIW", "NWC")
    w = p("weight_12_0", D, 1, 3)
    return lax.conv_general_dilated(
        x, w, (1,), "SAME", dimension_numbers=numbers, feature_group_count=D
    )


@style
def lookups(x, ids):
    by_take = jnp.take(p("embedding_1_0", D, V), ids, axis=1)
    return p("embedding_0_1", V, D)[ids] * np.sqrt(D) + jnp.moveaxis(by_take, 0, -1)


@style
def tied_embedding(x, ids):
    table = p("embedding_0_1", V, D)
    return jnp.tanh(table[ids]) @ table.T + p("bias", V)


@style
def positions_looked_up(x, ids):
    return x + p("embedding_0_1", 2 * T, D)[jnp.arange(T)]


@style
def norm_by_division(x, ids):
    return layer_norm(x)


@style
def norm_scaled_first(x, ids):
    centred = x - x.mean(-1, keepdims=True)
    return p("norm.g", D) * centred / (x.std(-1, keepdims=True) + 1e-6) + p("norm.b", D)


@style
def norm_one_plus_g(x, ids):
    return rms(x) * (1 + p("norm", D))


@style
def norm_in_float32(x, ids):
    y = rms(x.astype(jnp.float32)).astype(jnp.bfloat16)
    return p("norm", 1, 1, D).astype(jnp.bfloat16) * y


@style
def norm_by_power(x, ids):
    return x * (jnp.mean(x**2, -1, keepdims=True) + 1e-6) ** -0.5 * p("norm", D)


@style
def norm_by_reciprocal(x, ids):
    return x * jnp.reciprocal(jnp.sqrt(jnp.square(x).mean(-1, keepdims=True))) * (p("norm", D) + 1)


@style
def norm_by_standardize(x, ids):
    return jax.nn.standardize(x) * p("norm.g", D) + p("norm.b", D)


@style
def group_norm(x, ids):
    y = jax.nn.standardize(x.reshape(-1, T, H, K), (1, 3)).reshape(x.shape)
    return y * p("norm.g", D) + p("norm.b", D)


@style
def norm_from_state(x, ids):
    mean, var = (hk.get_state(name, [D], init=jnp.ones) for name in ("mean", "var"))
    gain = p("norm.g", D) * lax.rsqrt(var + 1e-5)
    return x * gain + (p("norm.b", D) - mean * gain)


@style
def norm_then_gate(x, ids):
    return rms(x) * p("norm", D) * jax.nn.silu(dense(x))


@style
def recurrent(x, ids):
    w, u, b = p("weight_0_1.w", D, F), p("weight_0_1.u", F, F), p("bias", F)
    step = lambda h, x: (jnp.tanh(x @ w + h @ u + b), None)
    return lax.scan(step, jnp.zeros((len(x), F)), x.swapaxes(0, 1))[0]


@style
def residual_before_bias(x, ids):
    return x + x @ p("weight_0_1", D, D) + p("bias", D)


@style
def through_wrappers(x, ids):
    @jax.custom_jvp
    def apply(x, w):
        return x @ checkpoint_name(w, "w")

    apply.defjvp(lambda args, dots: (apply(*args), dots[0] @ args[1] + args[0] @ dots[1]))
    return jax.checkpoint(jax.jit(lambda x, w, b: apply(x, w) + b))(
        x, p("weight_0_1", D, F), p("bias", F)
    )


@style
def in_branches_and_loops(x, ids):
    w = p("weight_0_1.loop", D, D)
    x = lax.while_loop(lambda x: x.sum() < 1, lambda x: x @ w, x)
    return hk.cond(x.sum() > 0, dense, lambda x: dense(-x), x)


@style
def with_dropout(x, ids):
    return dense(hk.dropout(hk.next_rng_key(), 0.1, x))


@style
def in_layer_stack(x, ids):
    return hk.layer_stack(D)(lambda x: hk.remat(block)(x))(x)


@style
def in_nested_stack(x, ids):
    return hk.layer_stack(2)(lambda x: hk.layer_stack(3)(block)(x))(x)


@style
def in_transparent_stack(x, ids):
    return transparent_stack(2)(lambda x: Calls()(block, x))(x)


@style
def in_creator_stack(x, ids):
    return hand_stack(D)(block)(x)


@style
def under_bfloat16_getters(x, ids):
    with bfloat16_compute():
        return hand_stack(2)(block)(x.astype(jnp.bfloat16))


@style
def stacked_by_the_module(x, ids):
    layers = p("weight_1_2", 3, D, D), p("bias", 3, D)
    x = lax.scan(lambda x, wb: (x @ wb[0] + wb[1], None), x, layers)[0]
    w, b = p("weight_1_2.indexed", 3, D, D), p("bias.indexed", 3, D)
    return lax.fori_loop(0, 3, lambda i, x: x @ w[i] + b[i], x)


@style
def vision_stem(x, ids):
    x = x @ p("weight_0_1", D, D) + p("embedding_1_2", 1, T, D)
    return jnp.concatenate([jnp.tile(p("other.class", 1, 1, D), (len(x), 1, 1)), x], 1)


@style
def positions_after_everything(x, ids):
    x = rms(dense(x) + p("embedding_0_1.a", T, D)) * p("norm", D) + p("embedding_0_1.b", T, D)
    return x + p("embedding_0_1.c", 2 * T, D)[:T]


@style
def positions_one_step_at_a_time(x, ids):
    w, at = (
        p("weight_0_1", D, D),
        lax.dynamic_slice_in_dim(p("embedding_0_1.at", T, D), ids[0, 0], 1),
    )
    scanned = lax.scan(
        lambda c, xp: (c, xp[0] @ w + xp[1]), 0, (x.swapaxes(0, 1), p("other", T, D))
    )
    return scanned[1], x[:, :1] @ w + at, x[:, :1] @ w + p("embedding_0_1.first", T, D)[:1]


@style
def type_embeddings(x, ids):
    return dense(x) + p("other.a", D), x + p("other.b", D), layer_norm(x) + p("other.c", D)


@style
def layer_scale(x, ids):
    return x + p("other.a", D) * dense(x) + p("other.b", D) * (rms(x) * p("maybe_norm", D))


@style
def gates(x, ids):
    y = jax.nn.sigmoid(p("other.a", D)) * rms(x) + jnp.tanh(p("other.b")) * dense(x)
    return (
        y
        + p("other.c") * rms(x)
        + p("other.d", D) * x / np.sqrt(D)
        + jnp.where(x > 0, x, p("other.e", D) * x)
    )


@style
def gate_for_each_position(x, ids):
    return rms(x) * p("other", T, D)


@style
def norm_over_two_axes(x, ids):
    return jax.nn.standardize(x, (1, 2)) * p("norm.g", T, D) + p("norm.b", T, D)


@style
def norm_for_each_head(x, ids):
    return rms(x.reshape(-1, T, H, K)) * p("maybe_norm", H, K)


@style
def cosine_temperature(x, ids):
    q = x.reshape(-1, T, H, K)
    return q / jnp.linalg.norm(q, axis=-1, keepdims=True) * p("other", H, 1)


@style
def attention_bias(x, ids):
    return jax.nn.softmax(jnp.einsum("btd,bsd->bts", dense(x), x) + p("other", T, T))


@style
def learned_queries(x, ids):
    weights = jax.nn.softmax(jnp.einsum("qd,btd->bqt", p("maybe_other", 3, D), x) / np.sqrt(D))
    return weights @ x


@style
def resized_positions(x, ids):
    return x + jax.image.resize(p("maybe_embedding_0_1", 3, D), (T, D), "linear")


@style
def mixture_of_layers(x, ids):
    return jnp.einsum("l,lbtd->btd", jax.nn.softmax(p("other", 2)), jnp.stack([x, x * x]))


@style
def linear_on_one_hot(x, ids):
    return jax.nn.one_hot(ids, V) @ p("maybe_weight_0_1", V, D)


@style
def tied_autoencoder(x, ids):
    w = p("maybe_other", D, F)
    return jax.nn.relu(x @ w) @ w.T


@style
def weight_norm(x, ids):
    v = p("weight_0_1", D, F)
    return x @ (p("other", F) * v * lax.rsqrt(jnp.mean(v * v, 0))) + p("bias", F)


@style
def experts_looked_up(x, ids):
    return jnp.einsum("btd,btdf->btf", x, p("weight_1_2", V, D, F)[ids])


@style
def unused(x, ids):
    p("maybe_other", D, D)
    return x


@style
def bilinear(x, ids):
    return jnp.einsum("bti,btj,ijk->btk", x, jnp.tile(x, 2), p("weight_01_2", D, 2 * D, K))


@style
def low_rank_in_one_einsum(x, ids):
    return jnp.einsum("bti,ir,ro->bto", x, p("weight_0_1.a", D, K), p("weight_0_1.b", K, F))


@style
def gain_in_one_einsum(x, ids):
    y = jnp.einsum("bti,i,io->bto", x, p("other.in", D), p("weight_0_1.a", D, D))
    return jnp.einsum("bti,io,o->bto", y, p("weight_0_1.b", D, F), p("other.out", F))


@style
def a_layer_for_each_task(x, ids):
    task = ids[:, 0]
    y = jnp.einsum("bi,bio->bo", x[:, 0], p("weight_1_2", V, D, F)[task])
    return y + p("bias", V, F)[task]


@style
def a_layer_for_each_task_under_vmap(x, ids):
    w, b = p("weight_1_2", V, D, F), p("bias", V, F)
    return jax.vmap(lambda x, task: x @ w[task] + b[task])(x, ids[:, 0])


@style
def a_bias_for_each_task(x, ids):
    return x[:, 0] @ p("weight_0_1", D, F) + p("maybe_bias", V, F)[ids[:, 0]]


@style
def a_norm_for_each_class(x, ids):
    return rms(x) * p("maybe_norm", V, D)[ids]


@style
def gain_before_a_norms_scale(x, ids):
    return p("other", D) * rms(x) * p("maybe_norm", D)


@style
def scalar_gate_after_a_norm(x, ids):
    return p("other") * (rms(x) * p("norm", D))


def expert_hidden(x):
    return jax.nn.gelu(
        jnp.einsum("btd,edf->btef", x, p("weight_1_2.up", K, D, F)) + p("bias.up", K, F)
    )


def router(x):
    return jax.nn.softmax(dense(x, K, "router"))


@style
def dense_experts(x, ids):
    y = jnp.einsum("btef,efd->bted", expert_hidden(x), p("weight_1_2.down", K, F, D))
    return jnp.einsum("bte,bted->btd", router(x), y + p("bias.down", K, D))


@style
def dense_experts_mixed_in_their_last_layer(x, ids):
    h = expert_hidden(x) * router(x)[..., None]
    return jnp.einsum("btef,efd->btd", h, p("weight_1_2.down", K, F, D))


@style
def dense_experts_in_one_einsum(x, ids):
    down = p("weight_1_2.down", K, F, D)
    return jnp.einsum("bte,btef,efd->btd", router(x), expert_hidden(x), down)


@style
def experts_of_one_layer(x, ids):
    return (expert_hidden(x) * router(x)[..., None]).sum(2)


@style
def multi_query_attention_with_norms_and_rotation(x, ids):
    q = rms(jnp.einsum("btd,dhk->bthk", x, p("weight_0_12", D, H, K))) * p("norm", K)
    q *= jnp.cos(ids[..., None, None] * np.arange(K))
    weights = jax.nn.softmax(jnp.einsum("bthk,bsk->bhts", q, x @ p("weight_0_1.k", D, K)))
    y = jnp.einsum("bhts,bsk->bthk", weights, x @ p("weight_0_1.v", D, K))
    return jnp.einsum("bthk,hkd->btd", y * router(x)[..., :H, None], p("weight_01_2", H, K, D))


def standardized(w, gain):
    axes = tuple(range(w.ndim - 1))
    scale = lax.rsqrt(jnp.maximum(w.var(axes, keepdims=True) * w[..., 0].size, 1e-4)) * gain
    return w * scale - w.mean(axes, keepdims=True) * scale


@style
def standardized_square_kernel(x, ids):
    return x @ standardized(p("weight_0_1", D, D), p("other", D)) + p("bias", D)


@style
def standardized_pointwise_convolution(x, ids):
    w = standardized(p("weight_01_2", 1, D, D), p("other.gain", 1, 1, D))
    y = lax.conv_general_dilated(x, w, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))
    return x + p("other.skip") * (y + p("bias", D)) + p("other.shift")


@style
def spectral_norm(x, ids):
    return x @ hk.SpectralNorm()(p("weight_0_1", D, F))


@style
def fake_quantization(x, ids):
    w = p("weight_0_1", D, F)
    return x @ (w + lax.stop_gradient(jnp.round(w) - w))


@style
def modulated_kernel(x, ids):
    w = p("maybe_weight_0_1", D, F) * x[:, 0, :, None]
    return jnp.einsum("btd,bdf->btf", x, w)


@style
def matrix_product_by_broadcasting(x, ids):
    return (x[..., None] * p("maybe_weight_0_1", D, F)).sum(-2)


@style
def convolution_by_shifts(x, ids):
    w = p("maybe_weight_0_1", 3, D)
    return sum(jnp.roll(x, shift, 1) * w[shift] for shift in range(3))


@style
def fused_glu_kernel(x, ids):
    @jax.custom_batching.sequential_vmap
    def glu(x, w):
        gate, value = jnp.moveaxis(jnp.einsum("btd,dcf->btcf", x, w), 2, 0)
        return jax.nn.silu(gate) * value

    return glu(x, p("weight_0_12", D, 2, F))


@style
def in_shard_map(x, ids):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "model")
    columns = jax.P(None, "model")
    layer = jax.shard_map(
        lambda x, w, b: x @ w + b,
        mesh=mesh,
        in_specs=(jax.P(), columns, jax.P("model")),
        out_specs=jax.P(None, None, "model"),
    )
    return layer(x, p("weight_0_1", D, F), p("bias", F))


@style
def in_custom_vjp(x, ids):
    product = jax.custom_vjp(lambda x, w: x @ w)
    product.defvjp(lambda x, w: jax.vjp(jnp.matmul, x, w), lambda back, g: back(g))
    return product(x, p("weight_0_1", D, F))


@style
def linear_with_bias_on_one_hot(x, ids):
    return dense(jax.nn.one_hot(ids, V))


@style
def linear_on_comparisons(x, ids):
    same = (ids[:, :, None] == ids[:, None, :])[..., None].astype(x.dtype)
    bins = (x[..., :1] > np.arange(F)).astype(x.dtype)
    return same @ p("weight_0_1.same", 1, D), bins @ p("weight_0_1.bins", F, D)


@style
def network_on_an_input_made_in_the_model(x, ids):
    waves = jnp.sin(jnp.arange(T)[:, None] * jnp.arange(F))
    hidden = jax.nn.relu(waves @ p("weight_0_1.first", F, D))
    return x + dense(hidden)


class Projection(hk.Module):
    def __call__(self, x, size, name="weight_1_0"):
        return x @ p(name, size, x.shape[-1]).T


@style
def the_same_class_elsewhere(x, ids):
    x = Projection()(x, D) + Projection()(jax.nn.one_hot(ids, V), D)
    x += Projection()(jnp.ones((T, F)), D)
    pooling = jax.nn.softmax(Projection()(x, H), axis=1)
    queries = Projection()(p("other.latents", 3, F), D)
    return jax.nn.softmax(jnp.einsum("qd,btd->bqt", queries, x)), pooling


@style
def latents_into_a_known_layer(x, ids):
    queries = hk.Linear(D, name="known")(rms(p("other", 3, F)))
    return jax.nn.softmax(jnp.einsum("qd,btd->bqt", queries, x)) @ x


@style
def positions_on_a_raw_input(x, ids):
    return block(x + p("embedding_0_1", T, D))


@style
def positions_with_channels_first(x, ids):
    y = lax.conv(x, p("weight_12_0", D, T, 1), (1,), "SAME")
    return y + p("embedding_1_0", D, D)


@style
def positions_by_row_and_column(x, ids):
    grid = dense(x[:, :, None] + x[:, None])
    return grid + (p("embedding_0_2.row", T, 1, D) + p("embedding_0_1.column", T, D))


@style
def relative_positions(x, ids):
    distance = np.abs(np.arange(T)[:, None] - np.arange(T))
    return jnp.einsum("btd,tsd->bts", dense(x), p("embedding_0_1", T, D)[distance])


@style
def learned_initial_state(x, ids):
    w = p("weight_0_1", D, D)
    start = jnp.broadcast_to(p("other", D), (len(x), D))
    return lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), start, x.swapaxes(0, 1))[0]


@style
def weight_with_a_penalty(x, ids):
    w = p("weight_0_1", D, F)
    return x @ w, (w**2).sum(), p("other.log_std", F)


@style
def stopped_by_an_operation(x, ids):
    return x @ jnp.linalg.inv(p("maybe_weight_0_1", D, D)) * jnp.cumsum(p("other", D))

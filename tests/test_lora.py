"""LoRA beside the plain model on weights that NumPy merged."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jax.sharding import PartitionSpec as P

import haiku_aux as hka
from haiku_aux import where
from tests.models import (
    KEY,
    assert_identical,
    bfloat16_compute,
    cases,
    flat,
    hand_stack,
    like,
    normal,
    transparent_stack,
)
from tests.situations import SITUATIONS, ensemble, standardise
from tests.test_table import X, model_of, oracle

MATRICES = where(role=("weight", "embedding"))
IN, OUT = 13, 11  # No other array has both sizes.


def assert_close(actual, expected, tolerance=2e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert a.dtype == b.dtype
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, atol=tolerance * max(1, np.abs(b).max()))


def merged_by_numpy(trainable, params, aux, scale=1):
    result = jax.tree.map(np.array, params)
    for info in jax.tree.leaves(aux):
        module = info.module.name if info.module else "~"
        factors = [x for n, x in trainable.get(module, {}).items() if f"{info.name}_lora" in n]
        if factors:
            fans = info.fan_in_axes + info.fan_out_axes
            view = np.moveaxis(result[module][info.name], fans, range(-len(fans), 0))
            view += scale * np.matmul(*factors).reshape(view.shape)
    return result


WITH_WEIGHTS = sorted(set(SITUATIONS) - {"no_parameters", "odd_parameters"})


# `finetune` sees only `apply`, in which "inside" and "around" are the same.
@pytest.mark.parametrize(
    "situation", cases(WITH_WEIGHTS, [s for s in WITH_WEIGHTS if "inside" not in s])
)
def test_it_starts_as_the_plain_model_and_stays_the_merged_one(situation):
    model = model_of(situation)
    params, state, plain = oracle(situation, "eager")
    aux = hka.describe(model, X)
    tuned = hka.finetune(model, aux, lora=MATRICES, train=where(role="norm").optional(), rank=2)
    trainable, _ = hka.split(tuned.init(KEY, params))
    tolerance = 2e-2 if "16" in situation or "precision" in situation else 2e-5
    assert_close(tuned.apply(trainable, params, state, KEY, X), plain, 1e-6)

    trainable = jax.tree.map(lambda x: x / 2, like(trainable))
    output = tuned.apply(trainable, params, state, KEY, X)
    assert_close(output, model.apply(tuned.merge(trainable, params), state, KEY, X), tolerance)
    assert not np.allclose(output[0], plain[0])


def weight(*shape):
    return hk.get_parameter("k", shape, init=hk.initializers.RandomNormal(0.3))


def layer(x):
    return jnp.tanh(hk.Linear(IN)(hk.Linear(OUT)(x)))


def under(context, function):
    def run(x):
        with context():
            return function(x)

    return run


def tied(x):
    embed = hk.Embed(IN, OUT)
    return jnp.tanh(embed(x.argmax(-1))) @ embed.embeddings.T


def dense_experts(x):
    spread = jnp.stack([x, 2 * x, -x])
    with hka.tag(role="weight", fan_in_axes=1, fan_out_axes=2):
        return jnp.einsum("ebi,eio->ebo", spread, weight(3, IN, OUT))


def gathered_experts(x):
    with hka.tag(role="weight", fan_in_axes=1, fan_out_axes=2):
        return jnp.einsum("bi,bio->bo", x, weight(3, IN, OUT)[x.argmax(-1) % 3])


def indexed(x):
    with hka.tag(role="weight", fan_in_axes=1, fan_out_axes=2):
        first, second = weight(2, IN, OUT)
    return x @ first * (x @ second)


def constrained(x):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "x")
    placed = jax.lax.with_sharding_constraint(weight(IN, OUT), jax.NamedSharding(mesh, P()))
    return x @ checkpoint_name(jnp.copy(placed), "kept")


# In these, each weight goes straight into a product or a lookup.
DIRECT = {
    "linear": layer,
    "transposed": lambda x: x @ weight(OUT, IN).T,
    "weight_first": lambda x: (weight(OUT, IN) @ x.T).T,
    "heads": lambda x: jnp.einsum("bi,hik->bhk", x, weight(2, IN, OUT)),
    "reshaped": lambda x: x @ weight(IN, 2, OUT).reshape(IN, -1),
    "split": lambda x: jnp.multiply(*[x @ w for w in jnp.split(weight(IN, 2 * OUT), 2, 1)]),
    "sliced": lambda x: x @ weight(IN, 2 * OUT)[:, 1::2],
    "broadcast": lambda x: x[None] @ weight(IN, OUT)[None],
    "jitted": lambda x: jax.jit(jnp.dot)(x, weight(IN, OUT)),
    "constrained": constrained,
    "tied": tied,
    "take": lambda x: jnp.take(weight(IN, OUT), x.argmax(-1), axis=0),
    "dense_experts": dense_experts,
    "gathered_experts": gathered_experts,
    "indexed": indexed,
    "ensemble": lambda x: ensemble(x, layer),
    "stack": lambda x: hk.layer_stack(3)(layer)(x),
    "reversed_stack": lambda x: hk.layer_stack(3)(layer)(x, reverse=True),
    "remat_in_stack": lambda x: hk.layer_stack(2)(lambda x: hk.remat(layer)(x))(x),
    "transparent_stack": lambda x: transparent_stack(2)(layer)(x),
    "hand_stack": lambda x: hand_stack(2)(layer)(x),
    "cond": lambda x: hk.cond(x.sum() > 0, layer, lambda x: -layer(x), x),
    "bfloat16": under(bfloat16_compute, lambda x: layer(x.astype(jnp.bfloat16))),
}
MERGED = {
    "convolution": lambda x: hk.Conv1D(OUT, 3)(x),
    "transposed_convolution": lambda x: hk.Conv1DTranspose(OUT, 3, 2)(x),
    "getter": under(lambda: hk.custom_getter(standardise), layer),
    "mixing_reshape": under(
        lambda: hka.tag(role="weight", fan_in_axes=0, fan_out_axes=1),
        lambda x: x @ weight(OUT, IN).reshape(IN, OUT),
    ),
    "quantized": under(
        lambda: hka.tag(role="weight", fan_in_axes=0, fan_out_axes=1),
        lambda x: x @ weight(IN, OUT).astype(jnp.float8_e4m3fn).astype(x.dtype),
    ),
}


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


def computes_a_whole_weight(function, *args):
    """Whether any sum or product, forward or backward, is as large as a weight."""
    for eqn in equations(jax.make_jaxpr(function)(*args).jaxpr):
        if eqn.primitive.name in ("dot_general", "add", "scatter-add", "conv_general_dilated"):
            sizes = eqn.outvars[0].aval.shape
            if IN in sizes and (OUT in sizes or 2 * OUT in sizes):
                return True
    return False


@pytest.mark.parametrize("name", DIRECT | MERGED)
def test_outputs_and_gradients_are_those_of_the_merged_weights(name):
    model, x = hk.transform((DIRECT | MERGED)[name]), normal(5, IN)
    aux = hka.infer_from_use(hka.describe(model, x), model, x)
    params = jax.tree.map(lambda x: x / 4, like(aux, seed=1))
    tuned = hka.finetune(model, aux, lora=MATRICES, rank=2, alpha=1)
    trainable = jax.tree.map(lambda x: x / 2, like(tuned.aux))
    expected = merged_by_numpy(trainable, params, aux, scale=0.5)

    def ours(trainable):
        return (tuned.apply(trainable, params, KEY, x).astype(jnp.float32) ** 2).sum()

    def by_merging(trainable):
        y = model.apply(tuned.merge(trainable, params), KEY, x)
        return (y.astype(jnp.float32) ** 2).sum()

    @jax.jit
    def run(trainable):
        both = [jax.value_and_grad(loss)(trainable) for loss in (ours, by_merging)]
        return tuned.merge(trainable, params), *both

    merged, actual, wanted = run(trainable)
    assert_close(merged, expected)
    assert_close(actual, wanted, 5e-2 if name == "bfloat16" else 1e-4)
    assert computes_a_whole_weight(jax.grad(by_merging), trainable)
    assert computes_a_whole_weight(jax.grad(ours), trainable) == (name in MERGED)


@pytest.mark.parametrize("seed", cases(range(60), quick=range(12)))
def test_random_rearrangements_of_a_weight(seed):
    def forward(x):
        rng = np.random.default_rng(seed)
        with hka.tag(role="weight", fan_in_axes=(1, 3), fan_out_axes=2):
            w = weight(2, 2, 4, 3)
        for _ in range(3):
            axis = int(rng.integers(w.ndim))
            w = rng.choice(
                [
                    lambda w, axis: w.transpose(rng.permutation(w.ndim)),
                    lambda w, axis: w.reshape(*w.shape[:axis], -1, *w.shape[axis + 2 :]),
                    lambda w, axis: w.reshape(rng.permutation(w.shape)),
                    lambda w, axis: jnp.expand_dims(w, axis),
                    lambda w, axis: jnp.take(w, jnp.array([0, w.shape[axis] - 1, 0]), axis),
                    lambda w, axis: jax.lax.dynamic_slice_in_dim(w, x.argmax() % 2, 1, axis),
                    lambda w, axis: jnp.unstack(w[..., None], axis=axis)[-1],
                    lambda w, axis: jnp.stack([w, w], axis),
                    lambda w, axis: jax.lax.map(lambda row: row.sum(), w)[:, None] + w.sum(),
                ]
            )(w, axis)
        summed = [axis for axis in range(w.ndim) if rng.random() < 0.5]
        other = normal(2, *[w.shape[axis] for axis in summed])
        return jnp.tensordot(other, w, (list(range(1, other.ndim)), summed))

    model = hk.transform(forward)
    aux = hka.describe(model, X)
    tuned = hka.finetune(model, aux, lora=MATRICES, rank=3)
    params, trainable = like(aux), like(tuned.aux, seed=1)
    actual = jax.jit(tuned.apply)(trainable, params, None, X)
    assert_close(actual, jax.jit(model.apply)(merged_by_numpy(trainable, params, aux), None, X))


def test_some_layers_of_a_transparent_stack_stay_unmerged():
    model, x = hk.transform(DIRECT["transparent_stack"]), normal(5, IN)
    aux = hka.describe(model, x)
    tuned = hka.finetune(model, aux, lora=MATRICES & where(path="layer_1/*"), rank=2)
    params, trainable = like(aux), like(tuned.aux)
    expected = model.apply(merged_by_numpy(trainable, params, aux), None, x)
    assert_close(tuned.apply(trainable, params, None, x), expected, 1e-4)
    assert not computes_a_whole_weight(tuned.apply, trainable, params, None, x)


def test_a_merged_weight_rounds_as_in_the_plain_model():
    forward = under(bfloat16_compute, lambda x: hk.Conv1D(4, 3)(x.astype(jnp.bfloat16)))
    model = hk.transform(forward)
    aux = hka.describe(model, X)
    tuned = hka.finetune(model, aux, lora=MATRICES)
    params, trainable = like(aux), jax.tree.map(lambda x: x / 30, like(tuned.aux))
    expected = model.apply(tuned.merge(trainable, params), None, X)
    assert_identical(tuned.apply(trainable, params, None, X), expected)


def test_the_random_stream_and_other_outputs_are_untouched():
    def forward(x, label):
        y = hk.dropout(hk.next_rng_key(), 0.5, hk.Linear(8)(x))
        return {"y": y, "key": jax.random.key_data(hk.next_rng_key()), "label": label, "n": 3}

    model = hk.transform(forward)
    params = model.init(KEY, X, "a")
    tuned = hka.finetune(model, hka.describe(model, X, "a"), lora=MATRICES)
    trainable, _ = hka.split(tuned.init(KEY, params))
    with jax.checking_leaks():
        actual = tuned.apply(trainable, params, KEY, X, label="a")
    expected = model.apply(params, KEY, X, "a")
    np.testing.assert_equal(jax.device_get(actual), jax.device_get(expected))
    assert type(actual["n"]) is int


def test_a_model_that_reads_values_in_python_is_merged():
    def forward(x):
        y = hk.Linear(3)(x)
        return y if y.sum() > 0 else -y

    model = hka.wrap(hk.transform(forward))
    params, aux = hka.split(model.init(KEY, X))
    tuned = hka.finetune(model, aux, lora=MATRICES)
    trainable = like(tuned.aux)
    expected = model.apply(merged_by_numpy(trainable, params, aux), None, X)
    assert_close(tuned.apply(trainable, params, None, X), expected)


def test_it_runs_under_shard_map_without_merging():
    model, x = hk.transform(DIRECT["stack"]), normal(4, IN)
    aux = hka.describe(model, x)
    tuned = hka.finetune(model, aux, lora=MATRICES, rank=2)
    params, trainable = jax.tree.map(lambda x: x / 4, (like(aux), like(tuned.aux)))
    apply = lambda trainable, params, x: tuned.apply(trainable, params, None, x)
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    sharded = jax.shard_map(apply, mesh=mesh, in_specs=(P(), P(), P("x")), out_specs=P("x"))
    assert_close(jax.jit(sharded)(trainable, params, x), apply(trainable, params, x))
    assert not computes_a_whole_weight(sharded, trainable, params, x)


def test_each_layer_and_each_weight_has_its_own_factors():
    model, x = (
        hk.transform(lambda x: hk.layer_stack(2)(lambda x: hk.nets.MLP([256] * 2)(x))(x)),
        normal(256),
    )
    aux = hka.describe(model, x)
    trainable, own = hka.split(hka.finetune(model, aux, lora=MATRICES).init(KEY, like(aux)))
    drawn = [a for path, stack in flat(trainable).items() if path.endswith("_a") for a in stack]
    assert len({np.asarray(a).tobytes() for a in drawn}) == 4
    assert [float(a.std()) for a in drawn] == pytest.approx([1 / 16] * 4, rel=0.1)
    assert {(i.stack_shape, i.fan_in, i.fan_out, i.tags["lora"]) for i in flat(own).values()} == {
        ((2,), 256, 8, "a"),
        ((2,), 8, 256, "b"),
    }


def test_a_custom_gradient_holds():
    @jax.custom_vjp
    def product(x, w):
        return x @ w

    product.defvjp(lambda x, w: (x @ w, x), lambda x, g: (jnp.zeros_like(x), 2 * x.T @ g))
    model, x = hk.transform(lambda x: product(x, weight(IN, OUT))), normal(5, IN)
    aux = hka.infer_from_use(hka.describe(model, x), model, x)
    tuned = hka.finetune(model, aux, lora=MATRICES)
    trainable, params = like(tuned.aux), like(aux)
    grads = jax.grad(lambda t: tuned.apply(t, params, None, x).sum())(trainable)
    expected = trainable["~"]["k_lora_a"].T @ (2 * x.T @ np.ones((5, OUT), np.float32))
    assert_close(grads["~"]["k_lora_b"], expected)

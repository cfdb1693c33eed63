import chex
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import haiku_aux as hka
from haiku_aux import mup, where
from tests.models import (
    KEY,
    TOKENS,
    assert_identical,
    flat,
    like,
    normal,
    transformer,
    transparent_stack,
)

HEAD = where(path="head/*")
X, IMAGES = normal(8, 5), normal(8, 4, 4, 3)
INIT = hk.initializers


def transform(forward):
    return hk.without_apply_rng(hk.transform(forward))


def mlp(width, init=None):
    def forward(x):
        x = hk.nets.MLP([width, width], w_init=init, activate_final=True)(x)
        return hk.Linear(24, w_init=init, name="head")(x)

    return transform(forward)


def convnet(width):
    def forward(x):
        x = jax.nn.relu(hk.Conv2D(width, 3)(x))
        x = jax.nn.relu(hk.Conv2DTranspose(2 * width, 2)(hk.DepthwiseConv2D(1, 3)(x)))
        return hk.Linear(24, name="head")(x.mean((1, 2)))

    return transform(forward)


def lstm(width):
    def forward(ids):
        core, x = hk.LSTM(width), hk.Embed(24, width)(ids.T)
        return hk.Linear(24, name="head")(
            hk.dynamic_unroll(core, x, core.initial_state(len(ids)))[0].swapaxes(0, 1)
        )

    return transform(forward)


def tied(width):
    def attend(x):
        q, k = (hk.Linear(width)(hk.RMSNorm(-1)(x)) for _ in "qk")
        scores = hk.Sequential([], name="scores")(mup.query(q) @ k.mT / np.sqrt(width))
        return x + jax.nn.softmax(scores) @ hk.Linear(width)(x)

    def forward(ids):
        embed = hk.Embed(24, width)
        return (
            mup.readout(hk.RMSNorm(-1)(hk.layer_stack(1)(attend)(embed(ids)))) @ embed.embeddings.T
        )

    return transform(forward)


FAMILIES = {
    "mlp": (mlp, X, HEAD),
    "convnet": (convnet, IMAGES, HEAD),
    "transformer": (lambda w: transform(transformer(w, depth=2, stacked=True)), TOKENS, HEAD),
    "lstm": (lstm, TOKENS, HEAD),
    "tied": (tied, TOKENS, None),
}


def under_mup(family, base_width, width):
    make, x, readout = FAMILIES[family]
    return mup.wrap(make(width), hka.describe(make(base_width), x), readout)


def loss(logits):
    labels = np.random.default_rng(1).integers(0, 24, logits.shape[:-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@pytest.mark.parametrize("family", FAMILIES)
def test_coordinates_are_flat_with_mup_and_grow_without(family):
    make, x, _ = FAMILIES[family]
    options = {"widths": [32, 512], "steps": 4, "seeds": 2}
    good = mup.coord_check(
        lambda w: under_mup(family, 32, w), lambda aux: mup.adam(aux, 0.01), loss, x, **options
    )
    bad = mup.coord_check(make, lambda aux: optax.adam(0.01), loss, x, **options)
    assert good.flat, good
    assert not bad.flat and bad.slopes["(output)"].max() > 0.4, bad


def test_sgd_is_flat_and_the_check_reports_true_sizes(tmp_path):
    widths = [32, 128, 512]
    build = lambda w: under_mup("mlp", 32, w)
    check = mup.coord_check(
        build, lambda aux: mup.sgd(aux, 0.5), loss, X, widths=widths, steps=2, seeds=1
    )
    assert check.flat and str(check).endswith("Flat.")
    model = build(128)
    params, aux = hka.split(model.init(KEY, X))
    tx = mup.sgd(aux, 0.5)
    updates, _ = tx.update(jax.grad(lambda p: loss(model.apply(p, X)))(params), tx.init(params))
    expected = [
        np.abs(model.apply(p, X)).mean() for p in (params, optax.apply_updates(params, updates))
    ]
    np.testing.assert_allclose(check.sizes["head"][1], expected, rtol=1e-4)
    figure = check.plot()
    figure.savefig(tmp_path / "check.png")
    assert [len(panel.lines) for panel in figure.axes] == [len(check.sizes)] * 2
    for sizes in ([[1, np.nan], [1, 1]], [[1, 1], [1, 0.25]], [[1, 1], [2, 1]]):
        assert not type(check)((1, 4), {"m": np.array(sizes)}).flat


@pytest.mark.parametrize("family", FAMILIES)
def test_at_the_base_width_it_is_the_plain_model(family):
    make, x, _ = FAMILIES[family]
    plain, model = make(8), under_mup(family, 8, 8)
    params, _ = hka.split(model.init(KEY, x))
    assert_identical(params, plain.init(KEY, x))
    assert str(jax.make_jaxpr(model.apply)(params, x)) == str(
        jax.make_jaxpr(plain.apply)(params, x)
    )


# Learning-rate factors that the `mup` package 1.0.0 gives the same model in PyTorch: Adam, SGD.
REFERENCE = {
    "embed/embeddings": (1, 4),
    "first/w": (0.25, 2),
    "first/b": (1, 8),
    "layer_norm/scale": (1, 8),
    "layer_norm/offset": (1, 8),
    "side/w": (1, 8),
    "side/b": (1, 8),
    "hidden/w": (0.125, 0.5),
    "hidden/b": (1, 4),
    "head/w": (1, 4),
    "head/b": (1, 1),
}


@pytest.mark.parametrize("conv", [hk.Conv1D, hk.Conv1DTranspose])
def test_factors_are_those_of_the_reference_package(conv):
    def make(a, b):
        def forward(ids):
            x = hk.LayerNorm(-1, True, True)(conv(b, 3, name="first")(hk.Embed(24, a)(ids)))
            x += hk.Linear(b, name="side")(jnp.ones(5))
            return hk.Linear(7, name="head")(hk.Linear(a, name="hidden")(x))

        return transform(forward)

    plain = make(32, 128)
    model = mup.wrap(hka.wrap(plain), hka.describe(make(8, 16), TOKENS), HEAD)
    params, aux = hka.split(model.init(KEY, TOKENS))
    ones = optax.tree.ones_like(params)
    for column, tx in [
        (0, mup.adam(aux, 1)),
        (0, mup.adamw(aux, 1, weight_decay=0)),
        (1, mup.sgd(aux, 1)),
    ]:
        updates = flat(tx.update(ones, tx.init(ones), ones)[0])
        expected = {path: factors[column] for path, factors in REFERENCE.items()}
        assert {path: -float(u.mean()) for path, u in updates.items()} == pytest.approx(
            expected, rel=1e-4
        )
    # It also doubles the readout's weights, and divides its input, but not its bias, by 4.
    np.testing.assert_allclose(
        params["head"]["w"], 2 * plain.init(KEY, TOKENS)["head"]["w"], rtol=1e-6
    )
    params = like(params)
    bias = params["head"]["b"]
    expected = (plain.apply(params, TOKENS) - bias) / 4 + bias
    np.testing.assert_allclose(model.apply(params, TOKENS), expected, rtol=1e-4, atol=1e-3)


def normal_over(divisor):
    return lambda shape, dtype: jax.random.normal(hk.next_rng_key(), shape, dtype) / divisor(shape)


@pytest.mark.parametrize(
    "init",
    [
        None,
        INIT.TruncatedNormal(0.02),
        INIT.RandomUniform(-1, 1),
        INIT.VarianceScaling(2.0),
        INIT.VarianceScaling(1.0, "fan_avg", "uniform"),
        INIT.Orthogonal(),
        normal_over(lambda shape: 50),
        normal_over(lambda shape: np.sqrt(shape[0])),
    ],
)
def test_initial_deviations(init):
    x = normal(2, 48)
    model = mup.wrap(mlp(256, init), hka.describe(mlp(64, init), x), HEAD)
    wide, narrow = hka.split(jax.jit(model.init)(KEY, x))[0], mlp(64, init).init(KEY, x)
    ratios = {m: float(wide[m]["w"].std() / narrow[m]["w"].std()) for m in wide}
    assert ratios == pytest.approx(
        {"mlp/~/linear_0": 1, "mlp/~/linear_1": 0.5, "head": 1}, rel=0.06
    )


@pytest.mark.parametrize("width", [8, 64])
def test_decay_shrinks_alike_at_every_width(width):
    params, aux = hka.split(under_mup("mlp", 8, width).init(KEY, X))
    tx = mup.adamw(aux, 0.1, weight_decay=0.5)
    updates, _ = tx.update(optax.tree.zeros_like(params), tx.init(params), params)
    chex.assert_trees_all_close(updates, optax.tree.scale(-0.05, params))


@pytest.mark.parametrize("stack", [lambda f: f, hk.layer_stack(2), transparent_stack(2)])
@pytest.mark.parametrize(("heads", "size", "factor"), [(2, 16, 0.5), (8, 4, 1), (4, 8, 0.5**0.5)])
def test_attention_scales_with_the_key_size_alone(stack, heads, size, factor):
    def make(heads, size):
        attend = lambda x: hk.MultiHeadAttention(heads, size, w_init=INIT.RandomNormal())(x, x, x)
        return transform(lambda x: stack(attend)(hk.Linear(heads * size)(x)))

    plain = make(heads, size)
    model = mup.wrap(plain, hka.describe(make(2, 4), X))
    params = optax.tree.scale(0.2, like(hka.describe(model, X)))
    by_hand = {
        m: optax.tree.scale(factor, b) if m.endswith("query") else b for m, b in params.items()
    }
    np.testing.assert_allclose(
        model.apply(params, X), plain.apply(by_hand, X), rtol=1e-3, atol=1e-4
    )


def test_two_stacks_with_different_heads():
    def make(first, second):
        attend = lambda *sizes: (
            lambda x: hk.MultiHeadAttention(
                *sizes, w_init=INIT.RandomNormal(), model_size=x.shape[-1]
            )(x, x, x)
        )
        stack = lambda name, sizes: hk.layer_stack(1, name=name)(attend(*sizes))
        return transform(
            lambda x: stack("b", second)(stack("a", first)(hk.Linear(np.prod(first))(x)))
        )

    base, plain = hka.describe(make((4, 2), (1, 8)), X), make((4, 18), (9, 8))
    model = mup.wrap(plain, base)
    params = optax.tree.scale(0.1, like(hka.describe(model, X)))
    query = "a/multi_head_attention/query"
    by_hand = {**params, query: optax.tree.scale(1 / 3, params[query])}
    np.testing.assert_allclose(
        model.apply(params, X), plain.apply(by_hand, X), rtol=1e-3, atol=1e-4
    )
    with pytest.raises(ValueError, match="name="):
        hka.describe(mup.wrap(make((4, 8), (1, 32)), base), X)


def test_markers_scale_only_under_mup_even_in_a_jitted_helper():
    def make(width):
        def forward(x):
            x = hk.Linear(width)(x)
            return mup.query(x), mup.readout(x), x if hk.running_init() else helper(x)

        return transform(forward)

    helper = jax.jit(mup.query)
    model = mup.wrap(make(16), hka.describe(make(4), X))
    params = like(hka.describe(model, X))
    x = X @ params["linear"]["w"] + params["linear"]["b"]
    for _ in range(2):
        chex.assert_trees_all_close(make(16).apply(params, X), (x, x, x))
        chex.assert_trees_all_close(model.apply(params, X), (x / 2, x / 4, x / 2))


def test_an_inner_bottleneck_is_scaled_like_a_readout():
    def make(width):
        return transform(lambda x: hk.Linear(24, name="head")(hk.nets.MLP([width, 8, width])(x)))

    build = lambda width: mup.wrap(make(width), hka.describe(make(32), X), HEAD)
    assert mup.coord_check(build, lambda aux: mup.adam(aux, 0.03), loss, X, widths=[32, 512]).flat


def test_roles_come_from_the_base():
    def make(width):
        get = lambda name, *shape: hk.get_parameter(name, shape, init=INIT.RandomNormal())
        return transform(
            lambda x: x @ get("a", width, 5).T @ get("b", width, width) @ get("c", 2, width).T
        )

    base, readout = hka.describe(make(4), X), where(name="c")
    with pytest.raises(ValueError, match="unknown for ~/a, ~/b, ~/c"):
        mup.wrap(make(8), base, readout).init(KEY, X)
    with pytest.raises(ValueError, match="fan axes of ~/a"):
        mup.wrap(make(8), hka.retag(base, where(), role="weight"), readout).init(KEY, X)
    aux = hka.describe(mup.wrap(make(8), hka.infer_from_use(base, make(4), X), readout), X)["~"]
    assert [tuple(info.tags.values()) for info in aux.values()] == [(1, 2), (2, 2), (2, 1)]
    assert aux["c"].fan_in_axes == (1,)


def test_refusals_name_the_parameters():
    def refused(model, base, readout, message, x=TOKENS):
        with pytest.raises(ValueError, match=message):
            hka.describe(mup.wrap(model, hka.describe(base, x), readout), x)

    make = lambda *args, **kwargs: transform(transformer(*args, **kwargs))
    refused(make(16, 2), make(8, 1), HEAD, "Only in model: block_1/")
    refused(make(16, 3, True), make(8, 2, True), HEAD, "does not match.*stack/block")
    refused(make(16, vocab=30), make(8), HEAD, "does not match.*embed/embeddings")
    refused(make(16), make(8), None, "last layer, 'head/w'")
    refused(make(16), make(8), where(role="weight"), "selects block/multi_head_attention/query/w")
    refused(make(16), make(8), where(path="haed/*"), "matches no parameter")
    refused(under_mup("mlp", 8, 16), mlp(8), HEAD, "already under muP", X)
    unmarked = lambda w: transform(lambda ids: (e := hk.Embed(24, w))(ids) @ e.embeddings.T)
    refused(unmarked(16), unmarked(8), None, r"embed/embeddings.*mup\.readout")
    refused(unmarked(16), unmarked(8), where(role="embedding"), r"embed/embeddings.*mup\.readout")
    twice = lambda w: transform(lambda x: hk.Linear(2, name="head")(mup.readout(hk.Linear(w)(x))))
    refused(twice(16), twice(8), HEAD, "head/w.*twice", X)
    with pytest.raises(ValueError, match=r"linear_0/w.*mup\.wrap"):
        mup.adam(hka.describe(mlp(8), X), 0.1)


def test_state_and_a_saved_base():
    def make(width):
        norm = lambda x: hk.BatchNorm(True, True, 0.9)(x, is_training=True)
        return hk.transform_with_state(
            lambda x: hk.Linear(24, name="head")(jax.nn.relu(norm(hk.Linear(width)(x))))
        )

    base = hka.from_json(hka.to_json(hka.describe(make(32), X)))
    build = lambda width: mup.wrap(make(width), base, HEAD)
    assert mup.coord_check(build, lambda aux: mup.adam(aux, 0.05), loss, X, widths=[32, 512]).flat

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
    cases,
    flat,
    hand_stack,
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


def recurrent(make_core, *shape):
    """A core on an input of fixed size, so that only part of an LSTM's matrix grows."""

    def make(width):
        def forward(x):
            core = make_core(width)
            outputs, _ = hk.dynamic_unroll(core, x, core.initial_state(x.shape[1]))
            return hk.Linear(24, name="head")(outputs)

        return transform(forward)

    return make, normal(*shape), HEAD


def two_readouts(width):
    def forward(ids):
        embed = hk.Embed(24, width)
        h = jax.nn.relu(hk.Linear(width)(embed(ids)))
        return mup.readout(h) @ embed.embeddings.T + hk.Linear(24, name="head")(h)

    return transform(forward)


def by_hand(width):
    def get(name, *shape, deviation=None):
        # The width is held in a closure, as it often is in a configuration.
        scale = deviation or width**-0.5
        init = lambda shape, dtype: scale * jax.random.normal(hk.next_rng_key(), shape, dtype)
        return hk.get_parameter(name, shape, init=init)

    def norm(name, x):
        gain = hk.get_parameter(name, [width], init=jnp.ones)
        return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True)) * gain

    def forward(ids):
        table = get("tokens", 24, width, deviation=1)
        x = table[ids] + get("positions", 9, width, deviation=1)[: ids.shape[1]]
        h = norm("first", x)
        q, k, v = (jnp.einsum("btd,dhk->bhtk", h, get(n, width, 2, width // 2)) for n in "qkv")
        mixed = jax.nn.softmax(mup.query(q) @ k.mT / np.sqrt(width // 2)) @ v
        gate = hk.get_parameter("gate", [width], init=jnp.ones)
        x += gate * jnp.einsum("bhtk,hkd->btd", mixed, get("o", 2, width // 2, width))
        return mup.readout(norm("last", hk.Sequential([], name="stream")(x))) @ table.T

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
    "lstm": recurrent(hk.LSTM, 2, 8, 5),
    "embedded_lstm": (lstm, TOKENS, HEAD),
    "convolutional_lstm": recurrent(lambda width: hk.Conv1DLSTM([3], width, 1), 2, 4, 3, 5),
    "gru": recurrent(hk.GRU, 2, 8, 5),
    "two_readouts": (two_readouts, TOKENS, HEAD),
    "by_hand": (by_hand, TOKENS, None),
    "tied": (tied, TOKENS, None),
}


def under_mup(family, base_width, width):
    make, x, readout = FAMILIES[family]
    base = hka.infer_from_use(hka.describe(make(base_width), x), make(base_width), x)
    return mup.wrap(make(width), base, readout)


def loss(logits):
    labels = np.random.default_rng(1).integers(0, 24, logits.shape[:-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def families(*quick):
    """All the families, of which `make test` runs just these."""
    return pytest.mark.parametrize("family", cases(FAMILIES, quick))


CHECK = {"widths": [16, 256], "steps": 4, "seeds": 3}


@families("lstm")
def test_coordinates_are_flat(family):
    build, x = lambda width: under_mup(family, 16, width), FAMILIES[family][1]
    check = mup.coord_check(build, lambda aux: mup.adam(aux, 0.01), loss, x, **CHECK)
    assert check.flat, check


@families("mlp")
def test_coordinates_grow_without_mup(family):
    make, x, _ = FAMILIES[family]
    check = mup.coord_check(make, lambda aux: optax.adam(0.03), loss, x, **CHECK)
    assert not check.flat and check.slopes["(output)"].max() > 0.25, check


def test_the_check_sees_a_hidden_state_that_fades():
    make, x, _ = FAMILIES["lstm"]
    check = mup.coord_check(make, lambda aux: optax.sgd(0), loss, x, **CHECK)
    assert check.failures == ["lstm/linear", "lstm"]


@pytest.mark.exhaustive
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


@families("mlp", "tied")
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


@pytest.mark.parametrize("conv", cases([hk.Conv1D, hk.Conv1DTranspose], [hk.Conv1DTranspose]))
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


class Private(INIT.Initializer):
    def __init__(self, width):
        self._deviation = width**-0.5

    def __call__(self, shape, dtype):
        return INIT.RandomUniform(-1, 1)(shape, dtype) * self._deviation


def in_a_global(width):
    globals()["WIDTH"] = width
    return normal_over(lambda shape: WIDTH**0.5)  # noqa: F821


def in_a_dict(width):
    config = {"sizes": [width]}
    return normal_over(lambda shape: jnp.sqrt(config["sizes"][0]))


def from_jax(width):
    init = jax.nn.initializers.variance_scaling(1 / width, "fan_out", "uniform")
    return lambda shape, dtype: init(hk.next_rng_key(), shape, dtype)


INITIALIZERS = {
    "fixed_deviation": lambda width: INIT.RandomUniform(-1, 1),
    "fan_avg": lambda width: INIT.VarianceScaling(1.0, "fan_avg", "uniform"),
    "truncated_at_a_fixed_value": lambda w: INIT.TruncatedNormal(
        w**-0.5, 0, -0.1 * w**0.5, 0.1 * w**0.5
    ),
    "of_the_shape": lambda width: normal_over(lambda shape: np.sqrt(shape[0])),
    "private_attribute": Private,
    "global": in_a_global,
    "dict": in_a_dict,
    "from_jax": from_jax,
    "orthogonal": lambda width: INIT.Orthogonal(),
}


def deviations(params):
    return {path: np.asarray(w).std() for path, w in flat(params).items() if path.endswith("/w")}


def assert_mup_deviations(make, hidden):
    """The wide model starts as the base does, but for `hidden`, at half its deviation."""
    x = normal(2, 64)
    base, narrow = hka.describe(make(64), x), deviations(make(64).init(KEY, x))
    wide = deviations(hka.split(mup.wrap(make(256), base, HEAD).init(jax.random.PRNGKey(1), x))[0])
    expected = {path: value / 2 if hidden in path else value for path, value in narrow.items()}
    assert wide == pytest.approx(expected, rel=0.06)


@pytest.mark.parametrize("name", cases(INITIALIZERS, quick=list(INITIALIZERS)[::5]))
def test_initial_deviations(name):
    assert_mup_deviations(lambda width: mlp(width, INITIALIZERS[name](width)), hidden="linear_1")


def under_creator(creator):
    def make(width):
        def forward(x):
            with hk.custom_creator(creator):
                x = hk.Linear(width, name="hidden")(hk.Linear(width, name="first")(x))
                return hk.Linear(24, name="head")(x)

        return transform(forward)

    return make


def test_the_initializer_that_a_creator_swaps_in_counts():
    def swap(next_creator, shape, dtype, init, context):
        init = INIT.RandomUniform(-0.02, 0.02) if len(shape) == 2 else init
        return next_creator(shape, dtype, init).astype(jnp.float16)

    assert_mup_deviations(under_creator(swap), hidden="hidden")


def test_a_stack_that_a_creator_makes():
    def make(width):
        linear = lambda size, **name: hk.Linear(size, w_init=Private(width), **name)
        stack = hand_stack(2)(lambda x: linear(width)(x))
        return transform(lambda x: linear(24, name="head")(stack(linear(width)(x))))

    assert_mup_deviations(make, hidden="calls")


def with_vector(make_init):
    def make(width):
        def forward(x):
            h = hk.Linear(width, name="first")(x)
            h = hk.RMSNorm(-1, scale_init=make_init(width, h))(h)
            return hk.Linear(24, name="head")(h)

        return transform(forward)

    return make


@pytest.mark.parametrize("wrap_it", [lambda init: init, lambda init: lambda *args: init(*args)])
def test_the_mean_is_kept(wrap_it):
    make = with_vector(lambda width, _: wrap_it(INIT.RandomNormal(width**-0.5, mean=1.0)))
    params, _ = hka.split(mup.wrap(make(256), hka.describe(make(16), X), HEAD).init(KEY, X))
    scale = np.asarray(params["rms_norm"]["scale"])
    assert (scale.mean(), scale.std()) == pytest.approx((1, 0.25), rel=0.1)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (with_vector(lambda w, h: lambda *_: 1 / h.std(0)), "activations"),
        (with_vector(lambda w, h: INIT.Constant(1 / h.std())), "activations"),
        (with_vector(lambda w, h: INIT.RandomNormal(1 / jnp.sqrt(w))), "JAX array"),
        (with_vector(lambda w, h: INIT.Constant(1 / w)), "fixed, with a size of 0.0156"),
        (
            with_vector(lambda w, h: normal_over(lambda s: 1) if w == 8 else Private(w)),
            "something else",
        ),
        (
            under_creator(lambda create, shape, *args: create(shape, *args[:2]) / shape[0]),
            "creator",
        ),
        (lambda width: mlp(width, INIT.RandomUniform(0, 1)), "mean is not zero"),
        (lambda width: mlp(width, jnp.ones), "fixed"),
    ],
)
def test_an_initializer_that_cannot_be_scaled_is_refused_until_it_is_kept(make, reason):
    base = hka.describe(make(8), X)
    with pytest.raises(ValueError, match=f"initializer of.*{reason}"):
        hka.describe(mup.wrap(make(64), base, HEAD), X)
    hka.describe(mup.wrap(make(64), hka.retag(base, where(), mup_keep_init=True), HEAD), X)


def test_fixed_values_of_the_right_size_are_left_alone():
    def make(width):
        def forward(x):
            waves = np.sin(np.arange(8)[:, None] * np.linspace(0.1, 1, width)).astype("f4")
            x = hk.Linear(width)(x) + hk.Embed(8, width, w_init=INIT.Constant(waves))(np.arange(8))
            x = hk.Linear(
                width, w_init=INIT.Identity(), b_init=lambda *a: 0.1 * jnp.ones(*a), name="skip"
            )(x)
            return hk.Linear(24, w_init=jnp.zeros, name="head")(x)

        return transform(forward)

    params, _ = hka.split(mup.wrap(make(64), hka.describe(make(16), X), HEAD).init(KEY, X))
    plain = make(64).init(KEY, X)
    assert_identical(*[[tree[m] for m in ("embed", "skip", "head")] for tree in (params, plain)])


def test_each_block_of_an_lstms_rows_has_its_own_scale_and_rate():
    make, x, _ = FAMILIES["lstm"]
    params, aux = hka.split(under_mup("lstm", 16, 256).init(KEY, x))
    aux = hka.from_json(hka.to_json(aux))
    w, base = (np.asarray(p["lstm/linear"]["w"]) for p in (params, make(16).init(KEY, x)))
    assert (w[:5].std(), w[5:].std()) == pytest.approx((base.std(), base.std() / 4), rel=0.05)
    ones = jax.tree.map(np.ones_like, params)
    for tx, of_input, of_state in [(mup.adam(aux, 1), 1, 1 / 16), (mup.sgd(aux, 1), 16, 1)]:
        rows = -jax.jit(tx.update)(ones, tx.init(ones))[0]["lstm/linear"]["w"][:, 0]
        np.testing.assert_allclose(rows, [of_input] * 5 + [of_state] * 256, rtol=1e-4)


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


def describe_wide(make, readout=HEAD, x=X, wide_x=None):
    base = hka.infer_from_use(hka.describe(make(8), x), make(8), x)
    return hka.describe(mup.wrap(make(32), base, readout), x if wide_x is None else wide_x)


def test_an_input_that_grows_only_in_part_is_refused():
    def joined(width):
        def forward(x):
            h = jnp.concatenate([x, hk.Linear(width)(x)], -1)
            return hk.Linear(24, name="head")(hk.Linear(width, name="joined")(h))

        return transform(forward)

    def fixed_state(width):
        core = lambda h: hk.LSTM(4)(h, hk.LSTMState(X[:, :4], X[:, :4]))[0]
        return transform(lambda x: hk.Linear(24, name="head")(core(hk.Linear(width)(x))))

    for make, path in [(joined, "joined/w"), (fixed_state, "lstm/linear/w")]:
        with pytest.raises(ValueError, match=f"{path}.*no layer's output explains"):
            describe_wide(make)


@pytest.mark.parametrize("size", [7, 20])  # 20 is just as much larger as the width is.
@pytest.mark.parametrize("family", ["mlp", "lstm", "gru"])
def test_a_base_with_another_input_size_is_refused(family, size):
    make, x, _ = FAMILIES[family]
    with pytest.raises(ValueError, match="input of the same size"):
        describe_wide(make, x=x, wide_x=normal(*x.shape[:-1], size))


@pytest.mark.parametrize("core", [hk.LSTM, hk.GRU, hk.VanillaRNN])
def test_a_core_may_take_its_state_as_an_argument(core):
    def make(width):
        model = transform(lambda x, state: hk.Linear(24, name="head")(core(width)(x, state)[0]))
        return model, transform(lambda: core(width).initial_state(len(X))).apply({})

    (narrow, narrow_state), (wide, wide_state) = make(8), make(32)
    model = mup.wrap(wide, hka.describe(narrow, X, narrow_state), HEAD)
    assert hka.describe(model, X, wide_state)["head"]["w"].tags["mup_in"] == 4


@pytest.mark.parametrize(
    "change", [lambda w: w / jnp.sqrt((w**2).mean()), jnp.tanh, lambda w: w + 1]
)
def test_a_readout_that_a_getter_changes_is_refused(change):
    def make(width):
        def forward(x):
            x = hk.Linear(width)(x)
            with hk.custom_getter(lambda next_getter, value, _: next_getter(change(value))):
                return hk.Linear(24, name="head")(x)

        return transform(forward)

    with pytest.raises(ValueError, match=r"head/w.*changed before it is used"):
        describe_wide(make)


@pytest.mark.parametrize(
    "read_out",
    [
        lambda h, table, ids: h @ table.T,
        lambda h, table, ids: hk.RMSNorm(-1)(mup.readout(h)) @ table.T,
        lambda h, table, ids: mup.readout(h) @ table.T + h @ table.T,
        lambda h, table, ids: jnp.einsum("btd,bsd->bts", h, table[ids]),
    ],
)
def test_a_tied_readout_must_be_marked_even_beside_a_head(read_out):
    def make(width, transform=transform):
        def forward(ids):
            embed = hk.Embed(24, width)
            h = hk.Linear(width)(embed(ids))
            return read_out(h, embed.embeddings, ids), hk.Linear(1, name="head")(h)

        return transform(forward)

    with pytest.raises(ValueError, match=r"embed/embeddings.*mup\.readout"):
        describe_wide(make, x=TOKENS)

    several = lambda width: make(width, lambda f: hk.multi_transform(lambda: (f, {"run": f})))
    model = mup.wrap(several(32), hka.describe(several(8), TOKENS), HEAD)
    with pytest.raises(ValueError, match=r"embed/embeddings.*mup\.readout"):
        model.apply["run"](like(hka.describe(model, TOKENS)), None, TOKENS)


def test_a_head_that_also_embeds_is_refused():
    def make(width):
        def forward(ids):
            head = hk.Linear(24, name="head")
            head(jnp.zeros(width))
            return head(hk.Linear(width)(head.params_dict()["head/w"].T[ids]))

        return transform(forward)

    with pytest.raises(ValueError, match=r"head/w.*also serves as an input layer"):
        describe_wide(make, x=TOKENS)


@pytest.mark.parametrize("family", cases(["mlp", "transformer", "tied", "by_hand"], ["tied"]))
def test_folded_parameters_give_the_same_output_in_the_plain_model(family):
    make, x, _ = FAMILIES[family]
    model = under_mup(family, 8, 32)
    aux = hka.from_json(hka.to_json(hka.describe(model, x)))
    params = jax.tree.map(lambda value: 0.3 * np.asarray(value), like(aux))
    expected, plain = jax.jit(model.apply)(params, x), jax.jit(make(32).apply)
    np.testing.assert_allclose(plain(mup.fold(params, aux), x), expected, atol=1e-4)
    assert not np.allclose(plain(params, x), expected, atol=1e-2)


def test_fold_says_why_it_cannot():
    aux = hka.describe(under_mup("two_readouts", 8, 32), TOKENS)
    with pytest.raises(ValueError, match=r"the readout in '~'.*Serve with"):
        mup.fold(like(aux), aux)
    plain = hka.describe(mlp(8), X)
    with pytest.raises(ValueError, match="no muP multipliers"):
        mup.fold(like(plain), plain)


def test_what_retag_set_on_the_base_carries_over():
    def make(width):
        def forward(x):
            with hka.tag(width=width, group="model"):
                return hk.Linear(24, name="head")(hk.Linear(width)(x))

        return transform(forward)

    base = hka.retag(
        hka.describe(make(8), X), where(path="head/w"), axes=("a", "b"), group="own", note=1
    )
    info = hka.describe(mup.wrap(make(32), base, HEAD), X)["head"]["w"]
    assert info.axes == ("a", "b")
    assert info.tags == {"width": 32, "group": "own", "note": 1, "mup_in": 4.0, "mup_out": 1.0}


@pytest.mark.parametrize("optimizer", [mup.adam, mup.adamw, mup.sgd])
def test_the_optimizers_work_under_inject_hyperparams(optimizer):
    aux = hka.describe(under_mup("mlp", 8, 32), X)
    params = like(aux)
    injected, plain = optax.inject_hyperparams(optimizer)(aux, 0.1), optimizer(aux, 0.5)
    state = optax.tree.set(injected.init(params), learning_rate=jnp.float32(0.5))
    chex.assert_trees_all_close(
        jax.jit(injected.update)(params, state, params)[0],
        jax.jit(plain.update)(params, plain.init(params), params)[0],
        rtol=1e-4,
    )

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import haiku_aux as hka
from tests.catalogue import CALLS
from tests.models import KEY, TOKENS, assert_identical, cases, flat, normal, transformer
from tests.situations import SITUATIONS, layer
from tests.test_table import KINDS, X, model_of, oracle

INIT = hk.initializers


def assert_same_result(actual, expected):
    assert_identical(actual, expected)
    kinds = lambda tree: [(type(x), getattr(x, "weak_type", None)) for x in jax.tree.leaves(tree)]
    assert kinds(actual) == kinds(expected)


@pytest.mark.parametrize(
    "situation",
    cases(sorted(SITUATIONS), quick=[s for s in SITUATIONS if s.startswith("around")][::2]),
)
def test_every_situation_with_its_forward_value(situation):
    expected = oracle(situation, "eager")[:2]
    assert_same_result(hka.fast_init(model_of(situation), KEY, X), expected)
    model = hka.wrap(model_of(situation))
    boxed, state = hka.fast_init(model, KEY, X)
    params, aux = hka.split(boxed)
    assert_same_result((params, state), expected)
    assert list(flat(params)) == list(flat(expected[0])) and aux == hka.describe(model, X)


def batch_norms(x):
    for _ in range(3):
        x = jax.nn.gelu(hk.BatchNorm(True, True, 0.9)(hk.Conv2D(7, 3)(x), is_training=True))
    return x


def data_dependent(x):
    x = jax.nn.softmax(layer(x)) / 3 + jnp.linalg.norm(x)
    hk.get_parameter("mean", [3], init=lambda *_: x.mean(0))
    hk.get_parameter("scale", [3], init=lambda *_: 1 / jax.nn.softplus(x).std(0))


def initializers(x):
    inits = [
        INIT.Constant(0.1), INIT.Identity(0.3), INIT.Orthogonal(), INIT.RandomNormal(0.3, 0.7),
        INIT.RandomUniform(-0.3, 0.9), INIT.TruncatedNormal(0.3, 0.1), INIT.VarianceScaling(2.0),
        lambda shape, dtype: jax.nn.initializers.he_normal()(hk.next_rng_key(), shape, dtype),
        lambda shape, dtype: jnp.full(shape, 0.1), lambda shape, dtype: np.full(shape, 0.1),
        lambda shape, dtype: jnp.asarray(np.full(shape, 0.1), dtype),
        lambda shape, dtype: jnp.linspace(0.1, 7, 35).reshape(shape) ** 0.3,
    ]  # fmt: skip
    for index, init in enumerate(inits):
        hk.get_parameter(f"single{index}", [5, 7], jnp.float32, init)
        if index != 2:  # There is no QR in half precision.
            hk.get_parameter(f"half{index}", [5, 7], jnp.bfloat16, init)
    hk.get_parameter("scalar", [], init=jnp.ones)
    hk.get_parameter("weak", [], init=lambda *_: jnp.asarray(0.1))
    hk.set_state("python", 3)


MODELS = {
    "batch_norms": (batch_norms, normal(3, 5, 5, 3)),
    "data_dependent": (data_dependent, normal(70, 3)),
    "initializers": (initializers, X),
    "unstacked": (transformer(), TOKENS),
    "stacked": (transformer(stacked=True), TOKENS),
    **{name: CALLS[name] for name in ("GRU", "VectorQuantizer", "GroupNorm")},
}


@pytest.mark.parametrize("name", cases(MODELS, quick=["batch_norms", "data_dependent", "GRU"]))
def test_bit_for_bit(name):
    forward, x = MODELS[name]
    model = hk.transform_with_state(forward)
    for rng in (KEY, 7, jax.random.PRNGKey(3)):
        assert_same_result(hka.fast_init(model, rng, x), model.init(rng, x))


@pytest.mark.parametrize("kind", ["numpy", "computed", "two_keys"])
def test_any_aux(kind):
    model = hka.wrap(hk.transform(layer), KINDS[kind][0])
    assert_same_result(hka.fast_init(model, KEY, X), model.init(KEY, X))


def test_the_forward_pass_does_not_run_and_other_arguments_pass_through():
    def forward(x, mode, *, train):
        assert (mode, train) == ("text", True)
        return jax.pure_callback(lambda x: 1 / 0, x, layer(x))

    abstract = jax.ShapeDtypeStruct(X.shape, X.dtype)
    for x in (X, abstract):
        params = hka.fast_init(hk.transform(forward), KEY, x, "text", train=True)
        assert_identical(params, hk.transform(layer).init(KEY, X))
    with pytest.raises(ValueError, match="Pass real arrays"):
        hka.fast_init(hk.transform(data_dependent), KEY, abstract)


def test_a_stack_loses_its_forward_pass():
    def body(x):
        return layer(x) + jax.pure_callback(lambda x: 1 / 0, x, x)

    stack = lambda f: hk.transform(lambda x: hk.layer_stack(2)(f)(x))
    assert_identical(hka.fast_init(stack(body), KEY, X), stack(layer).init(KEY, X))


@pytest.mark.exhaustive
def test_inside_jit_and_with_mup():
    make = lambda width: hk.transform(transformer(width, depth=1))
    model = hka.mup.wrap(make(16), hka.describe(make(8), TOKENS), hka.where(path="head/*"))
    assert_identical(hka.fast_init(model, KEY, TOKENS), model.init(KEY, TOKENS))
    plain = hk.transform(layer)
    assert_identical(
        jax.jit(lambda k: hka.fast_init(plain, k, X))(KEY), jax.jit(plain.init)(KEY, X)
    )


def test_an_init_that_cannot_be_traced():
    with pytest.raises(ValueError, match=r"cannot be traced.*model\.init"):
        hka.fast_init(hk.transform(lambda x: layer(x) if x.sum() > 0 else x), KEY, X)


def get(init, dtype=jnp.float32):
    return hk.get_parameter("w", [8], dtype, init)


def under_setting(setting, function):
    def forward(x):
        with setting():
            return function()

    return forward


def changed_in_place(x):
    scale, step = np.ones(3, np.float32), np.array(1, np.float32)
    product = lambda *args: jnp.ones(*args) * scale * step
    for index in range(3):
        hk.get_parameter(f"constant{index}", [3], init=INIT.Constant(scale))
        hk.get_parameter(f"product{index}", [3], init=product)
        scale *= 0.5
        step += 1


DEVICE = jax.devices()[-1]
ROWS = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P("d"))
PLACED = {
    "sharded_zeros": lambda x: get(lambda *args: jnp.zeros(*args, device=ROWS)),
    "ones_on_a_device": lambda x: get(lambda *args: jnp.ones(*args, device=DEVICE)),
    "like_a_placed_array": lambda x: get(
        lambda *_: jnp.zeros_like(jax.device_put(np.ones(8), ROWS))
    ),
    "inner_device": under_setting(lambda: jax.default_device(DEVICE), lambda: get(jnp.ones)),
    "inner_x64": under_setting(jax.enable_x64, lambda: get(INIT.RandomUniform(), jnp.float64)),
    "inner_x64_constant": under_setting(
        jax.enable_x64, lambda: get(lambda *_: jnp.asarray(np.full(8, 0.1)))
    ),
    "inner_disable_jit": under_setting(jax.disable_jit, lambda: get(jnp.ones)),
}


@pytest.mark.parametrize("name", PLACED)
def test_devices_and_settings_that_the_model_chooses(name):
    model = hk.transform(PLACED[name])
    actual, expected = hka.fast_init(model, KEY, X), model.init(KEY, X)
    assert_same_result(actual, expected)
    assert actual["~"]["w"].sharding == expected["~"]["w"].sharding
    with pytest.raises(ValueError, match="Pass real arrays"):
        hka.fast_init(model, KEY, jax.ShapeDtypeStruct(X.shape, X.dtype))


@pytest.mark.parametrize(
    "setting",
    [jax.disable_jit, jax.checking_leaks, jax.debug_nans, lambda: jax.default_device(DEVICE)],
)
def test_settings_around_the_call(setting):
    model = hk.transform(lambda x: -get(jnp.ones))
    with setting():
        actual, expected = hka.fast_init(model, KEY, X), model.init(KEY, X)
    assert_same_result(actual, expected)
    assert actual["~"]["w"].sharding == expected["~"]["w"].sharding


def test_a_key_on_another_device_takes_the_parameters_there():
    model, key = hk.transform(lambda x: get(INIT.RandomUniform())), jax.device_put(KEY, DEVICE)
    assert hka.fast_init(model, key, X)["~"]["w"].devices() == {DEVICE}


def test_a_numpy_array_that_is_changed_in_place():
    params = hka.fast_init(hk.transform(changed_in_place), KEY, X)["~"]
    assert [float(value[0]) for value in params.values()] == [1, 1, 0.5, 1, 0.25, 0.75]


def test_a_side_effect_that_needs_the_input_is_named():
    model = hk.transform(lambda x: (jax.debug.print("{}", x.sum()), get(jnp.ones)))
    with pytest.raises(ValueError, match=r"jax\.debug\.print"):
        hka.fast_init(model, KEY, jax.ShapeDtypeStruct(X.shape, X.dtype))


def test_describe_and_wrap_leak_no_tracer():
    model = hka.wrap(hk.transform(lambda x: hk.layer_stack(2)(layer)(x)))
    with jax.checking_leaks():
        assert hka.describe(model, X) == hka.split(jax.eval_shape(model.init, KEY, X))[1]

import itertools

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import haiku_aux as hka
from haiku_aux._fast import draws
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


def get(init, dtype=jnp.float32, name="w"):
    return hk.get_parameter(name, [8], dtype, init)


def keep(value, name="w"):
    return hk.get_parameter(name, value.shape, value.dtype, lambda *_: value)


READS = {
    "bool": lambda y: 2.0 if y.sum() > 0 else 3.0,
    "float": lambda y: float(y.sum()),
    "item": lambda y: y.sum().item(),
    "index": lambda y: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6][y.argmax()],
    "numpy": lambda y: np.median(np.asarray(y)),
    "list": lambda y: y.block_until_ready().tolist()[0][0],
    "in_a_loop": lambda y: jax.lax.fori_loop(0, 2, lambda _, c: c + np.asarray(y).max(), 0.0),
}


@pytest.mark.parametrize("name", READS)
def test_an_init_that_reads_values_in_python(name):
    model = hk.transform(lambda x: get(INIT.Constant(READS[name](layer(x)))))
    assert_same_result(hka.fast_init(model, KEY, X), model.init(KEY, X))
    with pytest.raises(ValueError, match=r"cannot be traced.*real arrays"):
        hka.fast_init(model, KEY, jax.ShapeDtypeStruct(X.shape, X.dtype))


def test_indexing_by_the_input_or_closing_over_it_needs_no_values():
    def forward(x):
        y = layer(x)
        jax.jit(lambda z: z / y)(1.0)
        return y[x.argmax()], y[x.argmax(1)], jnp.roll(y, x.argmax()), y ** x.argmax()

    actual = hka.fast_init(hk.transform(forward), KEY, jax.ShapeDtypeStruct(X.shape, X.dtype))
    assert_identical(actual, hk.transform(layer).init(KEY, X))


def with_a_reference(y):
    reference = jax.new_ref(y)
    reference[0] += 1
    before = reference[...]
    reference[1] *= 3
    return before + reference[...]


def looped(y):
    first, both = jax.lax.scan(lambda c, row: ((c[0] + row, c[1] * row), c), (y[0], y[1]), y)
    keep(first[0], "early")
    # Enough parameters that the early result is computed before the rest is asked for.
    for index in range(10):
        get(jnp.ones, name=f"between{index}")
    return both[1]


def in_a_loop(function):
    return lambda x: jax.lax.fori_loop(0, 2, lambda _, x: function(x), x)


def dividing(transform, y):
    """XLA multiplies by the inverse of a constant."""
    number, vector = jnp.sqrt(7 + y[0, 0] ** 2), jnp.sqrt(jnp.arange(99.0) + y[0, 0] ** 2)
    return jnp.stack([transform(lambda x, by=by: x / by)(normal(1, 99)) for by in (number, vector)])


USES = {
    "concrete_exponent": lambda y: y ** jnp.asarray(7),
    "concrete_bounds": lambda y: jax.lax.fori_loop(0, jnp.asarray(3), lambda i, c: c * 0.3 + i, y),
    "cond": lambda y: jax.lax.cond(y.sum() > 0, lambda: (y * 0.3 + 1, y), lambda: (-y, y))[0],
    "remat": lambda y: jax.checkpoint(lambda y: (y * 0.3 + 0.7, y.sum()))(y)[0],
    "scatter": lambda y: y.at[jnp.array([0, 0]), 1].add(0.3),
    "solve": lambda y: jnp.linalg.solve(y.T @ y + jnp.eye(3), y.T),
    "donation": lambda y: jax.jit(lambda a: a * 0.3 + 1, donate_argnums=0)(y + 1),
    "closed_over_by_jit": lambda y: dividing(jax.jit, y),
    "closed_over_in_a_loop": lambda y: dividing(lambda f: in_a_loop(jax.jit(f)), y),
    "closed_over_by_vmap": lambda y: dividing(lambda f: jax.jit(jax.vmap(f)), y),
    "closed_over_by_a_loop": lambda y: dividing(lambda f: jax.jit(in_a_loop(f)), y),
    "reference": with_a_reference,
    "a_loop_read_twice": looped,
}


@pytest.mark.parametrize(
    "name", cases(USES, quick=["concrete_exponent", "closed_over_in_a_loop", "a_loop_read_twice"])
)
def test_a_parameter_that_is_computed_from_the_forward_pass(name):
    model = hk.transform(lambda x: keep(USES[name](layer(x))))
    assert_same_result(hka.fast_init(model, KEY, X), model.init(KEY, X))


def random_model(seed):
    """Enough parameters that some are computed while the model still runs, under its settings."""
    inits = [INIT.RandomNormal(0.3, 0.1), INIT.TruncatedNormal(0.2), jnp.zeros, INIT.Constant(0.3)]

    def forward(x):
        random, names = np.random.default_rng(seed), map(str, itertools.count())
        new = lambda *shape: hk.get_parameter(next(names), shape, init=random.choice(inits))
        affine = lambda x: (x * new(3) + new() + new(2, 3)).astype(jnp.float32)
        under = lambda setting: lambda x: under_setting(setting, lambda: affine(x))(x)
        noisy = lambda carry, _: (hk.dropout(hk.next_rng_key(), 0.2, carry), None)
        steps = [
            affine,
            lambda x: hk.BatchNorm(True, True, 0.9)(x, is_training=True),
            lambda x: hk.scan(noisy, affine(x), None, length=2)[0],
            lambda x: affine(x) / float(abs(x).max() + 1),
            hk.remat(affine),
            under(jax.enable_x64),
            under(lambda: jax.threefry_partitionable(False)),
            under(jax.ensure_compile_time_eval),
        ]
        with hka.attach(lambda ctx: ctx.name):
            for step in random.choice(steps, 8):
                x = step(x)
        hk.set_state("output", x)

    return hk.transform_with_state(forward)


@pytest.mark.parametrize("seed", cases(range(12), quick=[0]))
def test_a_random_model(seed):
    model = random_model(seed)
    assert_same_result(hka.fast_init(model, KEY, X), model.init(KEY, X))


def test_equal_scalars_have_buffers_of_their_own():
    def forward(x):
        for name in "ab":
            hk.get_parameter(name, [], init=jnp.zeros)
            keep(jax.device_put(jnp.ones(())), f"moved_{name}")

    params = hka.fast_init(hk.transform(forward), KEY, X)["~"]
    assert len({value.unsafe_buffer_pointer() for value in params.values()}) == 4


def test_an_array_that_the_model_keeps_is_explained_by_jax():
    kept = []
    hka.fast_init(hk.transform(lambda x: kept.append(layer(x))), KEY, X)
    with pytest.raises(jax.errors.UnexpectedTracerError):
        kept[0] + 1


SAMPLERS = {
    "normal": lambda key, *like: jax.random.normal(key, *like),
    "truncated": lambda key, *like: jax.random.truncated_normal(key, -1.5, 2, *like),
    "uniform": lambda key, *like: jax.random.uniform(key, *like, -0.3, 0.9),
}


def drawing(sampler, shapes, dtype=jnp.float32):
    def forward():
        for index, shape in enumerate(shapes):
            keep(sampler(hk.next_rng_key(), shape, dtype), f"w{index}")

    return hk.transform(forward)


@pytest.fixture
def lengths_drawn(monkeypatch):
    lengths, flat_draw = set(), draws._flat_draw
    spy = lambda distribution, length: lengths.add(length) or flat_draw(distribution, length)
    monkeypatch.setattr(draws, "_flat_draw", spy)
    return lengths if jax.default_backend() == "cpu" else pytest.skip("Draws are shared on CPUs.")


@pytest.mark.parametrize(
    "name, dtype",
    cases(
        list(itertools.product(SAMPLERS, ["float32", "bfloat16", "float16", "float64"])),
        quick=[("truncated", "float32")],
    ),
)
def test_draws_of_any_shape_are_cut_from_the_longest(name, dtype, lengths_drawn):
    random = np.random.default_rng(list(f"{name}{dtype}".encode()))
    shapes = [tuple(random.integers(1, 20, rank).tolist()) for rank in (0, 2, 3)] + [(301, 67)]
    model = drawing(SAMPLERS[name], shapes, dtype)
    with jax.enable_x64(dtype == "float64"):
        assert_same_result(hka.fast_init(model, KEY), model.init(KEY))
    assert lengths_drawn == {301 * 67}


def test_a_shape_gets_its_own_program_once_sharing_wastes_too_much(lengths_drawn, monkeypatch):
    monkeypatch.setattr(draws, "_MOST_WASTED", 250)
    hka.fast_init(drawing(SAMPLERS["uniform"], [(100,), (90,), (90,), (8,), (8,), (8,)]), KEY)
    assert lengths_drawn == {100, 8}


@jax.jit
def _normal(key):
    return jax.random.normal(key, (2, 3)).T


NOT_CUT = {
    "a_namesake": (lambda key, *_: _normal(key), KEY),
    "bounds_by_column": (lambda k, s, d: jax.random.uniform(k, s, d, jnp.arange(3.0), 9), KEY),
    "mapped": (lambda k, s, d: jax.vmap(jax.random.normal)(jax.random.split(k, s[0])), KEY),
    "complex": (lambda key, shape, _: jax.random.normal(key, shape, jnp.complex64), KEY),
    "another_generator": (SAMPLERS["normal"], jax.random.key(0, impl="rbg")),
}


@pytest.mark.parametrize("name", cases([*NOT_CUT, "old_layout"], quick=["a_namesake"]))
def test_other_draws_are_not_cut(name, lengths_drawn):
    sampler, key = NOT_CUT.get(name, (SAMPLERS["normal"], KEY))
    model = drawing(sampler, [(2, 3), (5, 3)])
    with jax.threefry_partitionable(name != "old_layout"):
        assert_same_result(hka.fast_init(model, key), model.init(key))
    assert not lengths_drawn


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


def sharded_with_a_closure(x):
    scale = get(INIT.RandomUniform(), name="v")
    function = lambda rows: rows * scale.sum() + 0.3
    return keep(
        jax.shard_map(function, mesh=ROWS.mesh, in_specs=ROWS.spec, out_specs=ROWS.spec)(scale)
    )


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
    "inner_generator": under_setting(
        lambda: jax.threefry_partitionable(False), lambda: get(INIT.RandomUniform())
    ),
    "shard_map": sharded_with_a_closure,
    "pmap": lambda x: keep(jax.pmap(lambda row: row * 0.3 + 1)(get(jnp.ones, name="v"))),
}


@pytest.mark.parametrize("name", PLACED)
def test_devices_and_settings_that_the_model_chooses(name):
    def forward(x):
        # The first must be made under the outer settings. The second must be drawn only once.
        get(INIT.RandomUniform(), name="before")
        get(lambda *_: random.normal(size=8), name="numpy")
        PLACED[name](x)
        get(jnp.ones, name="after")

    model = hk.transform(forward)
    random = np.random.default_rng(0)
    expected = model.init(KEY, X)
    random = np.random.default_rng(0)
    actual = hka.fast_init(model, KEY, jax.ShapeDtypeStruct(X.shape, X.dtype))
    assert_same_result(actual, expected)
    for key in ("before", "w", "after"):
        assert actual["~"][key].sharding == expected["~"][key].sharding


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


def test_a_debugging_mode_needs_real_arrays():
    with jax.debug_nans(), pytest.raises(ValueError, match=r"debugging mode.*Pass real arrays"):
        hka.fast_init(hk.transform(layer), KEY, jax.ShapeDtypeStruct(X.shape, X.dtype))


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

"""Pins what we assume of other libraries' insides, so that a new release fails here first."""

import concurrent.futures
import gc
import weakref

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend import core

import haiku_aux as hka
from haiku_aux._capture import haiku_internals, jax_internals
from haiku_aux._fast.recorder import Recorder
from haiku_aux._fast.runner import Runner
from haiku_aux.optim import _optax_internals as optax_internals
from tests.models import KEY, Calls, transparent_stack
from tests.situations import gated, half_precision, layer

X = jnp.ones((2, 3))


def test_depth_and_init_are_seen_through_nested_transforms():
    def look():
        seen.append((haiku_internals.transform_depth(), haiku_internals.inside_any_init()))

    seen = []
    model = hk.transform(lambda: hk.transform(look).apply({}, None))
    look()
    model.apply(model.init(KEY), None)
    assert seen == [(0, False), (2, True), (2, False)]


def test_hooks_are_listed_without_mixed_precision():
    def forward(x):
        with half_precision(), hk.custom_getter(gated):
            Calls()(lambda x: seen.extend(haiku_internals.parameter_hooks()), layer(x))

    seen = []
    hk.transform(forward).init(KEY, X)
    assert seen == [gated]


def test_a_token_lives_as_long_as_its_init():
    def forward(x):
        token = haiku_internals.transform_token
        tokens.append(weakref.ref(token()))
        hk.cond(True, lambda: same.append(tokens[0]() is token()), lambda: None)

    tokens, same = [], []
    hk.transform(forward).init(KEY, X)
    gc.collect()
    assert same == [True] and tokens[0]() is None


def store_a_box():
    with hk.custom_getter(lambda next_getter, value, _: next_getter(value.param)):
        hk.get_parameter("w", [], init=lambda *_: hka.ParamAndAux(np.ones(()), "aux"))


def test_stored_boxes_can_be_unboxed():
    model = hk.transform(lambda: (store_a_box(), haiku_internals.unbox_stored_params()))
    assert model.init(KEY) == {"~": {"w": 1}}


def test_boxes_can_be_hidden_from_get_params_alone():
    def forward():
        store_a_box()
        haiku_internals.hide_boxes_from_get_params()
        assert hk.get_params() == {"~": {"w": 1}}

    assert hk.transform(forward).init(KEY)["~"]["w"].aux == "aux"


def test_a_creator_can_be_added_after_the_others_for_one_parameter():
    def logging(name):
        return lambda next_creator, *args: calls.append(name) or next_creator(*args[:3])

    def outer(next_creator, shape, dtype, init, context):
        haiku_internals.add_innermost_creator(next_creator, logging("added"))
        return next_creator(shape, dtype, init)

    def forward(x):
        with hk.custom_creator(outer), hk.custom_creator(logging("inner")):
            layer(x)

    calls = []
    hk.transform(forward).init(KEY, X)
    assert calls == ["inner", "added"] * 2


def test_describe_passes_haikus_check_of_jax_usage():
    init = lambda shape, dtype: jax.random.normal(hk.next_rng_key(), shape, dtype)
    model = hk.transform(lambda: hk.get_parameter("w", [2], init=init))
    before = hk.experimental.check_jax_usage(True)
    try:
        assert hka.describe(model)["~"]["w"].shape == (2,)
    finally:
        hk.experimental.check_jax_usage(before)


def test_tabulate_is_recognised():
    seen = []
    hk.experimental.tabulate(lambda x: seen.append(haiku_internals.inside_tabulate()) or layer(x))(
        X
    )
    assert seen == [False, True]


def test_an_enclosing_scan_is_recognised():
    def kind(carry, size, **options):
        def step(carry, _):
            seen.append(haiku_internals.kind_of_enclosing_scan(size))
            return carry, None

        seen = []
        hk.transform(lambda: hk.scan(step, carry, jnp.arange(3), **options)).init(KEY)
        return seen[0]

    assert (kind(X, 3), kind(X, 3, reverse=True)) == ("sequential", "reversed")
    assert kind(X, 4) == kind((), 3) == "unknown"


def test_lifts_are_recognised():
    inner = hk.transform(lambda x: inside.append(haiku_internals.inside_lifted_init()) or layer(x))
    seen, inside = [], []

    def spy(call, args, kwargs, context):
        result, lifter = call(*args, **kwargs), context.module
        if haiku_internals.is_lift(lifter) and context.method_name == "__call__":
            names = haiku_internals.unstacked_names(lifter, ["z", "a"], result[0])
            given = haiku_internals.lifted_function(lifter) is inner.init
            kind = haiku_internals.kind_of_lifted_stack(lifter)
            seen.append((haiku_internals.lift_prefix(lifter), given, names, kind))
        return result

    def forward(x):
        with hk.intercept_methods(spy):
            inner.apply(hk.lift(inner.init, name="up")(KEY, x), None, x)
            transparent_stack(2)(lambda x: hk.Linear(3, name="a")(hk.Linear(3, name="z")(x)))(x)

    hk.transform(forward).init(KEY, X)
    names = [{"a": f"layer_{i}/a", "z": f"layer_{i}/z"} for i in range(2)]
    assert seen == [("up/", True, None, "unknown"), ("", False, names, "sequential")]
    assert inside == [True, False]


def test_an_init_that_a_cache_could_skip_is_recognised():
    plain = hk.transform(layer)
    jitted = hk.Transformed(jax.jit(plain.init), plain.apply)
    for adapt in (lambda model: model, hk.with_empty_state, hk.without_apply_rng):
        assert haiku_internals.always_runs_python(adapt(plain).init)
        assert not haiku_internals.always_runs_python(adapt(jitted).init)


@pytest.fixture
def recorder():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        yield Recorder(Runner(pool))


def test_one_call_is_recorded_for_each_program_of_eager_jax(recorder):
    with core.set_current_trace(recorder):
        result = jax.nn.relu(jnp.mean(X))
        keys = list(jax.random.split(KEY, 3))
    assert result.call.args[0].call.args == [X] and result.call.operation.jaxpr
    assert len({key.call for key in keys}) == 1
    mean, *keys = recorder.compute([result, *keys])
    assert mean == 1 and keys == list(jax.random.split(KEY, 3))


@pytest.mark.parametrize("device", [None, jax.devices()[-1]])
@pytest.mark.parametrize(
    "make",
    [jnp.zeros, jnp.arange, jnp.asarray, jnp.eye, lambda n, **to: jnp.full(n, X.sum(), **to)],
)
def test_a_choice_of_device_is_seen(recorder, make, device):
    with core.set_current_trace(recorder):
        result = make(3, device=device)
    (actual,), expected = recorder.compute([result]), make(3, device=device)
    assert (actual.sharding, actual.committed) == (expected.sharding, expected.committed)


def test_compile_time_evaluation_gives_real_arrays(recorder):
    with core.set_current_trace(recorder):
        lazy = X + 1
        with jax.ensure_compile_time_eval():
            assert not isinstance(X + 1, jax.core.Tracer) and isinstance(lazy + 1, jax.core.Tracer)


def test_shapes_only_reuses_tracers_of_the_right_type():
    def function(x):
        shapes_only = jax_internals.ShapesOnly()
        with shapes_only.active():
            assert x + x is x + x
            assert shapes_only.before_casts(jax.device_put(x.astype("int8"))) is x
            made = []
            step = lambda carry, _: (carry, made.append(shapes_only.blank([4], "int8")))
            jax.lax.scan(step, 0, length=2)
            return x + x, x[0] + x[0], x.astype("int8") + 1, made[0] + 1

    found = [(x.shape, x.dtype) for x in jax.eval_shape(function, X)]
    assert found == [((2, 3), "float32"), ((3,), "float32"), ((2, 3), "int8"), ((4,), "int8")]


def test_is_eager():
    is_eager = jax_internals.is_eager
    assert is_eager() and not jax.jit(is_eager)() and not jax.vmap(is_eager, axis_size=1)()


def test_the_array_behind_vmap_is_found():
    seen = []
    look = lambda x: seen.append(jax_internals.before_vmap(x))
    jax.vmap(jax.vmap(look))(X)
    jax.vmap(look, 1)(X)
    assert [(whole is X, axes) for whole, axes in seen] == [(True, 2), (False, 0)]


def test_the_argument_that_a_primitive_rejects_is_found():
    box = hka.ParamAndAux(1.0, None)
    with pytest.raises((TypeError, ValueError)) as error:
        jax.lax.exp(box)
    assert any(value is box for value in jax_internals.rejected_arguments(error.value))


def test_the_placeholder_of_tree_map_params_is_recognised():
    seen = []
    optax.tree_map_params(lambda p: seen.append(optax_internals.is_params_placeholder(p)), id, None)
    assert seen == [True] and not optax_internals.is_params_placeholder({})


def test_adafactors_column_moment_is_recognised():
    state = jax.eval_shape(optax.adafactor(min_dim_size_to_factor=2).init, X)
    leaves = jax.tree.leaves_with_path(state)
    assert [x.shape for path, x in leaves if optax_internals.is_column_moment(path)] == [(3,)]


def test_the_name_of_an_unnamed_pmap_axis():
    seen = []
    look = lambda x: seen.extend(jax.sharding.get_abstract_mesh().manual_axes)
    jax.eval_shape(jax.pmap(look), X)
    assert seen == [jax_internals.UNNAMED_PMAP_AXIS]


def test_a_value_is_made_to_vary_just_once():
    def body(x):
        return jax_internals.varying(jax_internals.varying(x, "i"), "i")

    mesh, whole = jax.sharding.Mesh(jax.devices()[:2], "i"), jax.P()
    with pytest.raises(ValueError, match="out_specs"):
        jax.eval_shape(jax.shard_map(body, mesh=mesh, in_specs=whole, out_specs=whole), X)


def test_the_arguments_of_a_scan_are_counted():
    def loop(fixed, carry, xs):
        return jax.lax.scan(lambda c, x: ((c[0] + fixed, c[1] + x), x), (carry, carry), xs)

    (eqn,) = jax.make_jaxpr(loop)(X[0], X[0], X).eqns
    assert jax_internals.scan_argument_counts(eqn) == (1, 2)

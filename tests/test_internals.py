"""Pins what we assume of Haiku's and JAX's insides, so that a new release fails here first."""

import gc
import weakref

import haiku as hk
import jax
import jax.numpy as jnp

from haiku_aux._core import internals, tracing
from tests.models import KEY, Calls, transparent_stack
from tests.situations import gated, half_precision, layer

X = jnp.ones((2, 3))


def test_depth_and_init_are_seen_through_nested_transforms():
    seen = []
    look = lambda: seen.append((internals.transform_depth(), internals.initializing()))
    model = hk.transform(lambda: hk.transform(look).apply({}, None))
    look()
    model.apply(model.init(KEY), None)
    assert seen == [(0, False), (2, True), (2, False)]


def test_hooks_are_listed_without_mixed_precision():
    def forward(x):
        with half_precision(), hk.custom_getter(gated):
            Calls()(lambda x: seen.extend(internals.parameter_hooks()), layer(x))

    seen = []
    hk.transform(forward).init(KEY, X)
    assert seen == [gated]


def test_an_anchor_lives_as_long_as_its_init():
    def forward(x):
        anchors.append(weakref.ref(internals.anchor()))
        hk.cond(True, lambda: same.append(anchors[0]() is internals.anchor()), lambda: None)

    anchors, same = [], []
    hk.transform(forward).init(KEY, X)
    gc.collect()
    assert same == [True] and anchors[0]() is None


def test_stored_parameters_can_be_replaced():
    def forward(x):
        layer(x)
        internals.map_stored(jnp.ndim)

    assert hk.transform(forward).init(KEY, X) == {"linear": {"w": 2, "b": 1}}


def test_tabulate_is_recognised():
    seen = []
    hk.experimental.tabulate(lambda x: seen.append(internals.tabulating()) or layer(x))(X)
    assert seen == [False, True]


def test_lifts_are_recognised():
    inner = hk.transform(lambda x: inside.append(internals.lifting()) or layer(x))
    seen, inside = [], []

    def spy(call, args, kwargs, context):
        result, lifter = call(*args, **kwargs), context.module
        if internals.is_lift(lifter) and context.method_name == "__call__":
            names = internals.unstacked_names(lifter, ["z", "a"], result[0])
            given = internals.lifted_function(lifter) is inner.init
            seen.append((internals.lift_prefix(lifter), given, names))
        return result

    def forward(x):
        with hk.intercept_methods(spy):
            inner.apply(hk.lift(inner.init, name="up")(KEY, x), None, x)
            transparent_stack(2)(lambda x: hk.Linear(3, name="a")(hk.Linear(3, name="z")(x)))(x)

    hk.transform(forward).init(KEY, X)
    names = [{"a": f"layer_{i}/a", "z": f"layer_{i}/z"} for i in range(2)]
    assert seen == [("up/", True, None), ("", False, names)]
    assert inside == [True, False]


def test_eager_calls_keeps_the_calls_that_tracing_opens():
    def function(x):
        with tracing.eager_calls(lambda primitive, params, args: seen.append(params["name"])):
            return jax.nn.relu(jnp.mean(x))

    seen = []
    assert [eqn.primitive.name for eqn in jax.make_jaxpr(function)(X).eqns] == ["jit", "jit"]
    assert seen == ["_mean", "relu"]


def test_shapes_only_reuses_tracers_of_the_right_type():
    def function(x):
        with tracing.shapes_only() as blank:
            assert x + x is x + x
            made = []
            jax.lax.scan(lambda c, _: (c, made.append(blank([4], "int8"))), 0, length=2)
            return x + x, x[0] + x[0], x.astype("int8") + 1, made[0] + 1

    found = [(x.shape, x.dtype) for x in jax.eval_shape(function, X)]
    assert found == [((2, 3), "float32"), ((3,), "float32"), ((2, 3), "int8"), ((4,), "int8")]


def test_is_eager():
    assert tracing.is_eager()
    assert not jax.jit(tracing.is_eager)() and not jax.vmap(tracing.is_eager, axis_size=1)()

"""Ways to use Haiku. Each takes `on`, which opens the annotating context or does nothing."""

import contextlib
import functools

import haiku as hk
import jax
import jax.numpy as jnp
import jmp

from tests.models import Calls, bfloat16_compute, hand_stack, transparent_stack

SITUATIONS = {}
BARE_RAISES = {}  # What bare `attach` must name in its error.


def situation(name=None, bare=None):
    def add(function):
        key = name or function.__name__
        SITUATIONS[key] = function
        if bare:
            BARE_RAISES[key] = bare
        return function

    return add


def layer(x):
    return jnp.tanh(hk.Linear(3)(x))


def named(x):
    return hk.Linear(3, name="shared")(x)


def lifted(lift, x, body=layer, transform=lambda init: init):
    inner = hk.transform(body)
    params = lift(transform(inner.init))(hk.next_rng_key(), x)
    return inner.apply(params, None, x)


def lifted_with_state(lift, x, body):
    inner = hk.transform_with_state(lambda x: hk.BatchNorm(True, True, 0.9)(body(x), True))
    init, updater = lift(inner.init)
    y, state = inner.apply(*init(hk.next_rng_key(), x), None, x)
    updater.update(state)
    return y


def ensemble(x, body):
    inner = hk.transform(body)
    keys = jax.random.split(hk.next_rng_key(), 4)
    params = hk.lift(jax.vmap(inner.init, (0, None)))(keys, x)
    return jax.vmap(inner.apply, (0, None, None))(params, None, x).mean(0)


def reusing(loop):
    return lambda f, x: loop(functools.partial(Calls(), f), x)


# Each is tried with the context around it, and with the context inside it.
COMBINATORS = {
    "plain": lambda f, x: f(f(x)),
    "scan": reusing(lambda f, x: hk.scan(lambda c, _: (f(c), None), x, None, length=3)[0]),
    "remat": lambda f, x: hk.remat(f)(hk.remat(f)(x)),
    "vmap": lambda f, x: hk.vmap(f, split_rng=False)(x),
    "cond": lambda f, x: hk.cond(x.sum() > 0, f, lambda x: -f(x), x),
    "switch": lambda f, x: hk.switch(1, [f, lambda x: -f(x), lambda x: 2 * f(x)], x),
    "grad": lambda f, x: hk.grad(lambda x: f(x).sum())(x),
    "fori_loop": reusing(lambda f, x: hk.fori_loop(0, 3, lambda i, x: f(x), x)),
    "eval_shape": lambda f, x: hk.eval_shape(f, x).size * f(x),
    "lift": lambda f, x: lifted(hk.lift, x, f),
    "transparent_lift": lambda f, x: lifted(hk.transparent_lift, x, f),
    "jitted_lift": lambda f, x: lifted(hk.lift, x, f, jax.jit),
    "lift_with_state": lambda f, x: lifted_with_state(hk.lift_with_state, x, f),
    "transparent_lift_with_state": lambda f, x: lifted_with_state(
        hk.transparent_lift_with_state, x, f
    ),
    "lifted_vmap": lambda f, x: ensemble(x, f),
    "layer_stack": lambda f, x: hk.layer_stack(2)(f)(hk.layer_stack(2)(f)(x)),
    "nested_stack": lambda f, x: hk.layer_stack(2)(lambda x: hk.layer_stack(4)(f)(x))(x),
    "transparent_stack": lambda f, x: transparent_stack(2)(f)(x),
    "remat_in_stack": lambda f, x: hk.layer_stack(2)(lambda x: hk.remat(f)(x))(x),
    "hand_stack": lambda f, x: hand_stack(2)(f)(x),
}


def under(on, function):
    def annotated(x):
        with on():
            return function(x)

    return annotated


for _name, _combine in COMBINATORS.items():
    situation(f"around_{_name}")(lambda on, x, c=_combine: under(on, lambda x: c(layer, x))(x))
    situation(f"inside_{_name}")(lambda on, x, c=_combine: c(under(on, layer), x))
BARE_RAISES["inside_hand_stack"] = "creator"


def standardise(next_getter, value, context):
    return next_getter(value - value.mean())


def gated(next_getter, value, context):
    return next_getter(2 * value if isinstance(value, jax.Array) else value)


def mapping(next_creator, shape, dtype, init, context):
    return jax.tree.map(lambda x: x + 1, next_creator(shape, dtype, init))


def drop_bias(next_creator, shape, dtype, init, context):
    return hk.DO_NOT_STORE if context.name == "b" else next_creator(shape, dtype, init)


def supply_bias(next_getter, value, context):
    return next_getter(jnp.ones(context.original_shape) if value is hk.DO_NOT_STORE else value)


@contextlib.contextmanager
def unstored_bias():
    with hk.custom_creator(drop_bias), hk.custom_getter(supply_bias):
        yield


HOOKS = {
    "bfloat16_compute": bfloat16_compute,
    "standardise": lambda: hk.custom_getter(standardise),
    "gated": lambda: hk.custom_getter(gated),
    "mapping": lambda: hk.custom_creator(mapping),
    "drop_bias": unstored_bias,
}
for _name, _hook in HOOKS.items():
    situation(f"{_name}_outside", bare=_name)(lambda on, x, h=_hook: under(h, under(on, layer))(x))
    situation(f"{_name}_inside")(lambda on, x, h=_hook: under(on, under(h, layer))(x))


def half_precision():
    return hk.mixed_precision.push_policy(Calls, jmp.get_policy("p=f32,c=f16,o=f32"))


@situation()
def mixed_precision_outside(on, x):
    with half_precision():
        return Calls()(under(on, layer), x)


@situation()
def mixed_precision_inside(on, x):
    with on(), half_precision():
        return Calls()(layer, x)


@situation()
def nested(on, x):
    return under(on, lambda x: under(on, layer)(layer(x)))(x)


@situation(bare="shared/w")
def tied_weight_outside(on, x):
    module = hk.Linear(3, name="shared")
    return module(under(on, module)(x))


@situation()
def params_dict(on, x):
    with on():
        module = hk.Linear(3)
        return module(x) @ module.params_dict()["linear/w"].T


@situation()
def raw_get_params(on, x):
    with on():
        return named(x) @ hk.get_params()["shared"]["w"]


@situation()
def raw_lift_result(on, x):
    with on():
        params = hk.lift(hk.transform(named).init)(hk.next_rng_key(), x)
        return jnp.dot(x, params["shared"]["w"])


@situation()
def unlifted_inner_model(on, x):
    with on():
        frozen = hk.transform(named).init(jax.random.key(1), x)
        return layer(x @ frozen["shared"]["w"])


@situation()
def odd_parameters(on, x):
    with on():
        scalar = hk.get_parameter("a/b", [], init=jnp.ones)
        with hk.name_scope("scope"):
            return x * scalar + hk.get_parameter("v", [3], init=jnp.ones)


@situation()
def no_parameters(on, x):
    with on():
        return x + 1

"""Every situation, beside plain Haiku, bit for bit."""

import contextlib
import dataclasses
import functools
import itertools

import chex
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import haiku_aux as hka
from tests.models import KEY, assert_identical, cases, flat, normal
from tests.situations import BARE_RAISES, SITUATIONS

X = normal(2, 3)


@dataclasses.dataclass
class Record:
    name: str


@chex.dataclass
class ChexRecord:
    name: str
    rank: int


class Plain:
    def __init__(self, name):
        self.name = name


def same(make):
    def check(aux, name, param, stack):
        assert aux == make(name) and type(aux) is type(make(name))

    return lambda ctx: make(ctx.name), check


def check_plain(aux, name, param, stack):
    assert type(aux) is Plain and aux.name == name


def check_function(aux, name, param, stack):
    assert aux() == name


def check_numpy(aux, name, param, stack):
    assert_identical(aux, np.broadcast_to(np.arange(5, dtype=np.float32), (*stack, 5)))


def check_computed(aux, name, param, stack):
    assert_identical(aux, -param)


def check_each(aux, *facts):
    assert aux.keys() == SINGLE.keys()
    for kind, (_, check) in SINGLE.items():
        check(aux[kind], *facts)


SINGLE = {
    "int": same(lambda name: 1),
    "bool": same(lambda name: name == "w"),
    "str": same(lambda name: name),
    "none": same(lambda name: None),
    "tuple": same(lambda name: ("i", name)),
    "one_key": same(lambda name: {"a": 1}),
    "two_keys": same(lambda name: {"a": 1, "b": name}),
    "set": same(lambda name: {name, 2}),
    "dataclass": same(Record),
    "chex": same(lambda name: ChexRecord(name=name, rank=2)),
    "object": (lambda ctx: Plain(ctx.name), check_plain),
    "function": (lambda ctx: lambda name=ctx.name: name, check_function),
    "numpy": (lambda ctx: np.arange(5, dtype=np.float32), check_numpy),
    "computed": (lambda ctx: -ctx.param, check_computed),
}


def by_name(on_w, otherwise):
    pick = lambda name: SINGLE[on_w if name == "w" else otherwise]
    return lambda ctx: pick(ctx.name)[0](ctx), lambda aux, name, *r: pick(name)[1](aux, name, *r)


KINDS = {
    **SINGLE,
    "all": (lambda ctx: {kind: make(ctx) for kind, (make, _) in SINGLE.items()}, check_each),
    "tuple_and_none": by_name("tuple", "none"),
    "array_and_object": by_name("computed", "object"),
}
INITS = {
    "eager": (lambda init: init(KEY, X), ()),
    "jit": (lambda init: jax.jit(init)(KEY, X), ()),
    "vmap": (lambda init: jax.vmap(init, (0, None))(jax.random.split(KEY, 2), X), (2,)),
    "pmap": (lambda init: jax.pmap(init)(jax.random.split(KEY, 2), jnp.stack([X, X])), (2,)),
}
STACKS = {"layer_stack": (2,), "nested_stack": (2, 4), "remat_in_stack": (2,), "lifted_vmap": (4,)}
HARD = ["around_plain", "around_cond", "around_remat", "around_layer_stack"]
MODES = ["attach", "wrap"]
ALL_CELLS = {
    (*cell, mode)
    for mode in MODES
    for cell in [
        *[(s, kind, "eager") for s in SITUATIONS for kind in ("all", "tuple_and_none")],
        *[(s, kind, "eager") for s in HARD for kind in [*SINGLE, "array_and_object"]],
        *[("around_plain", kind, how) for kind in KINDS for how in ("jit", "vmap", "pmap")],
        *[(s, "all", "jit") for s in SITUATIONS],
    ]
}
# The kind "all" holds every other, so these cells pair each situation with each kind and mode. Each
# kind also runs alone, and under one JAX transformation.
QUICK_CELLS = {
    *[(s, "all", "eager", mode) for s in SITUATIONS for mode in MODES],
    *zip(itertools.cycle(HARD), KINDS, itertools.repeat("eager"), itertools.cycle(MODES)),
    *zip(
        itertools.repeat("around_plain"),
        KINDS,
        itertools.cycle(["jit", "vmap", "pmap"]),
        itertools.cycle(MODES),
    ),
    *[(s, "all", "jit", mode) for s, mode in zip(HARD, itertools.cycle(MODES))],
}


def model_of(situation, on=contextlib.nullcontext):
    def forward(x):
        y = SITUATIONS[situation](on, x)
        hk.set_state("forward_value", y)  # `init` returns it, so it is compared too.
        return y

    return hk.transform_with_state(forward)


@functools.cache
def oracle(situation, how):
    model = model_of(situation)
    params, state = INITS[how][0](model.init)
    return params, state, how == "eager" and model.apply(params, state, KEY, X)


@pytest.mark.parametrize(
    ("situation", "kind", "how", "mode"), cases(sorted(ALL_CELLS), quick=QUICK_CELLS)
)
def test_cell(situation, kind, how, mode):
    annotator, check = KINDS[kind]
    run, batch = INITS[how]
    if mode == "attach":
        model = model_of(situation, lambda: hka.attach(annotator))
    else:  # The model's own `attach` must also work, wherever it is.
        inner = lambda: hka.attach(lambda ctx: ctx.aux)
        model = hka.wrap(
            model_of(situation, inner if kind == "all" else contextlib.nullcontext), annotator
        )

    if mode == "attach" and situation in BARE_RAISES:
        culprit = BARE_RAISES[situation]
        with pytest.raises(hka.OrderingError, match=f"(?s){culprit}.*hka.wrap"):
            run(model.init)
        return
    boxed, state = run(model.init)
    partial = mode == "attach" and situation.startswith("inside") and "with_state" in situation
    params, aux = hka.split(boxed, **({"default": "outside"} if partial else {}))

    expected = oracle(situation, how)
    assert_identical((params, state), expected[:2])
    assert list(flat(params)) == list(flat(expected[0]))
    if how == "eager":
        assert_identical(model.apply(params, state, KEY, X), expected[2])
    stack = batch + STACKS.get(situation.partition("_")[2], ())
    for module, bundle in params.items():
        for name, param in bundle.items():
            if partial and "batch_norm" in module:
                assert aux[module][name] == "outside"
            else:
                check(aux[module][name], name, param, stack)


@pytest.mark.parametrize("situation", sorted(SITUATIONS))
def test_wrapped_apply_has_haikus_jaxpr(situation):
    plain = model_of(situation)
    args = (*oracle(situation, "eager")[:2], KEY, X)
    assert str(jax.make_jaxpr(hka.wrap(plain).apply)(*args)) == str(
        jax.make_jaxpr(plain.apply)(*args)
    )


@pytest.mark.parametrize("situation", sorted(SITUATIONS))
def test_info_fits_the_params_and_describe_agrees(situation):
    model = hka.wrap(model_of(situation))
    params, aux = hka.split(model.init(KEY, X)[0])
    chex.assert_trees_all_equal_structs(params, aux)
    records = flat(aux)
    for path, param in flat(oracle(situation, "eager")[0]).items():
        info = records[path]
        assert (info.path, info.shape, info.dtype) == (path, param.shape, param.dtype)
        if info.name == "w":
            assert (info.role, info.fan_in_axes) == ("weight", (param.ndim - 2,))
    assert sorted(info.order for info in records.values()) == list(range(len(records)))
    assert hka.describe(model, X) == aux
    assert hka.describe(hka.wrap(model), X) == aux


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", cases(KINDS, quick=["all", "none", "numpy"]))
def test_eval_shape_of_init(kind, mode):
    annotator = KINDS[kind][0]
    model = model_of("around_layer_stack", lambda: hka.attach(annotator))
    if mode == "wrap":
        model = hka.wrap(model_of("around_layer_stack"), annotator)
    params, aux = hka.split(jax.eval_shape(model.init, KEY, X)[0])
    chex.assert_trees_all_equal_shapes_and_dtypes(params, oracle("around_layer_stack", "eager")[0])
    real = hka.split(model.init(KEY, X)[0])[1]
    assert jax.tree.structure(aux) == jax.tree.structure(real)
    for abstract, leaf in zip(jax.tree.leaves(aux), jax.tree.leaves(real)):
        assert (
            abstract.shape == leaf.shape if hasattr(leaf, "shape") else type(abstract) is type(leaf)
        )

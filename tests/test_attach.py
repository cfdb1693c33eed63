import concurrent.futures
import contextlib
import dataclasses
import gc
import itertools
import threading

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import haiku_aux as hka
from haiku_aux._capture import haiku_internals, hooks, state
from tests.models import KEY, Calls, assert_identical, flat, normal
from tests.situations import layer, lifted, standardise, under

X = normal(2, 3)


def aux_of(model):
    return flat(hka.split(model.init(KEY, X))[1])


def constant(value):
    return lambda: hka.attach(lambda ctx: value)


def test_context_tells_what_the_module_asked_for():
    seen = []
    init = hk.initializers.Constant(2.0)

    def forward(x):
        linear = hk.Linear(5, w_init=init, with_bias=False)
        with hka.attach(seen.append):
            return Calls(name="a")(lambda x: Calls(name="b")(linear, x), x)

    model = hk.transform(forward)
    params, _ = hka.split(model.init(KEY, X))
    model.apply(params, None, X)
    (ctx,) = seen
    assert (ctx.full_name, ctx.name, ctx.shape, ctx.dtype) == ("linear/w", "w", (3, 5), X.dtype)
    assert (type(ctx.module), ctx.init, ctx.aux) == (hk.Linear, init, None)
    assert [parent.module_name for parent in ctx.parents] == ["a", "a/b"]
    assert_identical(ctx.param, params["linear"]["w"])


def test_full_name_is_the_final_path_in_stacks():
    forward = lambda x: hk.layer_stack(2)(layer)(hk.layer_stack(2)(layer)(x))
    aux = aux_of(hka.wrap(hk.transform(forward), lambda ctx: ctx.full_name))
    assert len(aux) == 4 and list(aux) == list(aux.values())


def test_contexts_fold_from_outer_to_inner():
    append = lambda word: lambda: hka.attach(lambda ctx: (*(ctx.aux or ()), word))
    model = hk.transform(under(append("a"), lambda x: layer(under(append("b"), layer)(x))))
    assert aux_of(model) == {
        **dict.fromkeys(["linear/w", "linear/b"], ("a", "b")),
        **dict.fromkeys(["linear_1/w", "linear_1/b"], ("a",)),
    }


@pytest.mark.parametrize("between", [lambda model: model, hk.without_apply_rng])
def test_wrapping_again_annotates_last(between):
    append = lambda word: lambda ctx: (*(ctx.aux or ()), word)
    model = hk.transform(under(lambda: hka.attach(append("attach")), layer))
    once = between(hka.wrap(model, append("first")))
    thrice = hka.wrap(hka.wrap(once, append("second")), append("third"))
    assert aux_of(thrice)["linear/w"] == ("first", "attach", "second", "third")
    assert hka.describe(once, X)["linear"]["w"] == ("first", "attach")


def test_a_context_covers_what_was_constructed_in_it_and_nothing_else():
    def forward(x):
        before = hk.Linear(3, name="before")
        with hka.attach(lambda ctx: "in"):
            mlp, calls = hk.nets.MLP([3]), Calls()
        return layer(calls(lambda x: layer(before(x)), mlp(x)))

    aux = aux_of(hka.wrap(hk.transform(forward), lambda ctx: "out"))
    assert {path[:-2]: value for path, value in aux.items()} == {
        "mlp/~/linear_0": "in",
        "calls/linear": "in",
        "before": "out",
        "linear": "out",
    }


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_jitted_init_is_annotated_anew_at_each_lift(wrapped):
    inner = hk.transform(layer)
    init = jax.jit(inner.init)
    expected = init(KEY, X)

    def forward(x):
        for name in "ab":
            with hka.attach(lambda ctx, name=name: (name, ctx.full_name)):
                x = inner.apply(hk.lift(init, name=name)(KEY, x), None, x)
        return x

    model = hka.wrap(hk.transform(forward)) if wrapped else hk.transform(forward)
    for _ in range(2):
        aux = aux_of(model)
        assert len(aux) == 4 and all(value == (path[0], path) for path, value in aux.items())
    assert_identical(init(KEY, X), expected)  # No boxes are left in its cache.


def test_wrap_of_a_jitted_init():
    inner = hk.transform(layer)
    jitted = hk.Transformed(jax.jit(inner.init), inner.apply)
    expected = jitted.init(KEY, X)
    for value in (1, 2):
        assert aux_of(hka.wrap(jitted, lambda ctx, value=value: value))["linear/w"] == value
    assert_identical(jitted.init(KEY, X), expected)


def test_a_second_init_compiles_nothing(caplog):
    model = hka.wrap(hk.transform(lambda x: jnp.sin(lifted(hk.lift, layer(x)))))
    model.init(KEY, X)
    with jax.log_compiles():
        model.init(KEY, X)
        assert not caplog.records
        jax.jit(lambda x: x + 1)(X)
    assert caplog.records


def test_a_wrapped_model_lifted_into_another():
    def outer(inner):
        return hk.transform(lambda x: inner.apply(hk.lift(inner.init)(KEY, layer(x)), None, x))

    plain = hk.transform(layer)
    expected = outer(plain).init(KEY, X)
    custom = outer(hka.wrap(plain, lambda ctx: "inner"))
    for model in (custom, hka.wrap(custom, lambda ctx: "outer")):
        params, aux = hka.split(model.init(KEY, X), default="outer")
        assert_identical(params, expected)
        assert (aux["linear"]["w"], aux["lifted/linear"]["w"]) == ("outer", "inner")
    assert aux_of(hka.wrap(outer(hka.wrap(plain)))) == aux_of(hka.wrap(outer(plain)))
    with pytest.raises(ValueError, match=r"lifted/linear/w.*outermost"):
        outer(hka.wrap(plain)).init(KEY, X)


def test_branches_share_the_first_answer_of_a_counting_annotator():
    counter = itertools.count()
    forward = lambda x: hk.Linear(3, name="last")(hk.cond(True, layer, lambda x: -layer(x), x))
    model = hka.wrap(hk.transform(forward), lambda ctx: next(counter))
    assert aux_of(model) == {"linear/w": 0, "linear/b": 1, "last/w": 2, "last/b": 3}


def test_a_dropped_parameter_does_not_lend_its_aux():
    def forward(x):
        hk.eval_shape(under(constant("dropped"), layer), x)
        return under(constant("kept"), layer)(x)

    assert set(aux_of(hka.wrap(hk.transform(forward))).values()) == {"kept"}


def multi():
    linear = hk.Linear(3)
    return linear, {"once": linear, "twice": lambda x: linear(linear(x))}


@pytest.mark.parametrize("rng", [True, False])
@pytest.mark.parametrize(
    ("transform", "f"),
    [
        (hk.transform, layer),
        (hk.transform_with_state, layer),
        (hk.multi_transform, multi),
        (hk.multi_transform_with_state, multi),
    ],
)
def test_every_kind_of_transform(transform, f, rng):
    plain = transform(f) if rng else hk.without_apply_rng(transform(f))
    model = hka.wrap(plain, lambda ctx: ctx.name)
    assert type(model) is type(plain)
    stateful = "state" in transform.__name__
    boxed, expected = model.init(KEY, X), plain.init(KEY, X)
    params, aux = hka.split(boxed[0] if stateful else boxed)
    assert_identical((params, boxed[1]) if stateful else params, expected)
    assert aux == {"linear": {"w": "w", "b": "b"}}
    args = (params, *[{}] * stateful, *[None] * rng, X)
    run = lambda m: jax.tree.map(lambda apply: apply(*args), m.apply)
    assert_identical(run(model), run(plain))
    if rng:
        assert type(hk.without_apply_rng(model)) is type(plain)


class Annotated(hk.Module):
    def __init__(self, on):
        super().__init__()
        self.on = on

    def __call__(self, x):
        return under(self.on, layer)(x)


def test_tabulate():
    columns = ["module", "owned_params", "params_size", "params_bytes"]
    table = lambda model: hk.experimental.tabulate(model, columns=columns)(X)
    plain = hk.transform(layer)
    assert table(hka.wrap(plain)) == table(plain)
    assert table(hk.transform(under(constant(np.ones(7)), layer))) == table(plain)
    inside = lambda on: hk.transform(lambda x: Annotated(on)(x))
    assert table(inside(constant(np.ones(7)))) == table(inside(lambda: hka.tag(a=1)))


def test_threads_do_not_share_contexts():
    barrier = threading.Barrier(4, timeout=60)

    def forward(x):
        barrier.wait()
        x = layer(x)
        barrier.wait()
        return x

    def run(index):
        model = hk.transform(forward)
        model = hka.wrap(model, lambda ctx: index) if index else model
        return hka.split(model.init(KEY, X), default=0)[1]["linear"]["w"]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(4))) == [0, 1, 2, 3]


@pytest.mark.parametrize("wrapped", [False, True])
def test_an_annotator_that_raises_leaves_nothing_behind(wrapped):
    forward = lambda x: lifted(hk.lift, x, transform=jax.jit)
    fail = lambda ctx: 1 / 0
    model = hk.transform(under(lambda: hka.attach(fail), forward))
    with pytest.raises(ZeroDivisionError, match="lifted/linear/w"):
        (hka.wrap(hk.transform(forward), fail) if wrapped else model).init(KEY, X)
    assert state.thread.state is None and hooks._jax_cache_key.value is None
    assert not haiku_internals.parameter_hooks()
    assert isinstance(hk.transform(layer).init(KEY, X)["linear"]["w"], jax.Array)


@pytest.mark.parametrize(
    "use",
    [
        lambda w: w.T,
        lambda w: 2 * w,
        lambda w: X @ w,
        lambda w: np.ones(3) + w,
        lambda w: w[0],
        jnp.sum,
        jnp.asarray,
        jnp.square,
        np.asarray,
        jax.nn.relu,
        jax.lax.exp,
        lambda w: jnp.einsum("ij,jk", X, w),
        lambda w: jnp.concatenate([w, w]),
        lambda w: jnp.linalg.norm(w),
    ],
)
def test_a_box_used_as_an_array_names_itself(use):
    def forward(x):
        use(hka.wrap(hk.transform(layer)).init(KEY, x)["linear"]["w"])

    model = hka.wrap(hk.transform(forward))
    with pytest.raises(hka.OrderingError, match=r"(?s)linear/w.*hka\.split"):
        model.init(KEY, X)


def tree_walks(tree):
    squares = [(leaf**2).sum() for leaf in jax.tree.leaves(tree)]
    kernels = [leaf.sum() for path, leaf in jax.tree.leaves_with_path(tree) if path[-1].key == "w"]
    return squares, kernels


@pytest.mark.parametrize("annotator", [hka.infer, lambda ctx: jnp.ones(ctx.shape)])
def test_a_model_that_walks_its_params_sees_plain_arrays(annotator):
    def forward(x):
        lift_result = hk.lift(hk.transform(layer).init)(KEY, layer(x))
        hk.set_state("found", tree_walks((hk.get_params(), lift_result)))

    plain = hk.transform_with_state(forward)
    assert_identical(hka.wrap(plain, annotator).init(KEY, X)[1], plain.init(KEY, X)[1])


def test_get_params_after_a_bare_attach_has_plain_arrays():
    def model(on):
        def forward(x):
            hk.layer_stack(2)(under(on, layer))(under(on, layer)(x))
            hk.set_state("found", tree_walks(hk.get_params()))

        return hk.transform_with_state(forward)

    boxed, found = model(constant(jnp.ones(5))).init(KEY, X)
    assert_identical(found, model(contextlib.nullcontext).init(KEY, X)[1])
    assert hka.split(boxed)[1]["linear"]["w"].shape == (5,)


@pytest.mark.parametrize("annotate", [hka.describe, lambda model, x: hka.wrap(model).init(KEY, x)])
def test_nothing_is_left_in_the_caches_of_a_jitted_init(annotate):
    inner = hk.transform(layer)
    expected = jax.jit(lambda *args: inner.init(*args))(KEY, X)
    jitted = jax.jit(inner.init)
    annotate(hk.with_empty_state(hk.Transformed(jitted, inner.apply)), X)
    annotate(hk.transform(lambda x: layer(jitted(KEY, x)["linear"]["w"])), X)
    annotate(hk.transform(lambda x: hk.lift(jitted)(KEY, x)), X)
    assert_identical(jitted(KEY, X), expected)

    wrapped = jax.jit(hka.wrap(inner).init)
    annotate(hk.transform(lambda x: layer(wrapped(KEY, x)["linear"]["w"].param)), X)
    assert_identical(hka.split(wrapped(KEY, X))[0], expected)


def test_the_garbage_collector_is_left_alone():
    seen = []
    model = hka.wrap(hk.transform(layer), lambda ctx: seen.append(gc.isenabled()))
    hka.describe(model, X)
    hka.fast_init(model, KEY, X)
    assert seen == [True] * 4


def test_splitting_get_params_with_a_default_works():
    read = lambda: hka.split(hk.get_params(), default=None)[0]["linear"]["w"]
    model = hka.wrap(hk.transform(lambda x: layer(x) @ read()))
    params, _ = hka.split(model.init(KEY, X))
    w, b = params["linear"]["w"], params["linear"]["b"]
    np.testing.assert_allclose(model.apply(params, None, X), np.tanh(X @ w + b) @ w, rtol=1e-5)


@pytest.mark.parametrize("aux", [jnp.ones(()), 1.0, "static"])
@pytest.mark.parametrize("stack", [False, True])
def test_forgetting_split_stops_training(aux, stack):
    body = lambda f: hk.transform(lambda x: hk.layer_stack(2)(f)(x) if stack else f(x))
    for model in (body(under(constant(aux), layer)), hka.wrap(body(layer), lambda ctx: aux)):
        boxed = model.init(KEY, X)
        optax.adamw(0.1).init(boxed)
        with pytest.raises(hka.OrderingError, match=r"linear/w.*hka\.split\(model"):
            jax.jit(jax.grad(lambda p, model=model: model.apply(p, None, X).sum()))(boxed)


def test_a_hook_outside_a_lifted_wrap_is_refused():
    inner = hka.wrap(hk.transform(layer), lambda ctx: 1)
    forward = under(lambda: hk.custom_getter(standardise), lambda x: hk.lift(inner.init)(KEY, x))
    with pytest.raises(hka.OrderingError, match="standardise"):
        hk.transform(forward).init(KEY, X)


def test_a_tracer_hidden_in_an_object_is_refused():
    @dataclasses.dataclass
    class Hidden:
        array: jax.Array

    model = hka.wrap(hk.transform(layer), lambda ctx: Hidden(ctx.param))
    assert aux_of(model)["linear/w"].array.shape == (3, 3)
    with pytest.raises(TypeError, match=r"linear/w.*register_dataclass"):
        jax.jit(model.init)(KEY, X)


def test_a_creator_may_store_a_tree():
    def creator(next_creator, *args):
        return {"half": next_creator(*args[:3]) / 2}

    def forward(x):
        with hk.custom_creator(creator), hk.custom_getter(lambda n, v, c: n(2 * v["half"])):
            return layer(x)

    params, aux = hka.split(hka.wrap(hk.transform(forward)).init(KEY, X))
    assert_identical(params, hk.transform(forward).init(KEY, X))
    assert aux["linear"]["w"].role == "unknown"


def test_state_is_never_boxed():
    plain = hk.transform_with_state(lambda x: (layer(x), hk.set_state("copy", hk.get_params())))
    assert_identical(hka.wrap(plain).init(KEY, X)[1], plain.init(KEY, X)[1])


def test_misuse_says_what_to_do():
    with pytest.raises(ValueError, match=r"hk\.transform"), hka.attach(lambda ctx: 1):
        pass
    with pytest.raises(TypeError, match=r"hk\.transform\(f\)"):
        hka.wrap(layer)
    with pytest.raises(TypeError, match="lambda ctx"):
        hka.wrap(hk.transform(layer), 0.1)
    with pytest.raises(TypeError, match="lambda ctx"):
        hk.transform(under(lambda: hka.attach(0.1), layer)).init(KEY, X)

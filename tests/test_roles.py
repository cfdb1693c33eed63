"""Roles, axes, order and ancestry of unedited modules."""

import dataclasses
import functools
import gc
import inspect
import math
import pickle
import subprocess
import sys
import weakref

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import haiku_aux as hka
from tests.catalogue import CALLS, NO_PARAMETERS
from tests.models import (
    KEY,
    TOKENS,
    Block,
    Calls,
    build,
    cases,
    describe,
    flat,
    hand_stack,
    like,
    normal,
    ordered,
    transformer,
    transparent_stack,
)
from tests.situations import layer

X = normal(2, 3)
# Haiku's own naming is an oracle that the rules do not share: they go by class.
ROLE_BY_NAME = {
    "w": "weight",
    "w_i": "weight",
    "w_h": "weight",
    "b": "bias",
    "scale": "norm",
    "offset": "norm",
    "embeddings": "embedding",
}


def test_the_catalogue_has_every_module():
    modules = {
        name: cls
        for space in (hk, hk.nets)
        for name, cls in vars(space).items()
        if inspect.isclass(cls) and issubclass(cls, hk.Module)
    }
    assert set(modules) == {name.partition("-")[0] for name in CALLS} | NO_PARAMETERS
    for name in NO_PARAMETERS - {"Module"}:
        assert "hk.get_parameter(" not in inspect.getsource(modules[name]), name


def vq_vae(x):
    z = hk.Conv2D(4, 3, stride=2)(x)
    z = hk.nets.VectorQuantizer(4, 9, 0.25)(z, is_training=True)["quantize"]
    return hk.Conv2DTranspose(3, 3, stride=2)(z)


MODELS = {
    **CALLS,
    "vq_vae": (vq_vae, normal(1, 8, 8, 3)),
    "stacked": (transformer(stacked=True), TOKENS),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_parameter_has_the_right_role(name):
    records = ordered(describe(*MODELS[name]))
    assert records
    for info in records:
        assert (info.role, info.source) == (ROLE_BY_NAME[info.name], "rule"), info
        assert len(info.axes) == len(info.shape)
        fans = sorted(info.fan_in_axes + info.fan_out_axes)
        layer_axes = list(range(len(info.stack_shape), len(info.shape)))
        assert fans == (layer_axes if info.role in ("weight", "embedding") else [])


def touched_axes(gradient):
    """The axes along which just one index matters."""
    live = np.argwhere(np.asarray(gradient) != 0)
    return tuple(a for a, n in enumerate(gradient.shape) if n > 1 and len(set(live[:, a])) == 1)


@pytest.mark.parametrize(
    "name", [n for n in CALLS if n.startswith(("Linear", "Conv", "Depthwise")) and "LSTM" not in n]
)
def test_one_output_channel_depends_on_one_slice_of_the_fan_out_axis(name):
    forward, x = CALLS[name]
    model = hk.transform(forward)
    aux = hka.describe(model, x)
    channel = 1 if "-NC" in name else -1
    one_output = lambda p: jnp.take(model.apply(p, None, x), 1, axis=channel).sum()
    ((module, grads),) = jax.jit(jax.grad(one_output))(like(aux)).items()
    info = aux[module]["w"]
    assert info.fan_out_axes == touched_axes(grads["w"])
    assert info.fan_in == np.count_nonzero(grads["w"])


def test_one_input_touches_one_slice_of_the_fan_in_axis():
    lookups = {
        "embed": lambda: hk.Embed(7, 3)(jnp.array([2])),
        "vector_quantizer": lambda: hk.nets.VectorQuantizer(3, 7, 0.2).quantize(jnp.array([2])),
        "gru": lambda: hk.GRU(4)(jnp.eye(3)[1], jnp.eye(4)[1])[0],
    }
    for module, forward in lookups.items():
        model, params, aux = build(forward)
        grads = jax.grad(lambda p, model=model: model.apply(p).sum())(params)
        for name in grads[module].keys() - {"b"}:
            assert aux[module][name].fan_in_axes == touched_axes(grads[module][name])


STACKS = {
    "plain": (hk.layer_stack(2), (2,)),
    "nested": (lambda f: hk.layer_stack(2)(lambda x: hk.layer_stack(3)(f)(x)), (2, 3)),
    "transparent": (transparent_stack(2), ()),
    "by_hand": (hand_stack(3), (3,)),
    "by_hand_in_plain": (lambda f: hk.layer_stack(2)(lambda x: hand_stack(3)(f)(x)), (2, 3)),
}


@pytest.mark.parametrize("module", [hk.Linear, lambda n: hk.Conv1DTranspose(n, 3)])
@pytest.mark.parametrize("kind", cases(STACKS, quick=list(STACKS)[1::3]))
def test_fan_axes_in_stacks(kind, module):
    stack, stack_shape = STACKS[kind]
    # Each layer writes only channel 0, from all three channels, all of which it passes on.
    body = lambda x: x.at[..., 0].set(module(3)(x)[..., 1])
    x = normal(2, 4, 3)
    model, params, aux = build(lambda x: stack(body)(x), x)
    grads = flat(jax.grad(lambda p: model.apply(p, x).sum())(params))
    for path, info in flat(aux).items():
        assert info.stack_shape == stack_shape
        if info.name == "w":
            assert info.fan_out_axes == touched_axes(grads[path])
            assert info.fan_in * math.prod(stack_shape) == np.count_nonzero(grads[path])
            assert info.axes[info.fan_out_axes[0]] == "out"


def test_names_do_not_decide_roles():
    def forward(x):
        x = hk.LayerNorm(-1, True, True, name="linear")(hk.Linear(3, name="layer_norm")(x))
        return x @ hk.get_parameter("w", [3, 3], init=jnp.ones)

    assert [i.role for i in ordered(describe(forward, X))] == [
        "weight",
        "bias",
        "norm",
        "norm",
        "unknown",
    ]


def test_a_subclass_inherits_only_what_is_sure():
    class Gained(hk.Linear):
        def __call__(self, x):
            return super().__call__(x) * hk.get_parameter("gain", [3], init=jnp.ones)

    class Rewritten(hk.Linear):
        def __call__(self, x, flip):
            shape = (x.shape[-1], self.output_size)
            w = hk.get_parameter("w", shape[::-1] if flip else shape, init=jnp.ones)
            return x @ (w.T if flip else w)

    roles = lambda forward: [info.role for info in ordered(describe(forward, X))]
    assert roles(lambda x: Gained(3)(x)) == ["weight", "bias", "unknown"]
    assert roles(lambda x: Rewritten(5)(x, False)) == ["weight"]
    assert roles(lambda x: Rewritten(5)(x, True)) == ["unknown"]
    assert roles(lambda x: Rewritten(3)(x, True)) == ["unknown"]


def test_an_axis_added_last_makes_the_role_unknown():
    def forward(x):
        init = jax.vmap(hk.transform(layer).init, (0, None), out_axes=-1)
        hk.lift(init)(jax.random.split(hk.next_rng_key(), 4), x)

    info = describe(forward, X)["lifted/linear"]["w"]
    assert (info.role, info.shape, info.stack_shape) == ("unknown", (3, 3, 4), ())
    assert (info.fan_in, info.axes) == (None, (None,) * 3)


def test_flax_leaves_are_unknown_but_ordered_and_tagged():
    from flax import linen

    def body(x):
        with hka.tag(origin="flax"):
            return layer(hk.experimental.flax.lift(linen.Dense(3), name="dense")(layer(x)))

    records = ordered(build(lambda x: hk.layer_stack(2)(body)(x), X)[2])
    assert [i.role for i in records] == ["weight", "bias", "unknown", "unknown", "weight", "bias"]
    assert all(i.stack_shape == (2,) and i.tags == {"origin": "flax"} for i in records)


def test_order_is_creation_not_spelling():
    def pair(x):
        return hk.Linear(3, with_bias=False, name="a")(hk.Linear(3, with_bias=False, name="z")(x))

    def forward(x):
        x = transparent_stack(11, "y")(pair)(x)
        x = transparent_stack(2, "x")(lambda x: transparent_stack(2, "in")(pair)(x))(x)
        return hk.cond(True, pair, lambda x: -pair(x), x)

    stems = [
        *(f"y_{i}/" for i in range(11)),
        *(f"x_{i}/in_{j}/" for i in (0, 1) for j in (0, 1)),
        "",
    ]
    records = ordered(describe(lambda x: hk.remat(forward)(x), X))
    assert [info.path for info in records] == [f"{s}{n}/w" for s in stems for n in "za"]


def test_parents_are_the_callers():
    @dataclasses.dataclass
    class Unhashable(hk.Module):
        inner: hk.Module

        def __call__(self, x):
            return hk.layer_stack(2, name="s")(lambda x: Calls()(layer, x))(self.inner(x))

    aux = describe(lambda x: Unhashable(hk.Linear(3, name="early"))(x), X)
    assert [parent.name for parent in aux["early"]["w"].parents] == ["unhashable"]
    info = aux["unhashable/s/calls/linear"]["w"]
    assert [parent.name for parent in info.parents] == ["unhashable", "unhashable/s/calls"]
    assert info.module.name == "unhashable/s/calls/linear"
    assert info.module.classes[0].endswith(".Linear") and info.module.classes[1].endswith(".Module")


def test_default_axis_names():
    axes = {
        path: info.axes for path, info in flat(describe(transformer(stacked=True), TOKENS)).items()
    }
    assert axes["embed/embeddings"] == ("vocab", "embed")
    assert axes["stack/block/multi_head_attention/key/w"] == (None, "embed", "heads")
    assert axes["stack/block/multi_head_attention/linear/w"] == (None, "heads", "embed")
    assert (axes["head/w"], axes["head/b"]) == (("in", "out"), ("out",))


def test_pmap_of_init_adds_no_stack_axis():
    model = hka.wrap(hk.transform(transformer(stacked=True)))
    _, aux = hka.split(jax.pmap(model.init)(jax.random.split(KEY, 2), TOKENS.reshape(2, 4, 5)))
    assert aux == hka.describe(model, TOKENS)


def test_infer_is_an_annotator_like_any_other():
    def forward(x):
        for _ in range(2):
            with hka.attach(hka.infer):
                x = layer(x)

    plain = describe(lambda x: layer(layer(x)), X)
    assert hka.split(hk.transform(forward).init(KEY, X))[1] == plain
    stacked = hk.transform(lambda x: hk.layer_stack(2)(layer)(x))
    nested = hka.describe(hka.wrap(stacked, lambda ctx: {"info": hka.infer(ctx)}), X)
    assert {k: v["info"] for k, v in flat(nested).items()} == flat(hka.describe(stacked, X))


def test_info_is_plain_data():
    modules = []

    def forward(x):
        modules.append(weakref.ref(block := Block()))
        with hka.tag(sizes=[1, {"a": {2}}]):
            return block(x)

    aux = build(forward, normal(2, 4))[2]
    gc.collect()
    assert modules[0]() is None
    twin = pickle.loads(pickle.dumps(aux))
    assert twin == aux and set(flat(twin).values()) == set(flat(aux).values())
    with pytest.raises(dataclasses.FrozenInstanceError):
        ordered(aux)[0].role = "bias"


def test_register_reaches_subclasses_and_falls_back_to_bases():
    class Base(hk.Linear):
        pass

    class Child(Base):
        def __call__(self, x):
            return super().__call__(x) @ hk.get_parameter("k", [5, 3], init=jnp.ones).T

    fields = {"role": "weight", "fan_in_axes": -1, "fan_out_axes": 0}
    hka.register(Base, lambda ctx: fields if ctx.name == "k" else None)
    aux = describe(lambda x: Child(3)(x), X)["child"]
    assert (aux["k"].fan_in, aux["k"].fan_out, aux["w"].role) == (3, 5, "weight")
    hka.register(Base, lambda ctx: "weight")
    with pytest.raises(TypeError, match=r"child/w.*dict"):
        describe(lambda x: Child(3)(x), X)
    with pytest.raises(TypeError, match=r"hk\.Module"):
        hka.register(dict, lambda ctx: None)


@pytest.mark.parametrize(
    "init",
    [
        hk.initializers.VarianceScaling(2.0, "fan_in", "normal"),
        hk.initializers.VarianceScaling(1.0, "fan_out", "uniform"),
        hk.initializers.VarianceScaling(1.0, "fan_avg", fan_in_axes=[0]),
        hk.initializers.UniformScaling(3.0),
        hk.initializers.Orthogonal(2.0),
        hk.initializers.RandomUniform(-1, 2),
        hk.initializers.RandomNormal(0.3),
        hk.initializers.TruncatedNormal(0.3),
        hk.initializers.TruncatedNormal(0.3, mean=1.0, lower=-0.5, upper=1.0),
    ],
)
def test_the_recorded_deviation_is_the_real_one(init):
    shape = (5, 20, 100)
    _, params, aux = build(lambda: hk.get_parameter("w", shape, init=init))
    assert aux["~"]["w"].init == pytest.approx(float(params["~"]["w"].std()), rel=0.03)


def test_the_recorded_initializer_is_the_one_that_ran():
    def by_hand(shape, dtype):
        return jnp.ones(shape, dtype)

    def swap(next_creator, shape, dtype, init, context):
        return next_creator(shape, dtype, hk.initializers.RandomNormal(0.02))

    def forward():
        hk.get_parameter("own", [2], init=by_hand)
        with hk.custom_creator(swap):
            hk.get_parameter("swapped", [2], init=by_hand)
        with hk.custom_creator(lambda next_creator, *args: 2 * next_creator(*args[:3])):
            hk.get_parameter("doubled", [2], init=hk.initializers.RandomNormal())

    aux = build(forward)[2]
    assert aux == describe(forward)
    found = [info.init for info in ordered(aux)]
    assert found == ["by_hand", 0.02, "RandomNormal, changed by a creator"]


def test_describe_passes_other_arguments_through_and_keeps_dtypes():
    def forward(batch, kind, *, is_training):
        assert kind == "text" and is_training is True
        hk.get_parameter("stubborn", [2], jnp.bfloat16, lambda shape, dtype: jnp.ones(shape))
        return hk.BatchNorm(True, True, 0.9)(hk.Linear(2)(batch["x"]), is_training)

    x = X.astype(jnp.bfloat16)
    model = hka.wrap(hk.transform_with_state(forward))
    real = hka.split(model.init(KEY, {"x": x}, "text", is_training=True)[0])[1]
    abstract = {"x": jax.ShapeDtypeStruct(x.shape, x.dtype)}
    assert hka.describe(model, abstract, "text", is_training=True) == real
    assert (real["~"]["stubborn"].dtype, real["linear"]["w"].dtype) == (jnp.float32, jnp.bfloat16)
    with pytest.raises(ValueError, match="cannot be traced"):
        describe(lambda x: hk.Linear(int(x.sum()))(x), X)


def test_describe_keeps_values_computed_at_trace_time():
    def forward(x):
        with jax.ensure_compile_time_eval():
            sizes = [int(jnp.sum(np.full(2, n))) for n in (1, 2)]
        return hk.nets.MLP(sizes)(x)

    assert [info.shape[-1] for info in ordered(describe(forward, X))] == [2, 2, 4, 4]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_describing_seventy_billion_parameters_takes_under_a_gigabyte():
    script = """
import re
from tests.models import TOKENS, describe, ordered, transformer
aux = describe(transformer(width=8192, depth=130, heads=64, vocab=32000), TOKENS)
peak = re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]
print(sum(info.size for info in ordered(aux)), peak)
"""
    size, kilobytes = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert size > 70e9 and kilobytes < 1e6


def test_a_stack_that_is_called_again_keeps_its_place():
    def forward(x):
        tower = functools.partial(Calls(), hk.layer_stack(2, name="s")(layer))
        return hk.Linear(3, name="head")(tower(x)) + tower(-x)

    paths = [info.path for info in ordered(describe(forward, X))]
    assert paths == ["calls/s/linear/w", "calls/s/linear/b", "head/w", "head/b"]

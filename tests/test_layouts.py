"""`layout="torch"`, beside the outputs that `torch_reference.py` recorded from PyTorch."""

import pathlib

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import haiku_aux as hka
from tests.models import KEY, assert_identical

RECORDED = safetensors.numpy.load_file(
    pathlib.Path(__file__).parent / "data" / "torch_layers.safetensors"
)
PLAIN = {"weight": "m/w", "bias": "m/b"}
NORM = {"weight": "m/scale", "bias": "m/offset"}
INIT = hk.initializers.VarianceScaling()


def convolution(cls, *args, layout, **options):
    return lambda x: cls(*args, padding="VALID", data_format=layout, name="m", **options)(x)


def channels_last(layer):
    return lambda x: jnp.moveaxis(layer(jnp.moveaxis(x, 1, -1)), -1, 1)


def hand_written_convolution(kernel_layout):
    def forward(x):
        w = hk.get_parameter("w", [3] * 4, init=INIT)
        layouts = "NCHW", kernel_layout, "NCHW"
        y = jax.lax.conv_general_dilated(x, w, (1, 1), "VALID", dimension_numbers=layouts)
        return y + hk.get_parameter("b", [3, 1, 1], init=jnp.zeros)

    return forward


def hand_written_attention(x):
    def project(name, formula, x, shape, bias_shape):
        w = hk.get_parameter(f"{name}_w", shape, init=INIT)
        return jnp.einsum(formula, x, w) + hk.get_parameter(f"{name}_b", bias_shape, init=jnp.zeros)

    q, k, v = (project(name, "btd,hdk->bthk", x, [2, 4, 2], [2, 2]) for name in "qkv")
    return project("out", "bthk,hkd->btd", jax.nn.dot_product_attention(q, k, v), [2, 2, 4], [4])


def attention_rules(spell, names):
    rules = {}
    for theirs, ours in [("weight", "w"), ("bias", "b")]:
        *inputs, output = (spell.format(name, ours) for name in names)
        rules |= {f"in_proj_{theirs}": tuple(inputs), f"out_proj.{theirs}": output}
    return rules


# For each case: the recorded layer, the same in Haiku, and the rules.
CASES = {
    "square": ("linear", lambda x: hk.Linear(4, name="m")(x), PLAIN),
    "conv1d": ("conv1d", convolution(hk.Conv1D, 3, 3, layout="NCW"), PLAIN),
    "conv2d": ("conv2d", convolution(hk.Conv2D, 3, 3, layout="NCHW"), PLAIN),
    "channels_last": ("conv2d", channels_last(convolution(hk.Conv2D, 3, 3, layout="NHWC")), PLAIN),
    "conv3d": ("conv3d", convolution(hk.Conv3D, 2, 2, layout="NCDHW"), PLAIN),
    "grouped": (
        "grouped",
        convolution(hk.Conv2D, 4, 2, layout="NCHW", feature_group_count=2),
        PLAIN,
    ),
    "depthwise": ("depthwise", convolution(hk.DepthwiseConv2D, 2, 2, layout="NCHW"), PLAIN),
    "transposed": ("transposed", convolution(hk.Conv2DTranspose, 3, 3, 2, layout="NCHW"), PLAIN),
    "OIHW": ("conv2d", hand_written_convolution("OIHW"), {"weight": "~/w", "bias": "~/b"}),
    "HWIO": ("conv2d", hand_written_convolution("HWIO"), {"weight": "~/w", "bias": "~/b"}),
    "embedding": ("embedding", lambda x: hk.Embed(4, 4)(x), {"weight": "embed/embeddings"}),
    "layer_norm": (
        "layer_norm",
        lambda x: hk.LayerNorm((1, 2), True, True, param_axis=(1, 2), name="m")(x),
        NORM,
    ),
    "fused": (
        "attention",
        lambda x: hk.MultiHeadAttention(2, 2, w_init=INIT, name="m")(x, x, x),
        attention_rules("m/{}/{}", ["query", "key", "value", "linear"]),
    ),
    "several_fan_axes": (
        "attention",
        hand_written_attention,
        attention_rules("~/{}_{}", ["q", "k", "v", "out"]),
    ),
}


def recorded(layer):
    """Its state dict, its input and its output."""
    weights = {k.partition(":")[2]: v for k, v in RECORDED.items() if k.startswith(f"{layer}:")}
    return weights, RECORDED[f"{layer} input"], RECORDED[f"{layer} output"]


@pytest.mark.parametrize("case", CASES)
def test_the_output_is_pytorchs_and_export_is_the_inverse(case):
    layer, forward, rename = CASES[case]
    (weights, x, y), model = recorded(layer), hk.transform(forward)
    aux = hka.infer_from_use(hka.describe(model, x), model, x)
    params = hka.restore(weights, aux, rename=rename, layout="torch").params
    np.testing.assert_allclose(jax.jit(model.apply)(params, None, x), y, atol=1e-5)
    exported = hka.export(params, aux, rename=rename, layout="torch")
    assert_identical(safetensors.numpy.load(safetensors.numpy.save(exported)), weights)


def test_batch_norm_gets_its_statistics():
    weights, x, y = recorded("batch_norm")
    model = hk.transform_with_state(
        lambda x, train: hk.BatchNorm(True, True, 0.9, data_format="NCHW", name="m")(x, train)
    )
    loaded = hka.restore(
        weights,
        hka.describe(model, x, True),
        rename={**NORM, "running_{which}": "m/~/{which}_ema/average"},
        layout="torch",
        unused="num_batches_tracked",
        fresh=hka.where(name=("counter", "hidden")),
        init=lambda: model.init(KEY, x, True),
    )
    actual, _ = model.apply(loaded.params, loaded.state, None, x, False)
    np.testing.assert_allclose(actual, y, atol=1e-5)


def test_one_rule_may_have_its_own_layout():
    aux = hka.describe(hk.transform(lambda x: hk.nets.MLP([2, 2], with_bias=False)(x)), np.ones(2))
    w = np.arange(4, dtype=np.float32).reshape(2, 2)
    rename = {"a": "mlp/~/linear_0/w", "b": {"to": "mlp/~/linear_1/w", "layout": "haiku"}}
    params = hka.restore({"a": w, "b": w}, aux, rename=rename, layout="torch").params
    assert_identical(jax.tree.leaves(params), [w.T, w])


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x: x @ hk.get_parameter("w", [2, 2], init=jnp.ones), "~/w: its axes are unknown"),
        (lambda x: hk.GRU(2)(x, x), "recurrent layers"),
    ],
)
def test_what_has_no_known_layout_is_refused(forward, message):
    aux = hka.describe(hk.transform(forward), np.ones(2, np.float32))
    weights = {info.path: np.ones(info.shape, np.float32) for info in jax.tree.leaves(aux)}
    with pytest.raises(ValueError, match=message):
        hka.restore(weights, aux, layout="torch")
    with pytest.raises(ValueError, match="Say how the weights lie"):
        hka.restore(weights, aux)

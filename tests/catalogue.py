"""Every module of Haiku: how to call those with parameters, and a list of those without."""

import functools

import haiku as hk

from tests.models import normal


def call(make, *shape, **kwargs):
    return lambda x: make()(x, **kwargs), normal(*shape)


def step(make, *shape):
    def forward(x):
        core = make()
        return core(x, core(x, core.initial_state(x.shape[0]))[1])[0]

    return forward, normal(*shape)


def image(rank, first):
    return (2, 4, *[5] * rank) if first else (2, *[5] * rank, 4)


P = functools.partial
INIT = hk.initializers.VarianceScaling()
CALLS = {
    "Linear": call(P(hk.Linear, 5), 2, 3),
    "MLP": call(P(hk.nets.MLP, [4, 4, 1]), 2, 3),
    "Bias": call(hk.Bias, 2, 3, 4),
    "Embed": (lambda x: hk.Embed(7, 3)(x.argmax(-1)), normal(2, 7)),
    "Embed-one-hot": (lambda x: hk.Embed(7, 3)(x.argmax(-1), "ONE_HOT"), normal(2, 7)),
    "LayerNorm": call(P(hk.LayerNorm, -1, True, True), 2, 3, 4),
    "InstanceNorm": call(P(hk.InstanceNorm, True, True), 2, 3, 4),
    "RMSNorm": call(P(hk.RMSNorm, -1), 2, 3, 4),
    "GroupNorm": call(P(hk.GroupNorm, 2), 2, 3, 4),
    "BatchNorm": call(P(hk.BatchNorm, True, True, 0.9), 2, 3, 3, 4, is_training=True),
    "MultiHeadAttention": (
        lambda x: hk.MultiHeadAttention(2, 3, w_init=INIT)(x, x, x),
        normal(2, 5, 4),
    ),
    "VanillaRNN": step(P(hk.VanillaRNN, 4), 2, 3),
    "LSTM": step(P(hk.LSTM, 4), 2, 3),
    "GRU": step(P(hk.GRU, 4), 2, 3),
    "SeparableDepthwiseConv2D": call(P(hk.SeparableDepthwiseConv2D, 2, 3), *image(2, False)),
    "VectorQuantizer": call(P(hk.nets.VectorQuantizer, 3, 7, 0.2), 2, 3, is_training=True),
    "ConvND": call(P(hk.ConvND, 2, 6, 3), *image(2, False)),
    "ConvNDTranspose": call(P(hk.ConvNDTranspose, 2, 6, 3), *image(2, False)),
    "ResNet": call(P(hk.nets.ResNet, [1] * 4, 10, resnet_v2=True), 1, 32, 32, 3, is_training=True),
}
for _name in ["MobileNetV1", *(f"ResNet{n}" for n in (18, 34, 50, 101, 152, 200))]:
    CALLS[_name] = call(P(getattr(hk.nets, _name), num_classes=10), 1, 32, 32, 3, is_training=True)
for _rank, _space in enumerate(["W", "HW", "DHW"], 1):
    _lstm = getattr(hk, f"Conv{_rank}DLSTM")
    CALLS[_lstm.__name__] = step(P(_lstm, (5,) * _rank, 2, 3), *image(_rank, False))
    for _format in (f"N{_space}C", f"NC{_space}"):
        _shape = image(_rank, _format[1] == "C")
        for _name, _size, _extra in [
            (f"Conv{_rank}D", 6, {}),
            (f"Conv{_rank}D", 6, {"feature_group_count": 2}),
            (f"Conv{_rank}DTranspose", 6, {}),
            # Haiku's channels-first depthwise bias fits two dimensions only.
            (f"DepthwiseConv{_rank}D", 2, {"with_bias": _rank == 2 or _format[1] != "C"}),
        ]:
            _make = P(getattr(hk, _name), _size, 3, data_format=_format, **_extra)
            CALLS["-".join([_name, _format, *_extra])] = call(_make, *_shape)

NO_PARAMETERS = {
    "AvgPool", "DeepRNN", "EMAParamsTree", "ExponentialMovingAverage", "Flatten", "IdentityCore",
    "MaxPool", "Module", "RNNCore", "ResetCore", "Reshape", "SNParamsTree", "Sequential",
    "SpectralNorm", "VectorQuantizerEMA",
}  # fmt: skip

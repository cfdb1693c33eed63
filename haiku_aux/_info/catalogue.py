"""The rules for Haiku's own modules. Those built from these, such as `LSTM`, need none."""

from collections.abc import Callable
from typing import Any

import haiku as hk

from haiku_aux._capture.annotate import Context
from haiku_aux._info.infer import register

Fields = dict[str, object] | None

_PROJECTIONS = ("query", "key", "value")


def _asked_for_by_haiku(ctx: Context) -> bool:
    """Whether Haiku's code asked for the parameter, and not a subclass that may lay it out anew."""
    asking_class = ctx._created.state.method_class or type(ctx.module)
    return asking_class.__module__.startswith("haiku.")


def _kernel(
    ctx: Context, rank: int, out_axis: int, out_size: int | None, names: tuple[str, str]
) -> Fields:
    """A weight whose last two axes are its input channels and, at `out_axis`, its output."""
    if len(ctx.shape) != rank:
        return None
    shape_settles_layout = ctx.shape[out_axis] == out_size and ctx.shape.count(out_size) == 1
    if not (shape_settles_layout or _asked_for_by_haiku(ctx)):
        return None
    return {
        "role": "weight",
        "fan_in_axes": [axis for axis in range(rank) if axis != out_axis % rank],
        "fan_out_axes": out_axis,
        "axes": (None,) * (rank - 2) + (names if out_axis == -1 else names[::-1]),
    }


def _vector(ctx: Context, role: str, name: str) -> Fields:
    """A bias or norm. Its features are named if they lie along one axis."""
    feature_axes = [axis for axis, size in enumerate(ctx.shape) if size > 1 or len(ctx.shape) == 1]
    axes = [name if [axis] == feature_axes else None for axis in range(len(ctx.shape))]
    return {"role": role, "axes": axes}


def _linear(ctx: Context) -> Fields:
    module: Any = ctx.module
    names = ("in", "out")
    parents = ctx.parents
    if parents and isinstance(parents[-1], hk.MultiHeadAttention):
        if module.name in _PROJECTIONS:
            names = ("embed", "heads")
        elif module.name == "linear":
            names = ("heads", "embed")
    if ctx.name == "w":
        return _kernel(ctx, 2, -1, getattr(module, "output_size", None), names)
    return _vector(ctx, "bias", names[1]) if ctx.name == "b" else None


def _convolution(out_axis: int) -> Callable[[Context], Fields]:
    def rule(ctx: Context) -> Fields:
        if ctx.name == "w":
            rank = len(getattr(ctx.module, "kernel_shape", ())) + 2
            size = getattr(ctx.module, "output_channels", None)
            return _kernel(ctx, rank, out_axis, size, ("in", "out"))
        return _vector(ctx, "bias", "out") if ctx.name == "b" else None

    return rule


def _depthwise(ctx: Context) -> Fields:
    fields = _convolution(-1)(ctx)
    if fields and ctx.name == "w":  # Its one input channel is nothing to shard.
        fields["axes"] = (None,) * (len(ctx.shape) - 1) + ("out",)
    return fields


def _gru(ctx: Context) -> Fields:
    if ctx.name in ("w_i", "w_h"):
        return _kernel(ctx, 2, -1, 3 * getattr(ctx.module, "hidden_size", 0), ("in", "out"))
    return _vector(ctx, "bias", "out") if ctx.name == "b" else None


def _table(looked_up_axis: int) -> Callable[[Context], Fields]:
    def rule(ctx: Context) -> Fields:
        if ctx.name != "embeddings" or not _asked_for_by_haiku(ctx):
            return None
        axes = ("embed", "vocab") if looked_up_axis else ("vocab", "embed")
        return {
            "role": "embedding",
            "fan_in_axes": looked_up_axis,
            "fan_out_axes": 1 - looked_up_axis,
            "axes": axes,
        }

    return rule


def _norm(ctx: Context) -> Fields:
    return _vector(ctx, "norm", "features") if ctx.name in ("scale", "offset") else None


def _bias(ctx: Context) -> Fields:
    return _vector(ctx, "bias", "features") if ctx.name == "b" else None


register(hk.Linear, _linear)
register(hk.ConvND, _convolution(out_axis=-1))
register(hk.ConvNDTranspose, _convolution(out_axis=-2))
register(hk.DepthwiseConv1D, _depthwise)
register(hk.DepthwiseConv2D, _depthwise)
register(hk.DepthwiseConv3D, _depthwise)
register(hk.GRU, _gru)
register(hk.Embed, _table(looked_up_axis=0))
register(hk.nets.VectorQuantizer, _table(looked_up_axis=1))
register(hk.Bias, _bias)
register(hk.BatchNorm, _norm)
register(hk.GroupNorm, _norm)
register(hk.LayerNorm, _norm)
register(hk.RMSNorm, _norm)

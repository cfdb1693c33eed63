"""Moves an `Info` along with its array, so that its axes keep their meaning."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from haiku_aux._info.marks import mark_data, with_mark
from haiku_aux._info.record import Info, ModuleInfo, replace

# The mark of a parameter whose first axis after the stack axes is depth too. Its data is the
# `order` of the first parameter in the same loop, and the kind of the axis.
OWN_DEPTH_AXIS = "own_depth_axis"
# The mark of a hand-written convolution's kernel. Its data is the axis of the input channels,
# counted from the end, and whether the convolution upsamples.
CONVOLUTION = "convolution"
# The mark of a parameter whose layout is lost. Its data is the rank that its module asked for.
REQUESTED_RANK = "requested_rank"
# The mark of an array that holds some layers of a stack. Its data is the index of each there.
KEPT_LAYERS = "kept_layers"


def with_stack_shape(info: Info, stack_shape: tuple[int, ...]) -> Info:
    """The record with other stack axes. Axes are added or dropped at the front."""
    old_rank, new_rank = len(info.stack_shape), len(stack_shape)
    shift = new_rank - old_rank
    dropped = max(-shift, 0)
    return replace(
        info,
        shape=stack_shape + info.layer_shape,
        stack_shape=stack_shape,
        axes=(None,) * new_rank + info.axes[old_rank:],
        fan_in_axes=tuple(axis + shift for axis in info.fan_in_axes),
        fan_out_axes=tuple(axis + shift for axis in info.fan_out_axes),
        stacks=(info.order,) * shift + info.stacks[dropped:],
        stack_kinds=("unknown",) * shift + info.stack_kinds[dropped:],
    )


def slice_along_leading_axes(info: Info, count: int) -> Info:
    """The record of `array[i, j, ...]` for so many indices, which must not be fan axes."""
    if count > min(info.fan_in_axes + info.fan_out_axes, default=len(info.shape)):
        raise ValueError(f"{info.path!r}, of shape {info.shape}, is not a stack along {count} axes")
    if count > len(info.stack_shape):
        info = replace(info, stack_shape=info.shape[:count])
    return with_stack_shape(info, info.stack_shape[count:])


def with_only_layers(info: Info, chosen: np.ndarray) -> Info:
    """The record of `array[chosen]`, reshaped so that it still has all its stack axes."""
    indices = np.argwhere(chosen)
    stack_shape = tuple(len(set(along_axis)) for along_axis in indices.T)
    if math.prod(stack_shape) != len(indices):  # The layers do not form a grid.
        stack_shape = (len(indices), *[1] * (chosen.ndim - 1))
    info = with_stack_shape(info, stack_shape)
    return with_mark(info, KEPT_LAYERS, *map(tuple, indices.tolist()))


def indices_in_whole_stack(info: Info) -> list[tuple[int, ...]]:
    """For each layer of the array, in order, its index in the stack that it came from."""
    kept = mark_data(info, KEPT_LAYERS) or [()]
    later_axes = info.stack_shape[len(kept[0]) :]
    return [(*first, *rest) for first in kept for rest in np.ndindex(later_axes)]


def with_own_depth_axis(info: Info) -> Info:
    """The record with one more stack axis, if its module asked for all its layers in one array."""
    data = mark_data(info, OWN_DEPTH_AXIS)
    if data is None:
        return info
    stack, kind = data
    return replace(
        info,
        stack_shape=info.shape[: len(info.stack_shape) + 1],
        stacks=(*info.stacks, stack),
        stack_kinds=(*info.stack_kinds, kind),
    )


def transposed(info: Info, order: Sequence[int]) -> Info:
    """The record of `array.transpose(order)`, which must leave the stack axes where they are."""
    stack_axes = list(range(len(info.stack_shape)))
    is_permutation = sorted(order) == list(range(len(info.shape)))
    if not is_permutation or list(order[: len(stack_axes)]) != stack_axes:
        raise ValueError(f"Cannot transpose {info.path!r}, of shape {info.shape}, by {order}.")
    return replace(
        info,
        shape=tuple(info.shape[axis] for axis in order),
        axes=tuple(info.axes[axis] for axis in order),
        fan_in_axes=tuple(new for new, old in enumerate(order) if old in info.fan_in_axes),
        fan_out_axes=tuple(new for new, old in enumerate(order) if old in info.fan_out_axes),
    )


class MatrixView(NamedTuple):
    """A parameter seen as one matrix of fan-in by fan-out for each of its layers or experts."""

    separate_axes: tuple[int, ...]  # The stack axes, and any other that is no fan axis.
    fan_in_axes: tuple[int, ...]
    fan_out_axes: tuple[int, ...]
    shape: tuple[int, ...]  # The sizes of the separate axes, then the fan-in and the fan-out.

    @property
    def order(self) -> tuple[int, ...]:
        """`array.transpose(order).reshape(shape)` gives the matrices."""
        return (*self.separate_axes, *self.fan_in_axes, *self.fan_out_axes)


def has_fan_axes(info: Info) -> bool:
    """Whether both kinds of fan axes are known."""
    return bool(info.fan_in_axes and info.fan_out_axes)


def matrix_view(info: Info, job: str) -> MatrixView:
    """The parameter as matrices, for a job that cannot do without."""
    if not has_fan_axes(info):
        raise ValueError(
            f"{job} needs the fan axes of {info.path!r}. Give `fan_in_axes` and `fan_out_axes` "
            "with `hka.retag`, or let `hka.infer_from_use` read them from the model."
        )
    fans = info.fan_in_axes, info.fan_out_axes
    separate = tuple(axis for axis in range(len(info.shape)) if axis not in fans[0] + fans[1])
    fan_sizes = [math.prod(info.shape[axis] for axis in axes) for axes in fans]
    return MatrixView(separate, *fans, (*[info.shape[axis] for axis in separate], *fan_sizes))


def without_layout(info: Info, shape: tuple[int, ...]) -> Info:
    """The record of an array whose axes cannot be told apart. Only a user's role still holds."""
    if info.source != "tag":
        info = replace(info, role="unknown", source=None)
    if mark_data(info, REQUESTED_RANK) is None:
        info = with_mark(info, REQUESTED_RANK, len(info.layer_shape))
    return replace(
        info,
        shape=shape,
        axes=(None,) * len(shape),
        fan_in_axes=(),
        fan_out_axes=(),
        stack_shape=(),
        stacks=(),
        stack_kinds=(),
    )


def fit_to_array(info: Info, module: str, name: str, param: object) -> Info:
    """The record of the array that is stored under this key. Doing so twice changes nothing."""
    shape = getattr(param, "shape", None)
    if shape is None:  # A creator stored something else than an array.
        info = without_layout(info, info.shape)
    elif shape != info.shape:
        stack_rank = len(shape) - len(info.layer_shape)
        if stack_rank >= 0 and shape[stack_rank:] == info.layer_shape:
            info = with_stack_shape(info, shape[:stack_rank])
        else:
            info = without_layout(info, shape)

    owner = info.module
    if module != "~" and not (owner and owner.name == module):
        owner = ModuleInfo(module, owner.classes if owner else ())
    dtype = getattr(param, "dtype", info.dtype)
    return replace(info, path=f"{module}/{name}", module=owner, dtype=dtype)

"""How a parameter lies in another library's file. It follows from the `Info`, never from shapes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import haiku as hk
import numpy as np

from haiku_aux._info.axes import CONVOLUTION, has_fan_axes, matrix_view, transposed
from haiku_aux._info.marks import mark_data
from haiku_aux._info.record import ROLES_WITH_FANS, Info
from haiku_aux._select.selectors import where

Shape = tuple[int, ...]

_CONVOLUTIONS = (hk.ConvND, hk.DepthwiseConv1D, hk.DepthwiseConv2D, hk.DepthwiseConv3D)
_IS_CONVOLUTION = where(module=_CONVOLUTIONS).optional()
_IS_TRANSPOSED = where(module=hk.ConvNDTranspose).optional()
_HAS_GATES = where(within=(hk.GRU, hk.LSTM)).optional()


class UnknownLayout(ValueError):
    """We cannot tell how the parameter would lie. The message continues "x: "."""


class Arrangement(NamedTuple):
    """One way in which a parameter, or a slice of its stack, lies in a file."""

    stored_shape: Shape
    order: tuple[int, ...]  # The stored axes, in the order of the file.
    shape: Shape  # In the file, where neighbouring axes may be merged.
    fan_out_axis: int | None  # In the file. A fused tensor is split along it.
    flipped: tuple[int, ...] = ()  # The stored axes that run backwards in the file.

    def to_stored(self, tensor: np.ndarray) -> np.ndarray:
        unmerged = tensor.reshape([self.stored_shape[axis] for axis in self.order])
        return np.flip(unmerged.transpose(np.argsort(self.order)), self.flipped)

    def to_file(self, param: np.ndarray) -> np.ndarray:
        return np.flip(param, self.flipped).transpose(self.order).reshape(self.shape)

    def changes(self) -> list[str]:
        """What `to_stored` does, in words."""
        long_axes = [axis for axis in self.order if self.stored_shape[axis] > 1]
        is_reshaped = self.shape != tuple(self.stored_shape[axis] for axis in self.order)
        done = {
            "transposed": long_axes != sorted(long_axes),
            "flipped": self.flipped,
            "reshaped": is_reshaped,
        }
        return [word for word, applies in done.items() if applies]


def without_ones(shape: Sequence[int]) -> Shape:
    """Axes of length 1 do not change how values lie."""
    return tuple(size for size in shape if size != 1)


def fused_shape(arrangements: Sequence[Arrangement]) -> Shape | None:
    """The shape of the tensor that holds these side by side along their fan-out, if one can."""
    first, *others = arrangements
    axis = first.fan_out_axis
    if not others:
        return first.shape
    if axis is None:
        return None
    rests = {
        (each.fan_out_axis, each.shape[:axis], each.shape[axis + 1 :]) for each in arrangements
    }
    if len(rests) > 1:
        return None
    total = sum(each.shape[axis] for each in arrangements)
    return (*first.shape[:axis], total, *first.shape[axis + 1 :])


def arrangements(info: Info, layout: str, source_info: Info | None = None) -> list[Arrangement]:
    """The ways in which a file of this layout may hold the parameter; the usual one first."""
    if layout == "haiku":
        return _in_haiku_layout(info, source_info)
    if _HAS_GATES(info):
        raise UnknownLayout(
            "PyTorch's recurrent layers order and combine their gates otherwise than Haiku's. "
            "Convert these tensors yourself, and pass them with the layout 'haiku'"
        )
    if info.role in ROLES_WITH_FANS and has_fan_axes(info):
        return _torch_matrix(info)
    may_be_weight = info.role == "unknown" and "weight" not in info.ruled_out
    if (info.role in ROLES_WITH_FANS or may_be_weight) and len(without_ones(info.layer_shape)) > 1:
        raise UnknownLayout(
            "its axes are unknown. Let `hka.infer_from_use` read them, set `role`, `fan_in_axes` "
            "and `fan_out_axes` with `hka.retag`, or give its rule the layout 'haiku'"
        )
    as_stored, *merged = _in_haiku_layout(info, None)
    squeezed = _arrangement(
        info, _vector_groups(info, merge=False), fan_out_group=len(info.stack_shape)
    )
    return {"bias": [*merged, squeezed], "norm": [squeezed]}.get(info.role, [as_stored])


def _arrangement(
    info: Info, groups: Sequence[Sequence[int]], fan_out_group: int | None, flipped: Shape = ()
) -> Arrangement:
    """Each group of stored axes makes one axis of the file."""
    shape = tuple(math.prod(info.shape[axis] for axis in group) for group in groups)
    order = tuple(axis for group in groups for axis in group)
    return Arrangement(info.shape, order, shape, fan_out_group, flipped)


def _each_alone(axes: Sequence[int]) -> list[list[int]]:
    return [[axis] for axis in axes]


def _vector_groups(info: Info, merge: bool) -> list[list[int]]:
    """The stack axes, then a bias's or a norm's own: all as one, or one for each long axis."""
    stack_rank = len(info.stack_shape)
    own: list[list[int]] = [[]]
    for axis in range(stack_rank, len(info.shape)):
        starts_group = info.shape[axis] > 1 and any(info.shape[a] > 1 for a in own[-1])
        if starts_group and not merge:
            own.append([])
        own[-1].append(axis)
    return _each_alone(range(stack_rank)) + own


def _in_haiku_layout(info: Info, source_info: Info | None) -> list[Arrangement]:
    axes = range(len(info.shape))
    if not has_fan_axes(info):
        long_axes = [axis for axis in axes[len(info.stack_shape) :] if info.shape[axis] > 1]
        is_vector = info.role in ("bias", "norm") or len(long_axes) == 1
        fan_out_axis = long_axes[0] if is_vector and long_axes else None
        as_stored = _arrangement(info, _each_alone(axes), fan_out_axis)
        if info.role != "bias":
            return [as_stored]
        return [
            as_stored,
            _arrangement(info, _vector_groups(info, merge=True), len(info.stack_shape)),
        ]

    order = _order_in_source(info, source_info)
    found = [_arrangement(info, _each_alone(order), order.index(info.fan_out_axes[0]))]
    view = matrix_view(info, "restore")
    if view.order == order:  # Heads and their features may be one axis in the file.
        groups = [*_each_alone(view.separate_axes), view.fan_in_axes, view.fan_out_axes]
        found.append(_arrangement(info, groups, len(groups) - 1))
    return found


def _order_in_source(info: Info, source_info: Info | None) -> tuple[int, ...]:
    """One of our own files knows its fan axes, which need not be those of the target."""
    order = tuple(range(len(info.shape)))
    if source_info is None or not has_fan_axes(source_info):
        return order

    def fans_from_the_end(each: Info) -> list[list[int]]:
        fans = each.fan_in_axes, each.fan_out_axes
        return [[axis - len(each.shape) for axis in axes] for axes in fans]

    rank, source_fans = len(info.layer_shape), fans_from_the_end(source_info)
    is_comparable = info.role == source_info.role and rank == len(source_info.layer_shape)
    if not is_comparable or fans_from_the_end(info) == source_fans:
        return order
    swapped = (*order[:-2], order[-1], order[-2])
    if rank == 2 and fans_from_the_end(transposed(info, swapped)) == source_fans:
        return swapped
    raise UnknownLayout(
        f"the source has other fan axes ({source_info!r}). Rearrange it yourself, and pass plain "
        "params"
    )


def _torch_matrix(info: Info) -> list[Arrangement]:
    view = matrix_view(info, "restore")
    separate = _each_alone(view.separate_axes)
    fan_in, fan_out, first = view.fan_in_axes, view.fan_out_axes, len(separate)
    if info.role == "embedding":  # [rows, features]
        merged = _arrangement(info, [*separate, fan_in, fan_out], first + 1)
        apart = _arrangement(info, separate + _each_alone(fan_in + fan_out), first + len(fan_in))
        return [merged, apart]
    if _IS_TRANSPOSED(info):  # [in, out, window], as the gradient of a convolution: so mirrored.
        *window, channels = fan_in
        groups = [*separate, [channels], fan_out, *_each_alone(window)]
        return [_arrangement(info, groups, first + 1, flipped=tuple(window))]

    channels_from_end = (-2, False) if _IS_CONVOLUTION(info) else mark_data(info, CONVOLUTION)
    if channels_from_end is None:  # [out, in]
        return [_arrangement(info, [*separate, fan_out, fan_in], first)]
    channels, is_upsampling = channels_from_end
    if is_upsampling:
        raise UnknownLayout(
            "it is a hand-written transposed convolution, whose kernel may or may not be mirrored. "
            "Use `hk.ConvNDTranspose`, or convert it yourself and give its rule the layout 'haiku'"
        )
    channels += len(info.shape)
    window = [axis for axis in fan_in if axis != channels]
    return [_arrangement(info, [*separate, fan_out, [channels], *_each_alone(window)], first)]

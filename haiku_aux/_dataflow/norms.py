"""Recognizes a norm: an activation over its deviation, times a scale, plus an offset."""

import enum
from collections.abc import Iterator
from typing import NamedTuple

from haiku_aux._dataflow.flow import Flow, Param
from haiku_aux._dataflow.graph import REARRANGING, Value
from haiku_aux._dataflow.views import Form, Use, View

_REACH = 12  # How many operations a pattern may span. It keeps the whole walk linear.
_PRODUCTS = REARRANGING | {"mul", "div"}
_WITHIN_VARIANCE = _PRODUCTS | {"add", "sub", "max", "select_n", "reduce", "psum", "psum_invariant"}


class _Kind(enum.IntEnum):
    ACTIVATION = enum.auto()
    INVERSE_DEVIATION = enum.auto()
    SCALE = enum.auto()
    OTHER = enum.auto()


class _Factor(NamedTuple):
    kind: _Kind
    value: Value


def is_scale(use: Use, flow: Flow) -> bool:
    """Whether the parameter is the one scale in a product that normalizes an activation."""
    if use.view.form > Form.SHIFTED or not _long_axes(use.value, use.view):
        return False  # One number for all is a gate or a temperature.
    product = use.node.outputs[0]
    return _completes_norm(product, use.value, flow, reach=4)


def _completes_norm(product: Value, scale: Value, flow: Flow, reach: int) -> bool:
    if _scale_of(product, flow, candidate=scale) is scale:
        return not _is_scaled_again(product, flow)
    # The other factors may come later, as in `scale * x / deviation`.
    return bool(reach and product.uses) and all(
        node.op in _PRODUCTS and _completes_norm(node.outputs[0], scale, flow, reach - 1)
        for node in product.uses
    )


def _is_scaled_again(product: Value, flow: Flow) -> bool:
    """In `gain * normalized * scale`, nothing tells which of the two vectors is the norm's."""
    for node in product.uses:
        if node.op in REARRANGING and _is_scaled_again(node.outputs[0], flow):
            return True
        if node.op == "mul":
            factors = _factors(node.other_input(product), flow, candidate=None)
            if any(factor.kind is _Kind.SCALE for factor in factors):
                return True
    return False


def is_offset(param: Param, use: Use, flow: Flow) -> bool:
    """Whether the parameter is added to a scaled norm, and lies just as its scale does."""
    scale = _scale_of(use.node.other_input(use.value), flow, candidate=None)
    if scale is None or use.view.form is not Form.PLAIN:
        return False
    scale_param, scale_view = next(iter(flow.views[scale].items()))
    if len(param.picked_axes(use.view)) != len(scale_param.picked_axes(scale_view)):
        return False
    ours, theirs = _long_axes(use.value, use.view), _long_axes(scale, scale_view)
    if len(use.value.shape) == len(scale.shape):
        return ours == theirs
    return list(ours.values()) == list(theirs.values())


def _long_axes(value: Value, view: View) -> dict[int, int]:
    """The size of each axis along which the value varies."""
    return {axis: value.shape[axis] for axis in sorted(view.varying_axes) if value.shape[axis] > 1}


def _scale_of(product: Value, flow: Flow, candidate: Value | None) -> Value | None:
    """The scale, if this is exactly a scale times an activation over its deviation."""
    factors = sorted(_factors(product, flow, candidate), key=lambda factor: factor.kind)
    if [kind for kind, _ in factors] != [_Kind.ACTIVATION, _Kind.INVERSE_DEVIATION, _Kind.SCALE]:
        return None
    _, (_, deviation), (_, scale) = factors
    axes = _long_axes(scale, next(iter(flow.views[scale].values())))
    if len(axes) > 1:
        # Along some normalized axes and some others, it may as well be a gate for each position.
        if len(deviation.shape) != len(scale.shape):
            return None
        if len({deviation.shape[axis] == 1 for axis in axes}) > 1:
            return None
    return scale


def _factors(
    value: Value, flow: Flow, candidate: Value | None, power: int = 1, reach: int = _REACH
) -> Iterator[_Factor]:
    """The factors of a product, but for constants and single numbers. `power` is 1 or -1."""
    views = list(flow.views.get(value, {}).values())
    if views and (value is candidate or not views[0].lookup):
        if any(_long_axes(value, view) for view in views):
            could_be_scale = power > 0 and all(view.form <= Form.SHIFTED for view in views)
            yield _Factor(_Kind.SCALE if could_be_scale else _Kind.OTHER, value)
    elif value.is_constant:
        return
    elif _power_of_deviation(value) == -power:
        yield _Factor(_Kind.INVERSE_DEVIATION, value)
    elif reach and value.source and value.op == "integer_pow" and value.source.detail == -1:
        yield from _factors(value.inputs[0], flow, candidate, -power, reach - 1)
    elif reach and value.op in _PRODUCTS and not views:
        parts = value.inputs if value.op in ("mul", "div") else value.inputs[:1]
        for index, part in enumerate(parts):
            is_divisor = value.op == "div" and index == 1
            yield from _factors(part, flow, candidate, -power if is_divisor else power, reach - 1)
    else:
        yield _Factor(_Kind.ACTIVATION if value.is_data and power > 0 else _Kind.OTHER, value)


def _power_of_deviation(value: Value) -> int:
    """1 if this is a standard deviation of activations, -1 if its inverse, and else 0."""
    variables = [part for part in value.inputs if not part.is_constant]
    has_epsilon = value.op in ("add", "max") and len(variables) == 1
    if has_epsilon:
        value = variables[0].before_rearranging()
    power = {"sqrt": 1, "rsqrt": -1}.get(value.op, 0)
    if value.op == "pow":
        exponent = value.inputs[1].before_rearranging()
        if not exponent.shape and exponent.known in (0.5, -0.5):
            power = int(2 * exponent.known)
    return power if power and value.is_data and _is_variance(value.inputs[0]) else 0


def _is_variance(
    value: Value, is_summed: bool = False, is_divided: bool = False, reach: int = _REACH
) -> bool:
    """Whether this is a mean of squares, or a stored statistic. A mere sum makes a cosine."""
    node = value.source
    if node is None:
        return value.is_data and not value.is_learned and not is_summed
    is_square = node.op == "mul" and node.inputs[0] is node.inputs[1]
    if is_square or node.op in ("square", "integer_pow", "pow"):
        return is_summed and is_divided
    if not reach or node.op not in _WITHIN_VARIANCE:
        return False
    is_summed = is_summed or node.op == "reduce"
    is_divided = is_divided or node.op in ("mul", "div")
    earlier = [part for part in node.inputs if part.is_data]
    return any(_is_variance(part, is_summed, is_divided, reach - 1) for part in earlier)

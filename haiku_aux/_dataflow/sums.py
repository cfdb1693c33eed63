"""Reads a parameter that is added to an activation: a bias, or a table of positions."""

from typing import NamedTuple

from haiku_aux._dataflow.flow import Flow, Param
from haiku_aux._dataflow.graph import REARRANGING, Node, Value
from haiku_aux._dataflow.kernels import result_layout, sides_of
from haiku_aux._dataflow.reading import Reading
from haiku_aux._dataflow.views import (
    NO_AXES,
    Axes,
    Layout,
    Use,
    carry_layout,
    follow_layout,
    stored_axes,
)

_REACH = 12  # How many operations a pattern may span. It keeps the whole walk linear.

# In the layout of an activation, these stand in for stored axes.
_FEATURE: Axes = frozenset([0])
_EXPERT: Axes = frozenset([1])


class Layer(NamedTuple):
    """The product that a bias belongs to."""

    node: Node
    kernel: Param
    picked_axes: int  # How many axes of the kernel were indexed to get this layer's matrix.


def layer_awaiting_bias(use: Use, flow: Flow) -> Layer | None:
    """The layer, if the parameter is added along just the output axes of one that has no bias."""
    terms = _terms(use.node.other_input(use.value), reach=4)
    if any(term in flow.views and not term.is_data for term in terms):
        return None
    ours = {
        axis: use.value.shape[axis] for axis in use.view.varying_axes & use.value.varying_axes()
    }
    for term in terms:
        for layer, layout in _layers_behind(term, flow, _REACH):
            features = {a: n for a, n in enumerate(term.shape) if n > 1 and layout[a] & _FEATURE}
            if features == {a: n for a, n in ours.items() if not layout[a] & _EXPERT}:
                return layer
    return None


def _terms(value: Value, reach: int) -> list[Value]:
    """The terms of a sum. One that others read too is a residual stream, and stays closed."""
    if value.op == "add" and len(value.uses) == 1 and reach:
        return [term for part in value.inputs for term in _terms(part, reach - 1)]
    return [value]


def _layers_behind(value: Value, flow: Flow, reach: int) -> list[tuple[Layer, Layout]]:
    """If this is a product that nothing else reads: its kernels, with their axes in it."""
    node = value.source
    if not (node and reach) or len(value.uses) > 1:
        return []
    if node.op == "contract":
        return _layers_of(node, flow)
    learned = [each for each in node.inputs if each.is_learned]
    meets_data = any(each.is_data for each in node.inputs if each not in learned)
    is_rescaling = node.op in ("mul", "div") and not meets_data
    if len(learned) != 1 or not (node.op in REARRANGING or is_rescaling):
        return []
    found = _layers_behind(learned[0], flow, reach - 1)
    moved = [(layer, carry_layout(node, learned[0], layout)) for layer, layout in found]
    return [(layer, layout) for layer, layout in moved if layout is not None]


def _layers_of(node: Node, flow: Flow) -> list[tuple[Layer, Layout]]:
    layers = []
    for operand in reversed(node.inputs):
        kernel = flow.matrix_in(operand)
        if kernel:
            view, sides = flow.views[operand][kernel], sides_of(node, operand)
            kinds = dict.fromkeys(sides.outputs, _FEATURE) | dict.fromkeys(sides.shared, _EXPERT)
            layout = tuple(
                kinds.get(a, NO_AXES) if stored else NO_AXES for a, stored in enumerate(view.layout)
            )
            layer = Layer(node, kernel, len(kernel.picked_axes(view)))
            layers.append((layer, result_layout(node, operand, layout)))
    return layers


def read_added_table(param: Param, use: Use, flow: Flow) -> Reading | None:
    """A table lies along the features of an activation, and along its positions too."""
    view = use.view
    axes = param.long_axes(view.stored_axes)
    if len(axes) < 2 or param.picked_axes(view):
        return None
    before = _features_before(use.node.other_input(use.value), flow, _REACH)
    if before:
        features = view.along(axis for axis, kinds in enumerate(before) if kinds)
    else:
        features = _features_after(use, flow)
    features &= axes
    if not features or features == axes:
        return None
    return Reading(("embedding",), fan_in=axes - features, fan_out=features)


def _features_before(value: Value, flow: Flow, reach: int) -> Layout | None:
    """The axes of an activation that the latest kernel or table gave to it."""
    node = value.source
    if not (node and reach and value.is_data):
        return None
    if node.op == "contract":
        return next((layout for _, layout in _layers_of(node, flow)), None)
    for param, view in flow.views.get(value, {}).items():
        if view.lookup:
            return tuple(_FEATURE if param.long_axes(axes) else NO_AXES for axes in view.layout)
    for earlier in node.inputs:
        if earlier.is_learned and node.op not in ("reduce", "carry"):
            layout = _features_before(earlier, flow, reach - 1)
            layout = layout and carry_layout(node, earlier, layout)
            if layout and any(layout):
                return layout
    return None


def _features_after(use: Use, flow: Flow) -> Axes:
    """The stored axes of an added parameter that the next kernel reads."""
    for node, value, layout in follow_layout(use.value, use.view.layout, 4 * _REACH):
        if node.op == "contract" and flow.has_kernel_besides(node, value):
            return stored_axes(layout) - stored_axes(result_layout(node, value, layout))
    return NO_AXES

"""Tells an axis of experts from the fan axes beside it.

When every expert runs on every input, their first layer is just like a fused projection. What
comes after tells them apart: each slice meets a kernel of its own, or a router weighs the slices
and sums them.
"""

from collections.abc import Iterator

from haiku_aux._dataflow.flow import Flow, Param
from haiku_aux._dataflow.graph import Node, Value
from haiku_aux._dataflow.kernels import contraction_of, result_layout, sides_of
from haiku_aux._dataflow.views import NO_AXES, Axes, Layout, Use, follow_layout, stored_axes

_REACH = 48


def find_expert_axes(kernels: list[tuple[Param, Use]], flow: Flow) -> dict[Param, Axes]:
    """The stored axes that hold experts, for these kernels and for those that follow them."""
    found: dict[Param, Axes] = {}
    for kernel in kernels:
        for param, axes in _expert_axes_from(*kernel, flow):
            found[param] = found.get(param, NO_AXES) | axes
    return found


def _expert_axes_from(param: Param, use: Use, flow: Flow) -> Iterator[tuple[Param, Axes]]:
    product = use.node.outputs[0]
    start = result_layout(use.node, use.value, use.view.layout)
    own = {product}
    routed = NO_AXES  # The stored axes along which a router has weighed the slices.
    for node, value, layout in follow_layout(product, start, _REACH):
        routers = [x for x in node.inputs if x not in own and x.from_input and x.is_learned]
        if node.op == "mul" and routers:
            routed |= _leading_part(layout, routers[0].varying_axes())
        elif node.op == "reduce" and node.detail == "sum":
            kept = stored_axes(layout[axis] for axis in node.axis_map if axis is not None)
            yield param, (routed & stored_axes(layout)) - kept
        elif node.op == "contract":
            yield from _expert_axes_in_product(param, node, value, layout, routed, routers, flow)
        own.update(node.outputs)


def _leading_part(layout: Layout, axes: set[int]) -> Axes:
    """The stored axes along `axes`, if they are the first in the layout and others come after."""
    ours = [axis for axis, stored in enumerate(layout) if stored]
    chosen = [axis for axis in ours if axis in axes]
    if chosen == ours or chosen != ours[: len(chosen)]:
        return NO_AXES
    return stored_axes(layout[axis] for axis in chosen)


def _expert_axes_in_product(
    param: Param,
    node: Node,
    value: Value,
    layout: Layout,
    routed: Axes,
    routers: list[Value],
    flow: Flow,
) -> Iterator[tuple[Param, Axes]]:
    contraction = contraction_of(node)
    labels = dict(zip(node.inputs, contraction.operands))
    ours = labels[value]
    for router in routers:
        # Attention's keys and weights have an axis of their own. A router has none.
        if set(labels[router]) < set(ours):
            routed |= _leading_part(layout, {ours.index(label) for label in labels[router]})
    summed = [label for label in ours if label not in contraction.result]
    expert_labels = {label for label in summed if routed & layout[ours.index(label)]}

    for operand in node.inputs:
        kernel = flow.matrix_in(operand)
        if kernel and operand is not value:
            sides, view = sides_of(node, operand), flow.views[operand][kernel]
            if view.along(sides.inputs) and view.along(sides.outputs):
                expert_labels |= {labels[operand][a] for a in sides.shared if view.layout[a]}
                axes = [a for a, label in enumerate(labels[operand]) if label in expert_labels]
                yield kernel, view.along(axes)
    yield param, stored_axes(axes for axes, label in zip(layout, ours) if label in expert_labels)

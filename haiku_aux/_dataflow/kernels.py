"""Reads a parameter that is an operand of a matrix product, an einsum or a convolution."""

from typing import NamedTuple

import numpy as np

from haiku_aux._dataflow.flow import Flow, Param
from haiku_aux._dataflow.graph import REARRANGING, Contraction, Node, Value
from haiku_aux._dataflow.reading import ACTIVATION, FACTOR, Reading, anything
from haiku_aux._dataflow.views import NO_AXES, Form, Layout, Use, follow_layout, operations_after

_REACH = 24  # How many operations a pattern may span. It keeps the whole walk linear.


class Sides(NamedTuple):
    """The axes of one operand, by what the product does with them."""

    inputs: list[int]  # Summed against an activation.
    outputs: list[int]  # Kept, and not an activation's own.
    shared: list[int]  # Kept along with an activation's, as a batch or an expert axis is.


def contraction_of(node: Node) -> Contraction:
    """The labels of a "contract" node."""
    assert node.contraction
    return node.contraction


def sides_of(node: Node, value: Value) -> Sides:
    """What the product `node` does with the axes of its operand `value`."""
    contraction = contraction_of(node)
    position = node.inputs.index(value)
    of_data: set[int] = set()
    of_others: set[int] = set()
    for index, (operand, labels) in enumerate(zip(node.inputs, contraction.operands)):
        if index != position:
            is_activation = operand.is_data or len(node.inputs) == 2
            (of_data if is_activation else of_others).update(labels)

    sides, links = Sides([], [], []), []
    for axis, label in enumerate(contraction.operands[position]):
        if label in contraction.result:
            (sides.shared if label in of_data else sides.outputs).append(axis)
        elif label in of_others and label not in of_data:
            links.append(axis)
        else:
            sides.inputs.append(axis)
    # In `x @ a @ b`, the axis between the two parameters is a's output and b's input.
    (sides.outputs if sides.inputs else sides.inputs).extend(links)
    return sides


def result_layout(node: Node, value: Value, layout: Layout) -> Layout:
    """Where the axes of the operand `value` lie in the product."""
    contraction = contraction_of(node)
    by_label = dict(zip(contraction.operands[node.inputs.index(value)], layout))
    return tuple(by_label.get(label, NO_AXES) for label in contraction.result)


def softmax_follows(product: Node, reach: int) -> bool:
    """Whether the product gives scores, as one of queries and keys does."""
    following = operations_after(product.outputs[0], reach)
    return any(node.op == "reduce" and node.detail == "max" for node in following)


def read_operand(param: Param, use: Use, flow: Flow) -> Reading:
    """A parameter that is summed along some of its axes and kept along others is a kernel."""
    node, value, view = use.node, use.value, use.view
    if node.inputs.count(value) > 1:
        return anything("it is multiplied by itself")
    if any(view.varying_axes < other.varying_axes for other in flow.views[value].values()):
        return FACTOR  # It is the gain of a larger parameter.

    partners = [operand for operand in node.inputs if operand is not value]
    sides = sides_of(node, value)
    fan_in = view.along(sides.inputs) - param.stack_axes
    fan_out = view.along(sides.outputs) - param.stack_axes
    if not (fan_in and fan_out):
        is_the_only_kernel = not any(map(flow.matrix_in, partners))
        if fan_in and is_the_only_kernel and view.form is Form.PLAIN:
            return anything("it is summed against an activation, but has no output axis")
        return FACTOR if len(partners) > 1 or view.form is Form.NONLINEAR else ACTIVATION
    if fan_in & fan_out:
        return anything("one of its axes is reshaped into both an input and an output")
    if view.form > Form.RESCALED:
        return anything("it goes through a nonlinear function before it is used as a matrix")

    doubt = _why_maybe_no_weight(use, partners, flow)
    roles = ("weight", "embedding", "other") if doubt else ("weight",)
    only_meets_state = all(other.is_data and not other.from_input for other in partners)
    return Reading(roles, fan_in, fan_out, doubt, is_incidental=only_meets_state, layer=node)


def _why_maybe_no_weight(use: Use, partners: list[Value], flow: Flow) -> str:
    """Tables and learned queries are used in the same products as weights, in a few settings."""
    if any(map(_is_one_hot, partners)):
        return "it multiplies a one-hot input, as either a weight or a table may"
    if _softmax_follows_along_input(use):
        return "a softmax along an axis of the input follows, as it does for a learned query"
    if any(other.from_input for other in partners):
        return ""
    if any(other.is_data for other in partners):
        return "it meets only the model's state"
    meets_product = any(other.before_rearranging().op == "contract" for other in partners)
    if meets_product or any(map(flow.matrix_in, partners)):
        return "it meets only other parameters"
    if all(other.is_constant for other in partners) and _joins_activations(use.node.outputs[0]):
        return "it multiplies a constant and is then added, as a resized table is"
    return ""


def _is_one_hot(value: Value) -> bool:
    value = value.before_rearranging()
    if value.known is not None:
        return bool(np.isin(value.known, (0, 1)).all())
    # `jax.nn.one_hot` compares with a range. Comparing two inputs gives an ordinary feature.
    return value.op == "eq" and any(x.is_constant and x.varying_axes() for x in value.inputs)


def _joins_activations(value: Value) -> bool:
    for node in value.uses:
        if node.op in REARRANGING or (node.op == "contract" and not node.outputs[0].is_data):
            if any(map(_joins_activations, node.outputs)):
                return True
        elif node.op in ("add", "concatenate", "output"):
            return True
    return False


def _softmax_follows_along_input(use: Use) -> bool:
    product = use.node.outputs[0]
    layout = result_layout(use.node, use.value, use.view.layout)
    scores = {product}  # The product, scaled or masked, but with nothing learned added to it.
    for node, value, features in follow_layout(product, layout, _REACH):
        if value not in scores:
            continue
        if node.op == "reduce" and node.detail == "max":
            reduced = [axis for axis in range(len(features)) if axis not in node.axis_map]
            is_subtracted = any(other.op == "sub" for other in value.uses)
            if is_subtracted and not any(features[axis] for axis in reduced):
                return True
        elif node.op in REARRANGING or node.op in ("mul", "div", "add", "select_n"):
            meets_learned = any(other.is_learned for other in node.inputs if other is not value)
            scores.update(() if meets_learned else node.outputs)
        if not any(later.order > node.order for score in scores for later in score.uses):
            break
    return False

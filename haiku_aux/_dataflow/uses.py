"""Gives each use of a parameter its reading."""

from haiku_aux._dataflow import norms, sums
from haiku_aux._dataflow.flow import Flow, Param
from haiku_aux._dataflow.kernels import read_operand, result_layout, softmax_follows
from haiku_aux._dataflow.reading import ACTIVATION, FACTOR, TERM, Reading, anything
from haiku_aux._dataflow.views import Form, Use, carry_layout, follow_layout, stored_axes

_REACH = 24
_JOINING = ("concatenate", "carry", "dynamic_update_slice", "join")


def read_uses(param: Param, flow: Flow) -> list[Reading]:
    """What each use of the parameter says."""
    for use in param.uses:
        # Activations that come from constants alone look like parameters, and are followed as such.
        bias = None if use.is_final else _bias(param, use, flow)
        if bias:
            return [bias]
    return [_read(param, use, flow) for use in param.uses if use.is_final]


def _read(param: Param, use: Use, flow: Flow) -> Reading:
    node, view = use.node, use.view
    if view.form is Form.STATISTIC or (node.op == "output" and not view.lookup):
        return anything("it is only returned or summarized")._replace(is_incidental=True)
    if view.lookup:
        return _read_looked_up(param, use, flow)
    if node.op == "contract":
        return read_operand(param, use, flow)
    if not (node.is_elementwise or node.op in _JOINING):
        return anything(f"it meets the operation {node.op!r}")

    if node.op in ("mul", "div"):
        if norms.is_scale(use, flow):
            return Reading(("norm",))
        fallback = FACTOR
    elif node.op in ("add", "sub"):
        reading = _read_term(param, use, flow)
        if reading:
            return reading
        fallback = TERM
    else:
        fallback = ACTIVATION
    if _may_yet_be_kernel(param, use, flow):
        return anything("it is combined with activations, and then summed as a kernel is")
    return fallback


def _bias(param: Param, use: Use, flow: Flow) -> Reading | None:
    if use.node.op != "add" or use.view.form is not Form.PLAIN:
        return None
    layer = sums.layer_awaiting_bias(use, flow)
    # One row of a table is a bias only where the kernel is one of several too.
    if layer and len(param.picked_axes(use.view)) <= layer.picked_axes:
        return Reading(("bias",))
    return None


def _read_term(param: Param, use: Use, flow: Flow) -> Reading | None:
    is_only_sliced = len(param.long_axes(use.view.stored_axes)) > len(use.value.varying_axes())
    table = sums.read_added_table(param, use, flow) if use.view.form <= Form.SUMMED else None
    if table and is_only_sliced:  # A table cut to one position has the shape of a bias.
        return table
    if norms.is_offset(param, use, flow):
        return Reading(("norm",))
    return _bias(param, use, flow) or table


def _read_looked_up(param: Param, use: Use, flow: Flow) -> Reading:
    """Rows that are looked up are embeddings, unless they go on to serve as something else."""
    node, view = use.node, use.view
    assert view.lookup
    indices = view.lookup.inputs[1]
    rows = param.long_axes(frozenset(pick.axis for pick in view.picks if pick.node is view.lookup))
    features = view.stored_axes - param.stack_axes

    if node.op == "contract":
        reading = read_operand(param, use, flow)
        meets_kernel = flow.has_kernel_besides(node, use.value)
        if reading.layer and not meets_kernel:
            return reading
        is_list_of_constants = not indices.is_data and len(indices.shape) <= 2
        if is_list_of_constants and not meets_kernel:
            return anything("its rows are reordered by fixed indices before a product")
    elif node.op == "add" and indices.is_data and sums.layer_awaiting_bias(use, flow):
        doubt = "its rows are added to a layer that has no bias, as biases or as embeddings"
        return _bias(param, use, flow) or Reading(("bias", "embedding"), doubt=doubt)
    elif node.op in ("mul", "div") and norms.is_scale(use, flow):
        return Reading(("norm", "embedding"), doubt="its rows scale a norm")

    if not features:
        return TERM._replace(doubt="single numbers are looked up in it")
    if len(param.long_axes(features)) > 1 and _may_yet_be_kernel(param, use, flow):
        return anything("its slices are looked up, changed, and then summed as a kernel is")
    return Reading(("embedding",), fan_in=rows, fan_out=features)


def _may_yet_be_kernel(param: Param, use: Use, flow: Flow) -> bool:
    """Whether a parameter with several axes takes part in something like a matrix product."""
    view = use.view
    # A convolution may be written as a sum of shifted inputs, each times one row.
    is_row_times_input = use.node.op == "mul" and param.picked_axes(view) and not view.lookup
    if is_row_times_input and any(later.op == "add" for later in use.node.outputs[0].uses):
        return True
    if len(param.long_axes(view.stored_axes)) < 2:
        return False
    for node, value, layout in follow_layout(use.value, view.layout, _REACH):
        sums_our_product = node.detail == "sum" and value.source is use.node and value.op == "mul"
        if node.op == "contract" and not flow.has_kernel_besides(node, value):
            result = result_layout(node, value, layout)
        elif sums_our_product:
            result = carry_layout(node, value, layout) or ()
        else:
            continue
        before, after = (param.long_axes(stored_axes(each)) for each in (layout, result))
        if after and after < before and not softmax_follows(node, reach=6):
            return True
    return False

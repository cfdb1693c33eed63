"""Tells whether the slices along an axis run one after another, or side by side."""

import collections
from collections.abc import Hashable

from haiku_aux._dataflow.flow import Flow, Param
from haiku_aux._dataflow.graph import Loop, Node, Value, leads_to
from haiku_aux._dataflow.views import Form, Use
from haiku_aux._info.axes import OWN_DEPTH_AXIS
from haiku_aux._info.marks import RETAGGED, mark_data, with_mark
from haiku_aux._info.record import Info, replace
from haiku_aux._tree.paths import Key


def with_stack_kinds(infos: dict[Key, Info], flow: Flow) -> dict[Key, Info]:
    """The records, with what their uses show of each axis that holds several layers."""
    members: dict[tuple[int, ...], list[Param]] = collections.defaultdict(list)
    for param in flow.params.values():
        for axis in range(len(param.info.stacks)):
            members[param.info.stacks[: axis + 1]].append(param)
    kinds = {stack: _kind_of_group(params, len(stack) - 1) for stack, params in members.items()}

    result = {}
    for key, info in infos.items():
        if info.stacks and "stack_kinds" not in (mark_data(info, RETAGGED) or ()):
            found = [kinds[info.stacks[: axis + 1]] for axis in range(len(info.stacks))]
            merged = [old if new == "unknown" else new for old, new in zip(info.stack_kinds, found)]
            info = replace(info, stack_kinds=tuple(merged))
        result[key] = info
    return _with_own_depth_axes(result, flow)


def _with_own_depth_axes(infos: dict[Key, Info], flow: Flow) -> dict[Key, Info]:
    """A module may ask for all its layers in one array, and loop over the first axis itself."""
    groups: dict[Hashable, list[Param]] = collections.defaultdict(list)
    for param in flow.params.values():
        axis = len(param.stack_axes)
        picks = [pick for use in param.uses for pick in use.view.picks if pick.axis == axis]
        if picks and picks[0].node.op != "lookup":
            loop, _ = _loop_of(picks[0].node)
            groups[axis, loop or (param.info.module, param.info.shape[axis])].append(param)
    for params in groups.values():
        if not any(infos[param.key].role == "weight" for param in params):
            continue
        kind = _kind_of_group(params, len(params[0].stack_axes))
        if kind != "parallel":
            first = min(param.info.order for param in params)
            for param in params:
                infos[param.key] = with_mark(infos[param.key], OWN_DEPTH_AXIS, first, kind)
    return infos


def _kind_of_group(params: list[Param], axis: int) -> str:
    """One parameter that reads what the slice before it computed makes the whole stack depth."""
    kinds = set()
    for param in params:
        uses = [use for use in param.uses if use.view.form < Form.STATISTIC and use.node.outputs]
        if uses and param.info.shape[axis] > 1:
            kind = _kind(uses, axis)
            if kind in ("sequential", "reversed"):
                return kind
            kinds.add(kind)
    return "parallel" if kinds == {"parallel"} else "unknown"


def _kind(uses: list[Use], axis: int) -> str:
    picked = [(use, pick.node) for use in uses for pick in use.view.picks if pick.axis == axis]
    if not picked:
        meets_activation = all(use.node.op == "contract" or use.node.is_elementwise for use in uses)
        return "parallel" if meets_activation else "unknown"
    use, pick = picked[0]
    if any(index.is_data for index in _indices_of(pick)):
        return "parallel"  # The input chooses a slice.
    loop, runs_in_order = _loop_of(pick)
    if loop:
        if not _feeds_next_step(use, loop):
            return "parallel"
        if not runs_in_order:
            return "unknown"
        return "reversed" if loop.is_reversed else "sequential"
    return _kind_of_unrolled(picked, axis)


def _kind_of_unrolled(picked: list[tuple[Use, Node]], axis: int) -> str:
    """For slices that are taken by Python numbers."""
    first_uses: dict[int | None, Use] = {}
    for use, pick in sorted(picked, key=lambda pair: pair[0].node.order):
        first_uses.setdefault(_fixed_index(pick), use)
    if None in first_uses or len(first_uses) < 2:
        return "unknown"
    first, second, *_ = first_uses.values()
    if not leads_to(first.node, second.node.inputs):
        return "parallel"
    indices = list(first_uses)
    if indices == list(range(len(indices))):
        return "sequential"
    return "reversed" if indices[::-1] == list(range(len(indices))) else "unknown"


def _slicing_of(pick: Node) -> Node:
    """Indexing takes a slice of length 1, and then drops its axis."""
    source = pick.inputs[0].source
    is_squeeze = pick.op != "lookup" and not pick.loop and pick.detail is None
    return source if is_squeeze and source and source.op == "slice" else pick


def _indices_of(pick: Node) -> list[Value]:
    return _slicing_of(pick).inputs[1:]


def _fixed_index(pick: Node) -> int | None:
    slicing = _slicing_of(pick)
    if isinstance(slicing.detail, int):
        return slicing.detail
    if isinstance(slicing.detail, tuple):
        return max(slicing.detail)
    known = [index.before_rearranging().known for index in _indices_of(pick)]
    return None if not known or any(x is None or x.ndim for x in known) else int(max(known))


def _loop_of(pick: Node) -> tuple[Loop | None, bool]:
    """The loop whose steps take the slices, and whether step `i` takes slice `i`."""
    if pick.loop:
        source = pick.inputs[0].source
        return pick.loop, not (source and source.detail == "reversed")
    pending = _indices_of(pick)
    runs_in_order = True
    while pending:
        node = pending.pop().source
        if node is None:
            continue
        if node.loop:
            counts_up = node.op == "carry" or node.inputs[0].op == "iota"
            step = node.inputs[-1].op
            return node.loop, runs_in_order and counts_up and step in ("add", "iota")
        runs_in_order &= node.op not in ("sub", "neg", "mul", "rem", "lookup")
        pending = pending + node.inputs
    return None, False


def _feeds_next_step(use: Use, loop: Loop) -> bool:
    """Whether the use reads the loop's carry, and its result goes into that."""
    activations = [value for value in use.node.inputs if value is not use.value]
    reads_carry = any(
        leads_to(carry, activations) for carry in loop.carries if carry.outputs[0].is_learned
    )
    return reads_carry and leads_to(use.node, [carry.inputs[1] for carry in loop.carries])

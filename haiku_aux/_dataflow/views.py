"""Follows a parameter through whatever prepares it, up to where it meets an activation."""

import enum
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from haiku_aux._dataflow.graph import REARRANGING, Node, Value, Worklist

Axes = frozenset[int]
Layout = tuple[Axes, ...]  # For each axis of a value, the stored axes that run along it.
NO_AXES: Axes = frozenset()


def stored_axes(layout: Iterable[Axes]) -> Axes:
    """All the stored axes in a layout."""
    return NO_AXES.union(*layout)


class Form(enum.IntEnum):
    """How far a value is from the stored parameter. Each form allows the earlier ones too."""

    PLAIN = enum.auto()  # Rearranged, or multiplied by a constant.
    SHIFTED = enum.auto()  # A constant was added, as in `1 + gain`.
    SUMMED = enum.auto()  # Another parameter was added.
    RESCALED = enum.auto()  # Multiplied by another parameter, or standardized.
    NONLINEAR = enum.auto()
    STATISTIC = enum.auto()  # Reduced, as to a mean or a norm.


class Pick(NamedTuple):
    """An operation that leaves just one index of a stored axis, or one for each example."""

    axis: int
    node: Node


class View(NamedTuple):
    """A value that is a parameter in some form."""

    layout: Layout
    form: Form = Form.PLAIN
    picks: tuple[Pick, ...] = ()
    lookup: Node | None = None  # The operation that took rows of it by an array of indices.

    @property
    def stored_axes(self) -> Axes:
        """The stored axes that the value still has."""
        return stored_axes(self.layout)

    @property
    def varying_axes(self) -> Axes:
        """The axes of the value along which the parameter varies, or would if they were longer."""
        return frozenset(axis for axis, stored in enumerate(self.layout) if stored)

    def along(self, axes: Iterable[int]) -> Axes:
        """The stored axes that run along these axes of the value."""
        return stored_axes(self.layout[axis] for axis in axes)


class Use(NamedTuple):
    """An operation that takes a parameter."""

    node: Node
    value: Value
    view: View
    is_final: bool = True  # False for a sum with other parameters, which is followed further.


def carry_layout(node: Node, value: Value, layout: Layout) -> Layout | None:
    """Where the axes of the input `value` lie in the result, if the operation keeps axes apart."""
    shape = node.outputs[0].shape if node.outputs else ()
    if node.is_elementwise:
        if not layout:
            return (NO_AXES,) * len(shape)
        return tuple(
            a if old == new else NO_AXES for a, old, new in zip(layout, value.shape, shape)
        )
    if node.op in ("concatenate", "carry"):
        return layout
    if node.inputs[0] is not value:
        return None
    if node.op in ("copy", "slice"):
        return layout
    if node.op in ("move", "lookup", "reduce"):
        return tuple(NO_AXES if old is None else layout[old] for old in node.axis_map)
    if node.op == "reshape":
        return _reshaped(layout, value.shape, shape)
    return None


def _reshaped(layout: Layout, old: tuple[int, ...], new: tuple[int, ...]) -> Layout:
    """Each new axis holds the old ones whose strides overlap with its own."""

    def stride_ranges(shape: tuple[int, ...]) -> list[tuple[int, int]]:
        return [(math.prod(shape[a + 1 :]), math.prod(shape[a:])) for a in range(len(shape))]

    old_axes = list(zip(layout, stride_ranges(old)))
    return tuple(
        stored_axes(axes for axes, (a, b) in old_axes if max(a, low) < min(b, high))
        for low, high in stride_ranges(new)
    )


def follow_layout(start: Value, layout: Layout, limit: int) -> Iterator[tuple[Node, Value, Layout]]:
    """The next operations on an activation, each with its input and where our axes lie in that."""
    layouts = {start: layout}
    worklist = Worklist(start.uses)
    for _, node in zip(range(limit), worklist):
        reached = [value for value in node.inputs if value in layouts]
        value = max(reached, key=lambda value: sum(map(bool, layouts[value])))
        yield node, value, layouts[value]
        result = carry_layout(node, value, layouts[value])
        if result is not None:
            for output in node.outputs:
                layouts[output] = result
                worklist.add(output.uses)


def operations_after(start: Value, limit: int) -> Iterator[Node]:
    """The next operations on an activation, as far as `follow_layout` goes."""
    return (node for node, _, _ in follow_layout(start, (NO_AXES,) * len(start.shape), limit))


def follow(param: Value, stack_rank: int) -> tuple[dict[Value, View], list[Use]]:
    """All the values that are this parameter in some form, and its uses."""
    views = {param: View(tuple(frozenset([axis]) for axis in range(len(param.shape))))}
    uses = []
    worklist = Worklist(param.uses)
    for node in worklist:
        own = [value for value in dict.fromkeys(node.inputs) if value in views]
        view = _view_of_result(node, own, views, param, stack_rank)
        if view is None:
            uses += [Use(node, value, views[value]) for value in own]
            continue
        if view.form is Form.SUMMED and node.op == "add":
            uses.append(Use(node, own[0], views[own[0]], is_final=False))
        for output in node.outputs:
            views[output] = view
            worklist.add(output.uses)
    return views, uses


def _view_of_result(
    node: Node, own: list[Value], views: dict[Value, View], param: Value, stack_rank: int
) -> View | None:
    """What the parameter is after `node`, or None if `node` uses it."""
    # Where a statistic meets the whole array again, as in `w - w.mean()`, the whole one goes on.
    value = min(own, key=lambda value: (views[value].form, -len(views[value].stored_axes)))
    view = views[value]
    layout = carry_layout(node, value, view.layout)
    if layout is None or node.op == "carry":
        return None

    if node.op in REARRANGING or node.op == "lookup":
        picked = [a for a in view.stored_axes.difference(*layout) if param.shape[a] > 1]
        picks = (*view.picks, *[Pick(axis, node) for axis in picked])
        takes_rows = node.op == "lookup" and any(axis >= stack_rank for axis in picked)
        return View(layout, view.form, picks, node if takes_rows else view.lookup)

    others = [other for other in node.inputs if other not in views]
    if node.op == "select_n" and view.lookup and all(x.is_constant for x in others[1:]):
        others = []  # `jnp.take` fills in what is out of range.
    if any(other.is_data and not _is_spectral_norm(other) for other in others):
        return None
    form = max(view.form, _form_after(node, value, views, others))
    if view.lookup and form is not Form.PLAIN:
        return None  # From here on, rows that were looked up are activations.
    return view._replace(layout=layout, form=form)


def _is_spectral_norm(value: Value) -> bool:
    """Whether this is a single number that comes from parameters and state alone."""
    return value.is_learned and not value.from_input and not value.varying_axes()


def _form_after(node: Node, value: Value, views: dict[Value, View], others: list[Value]) -> Form:
    """The form that `node` would give to a plain parameter."""
    if node.op == "reduce":
        return Form.STATISTIC
    if node.op in ("concatenate", "neg"):
        return Form.PLAIN
    meets_itself = sum(each in views for each in node.inputs) > 1
    meets_parameter = any(other.is_learned for other in others)
    if node.op in ("add", "sub"):
        if meets_itself:
            return Form.RESCALED
        return Form.SUMMED if meets_parameter else Form.SHIFTED
    if node.op == "select_n" and value is not node.inputs[0]:
        return Form.RESCALED if meets_itself or meets_parameter else Form.PLAIN
    if node.op == "mul" or (node.op == "div" and value is node.inputs[0]):
        whole_arrays = [v for v in node.inputs if v in views and views[v].form < Form.STATISTIC]
        if len(whole_arrays) > 1:
            return Form.NONLINEAR
        return Form.RESCALED if meets_itself or meets_parameter else Form.PLAIN
    return Form.NONLINEAR

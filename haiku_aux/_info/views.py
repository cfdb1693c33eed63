"""Follows a parameter through the operations that only rearrange it, to those that use it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from haiku_aux._info.graph import Node, Value

Dims = tuple[frozenset[int], ...]
_NONE: frozenset[int] = frozenset()

UNCHANGED = frozenset(
    [
        "convert_element_type",
        "copy",
        "device_put",
        "name",
        "reduce_precision",
        "reshard",
        "rev",
        "sharding_constraint",
        "stop_gradient",
    ]
)


class View(NamedTuple):
    """A value that is a parameter, rearranged."""

    dims: Dims  # For each axis of the value, the stored axes that run along it.
    picked: frozenset[int] = _NONE  # Stored axes of which just one index is left.
    shifted: bool = False  # A constant was added, as in `1 + g`.

    @property
    def varying(self) -> frozenset[int]:
        """The axes of the value along which the parameter varies, or would if they were longer."""
        return frozenset(axis for axis, stored in enumerate(self.dims) if stored)


def moved(node: Node, value: Value, dims: Dims) -> list[Dims] | None:
    """Where the axes of `value` lie in each output, if `node` only rearranges or scales it."""
    op, params = node.op, node.params
    if op in ("mul", "div"):
        other = node.inputs[node.inputs[0] is value]
        if not other.constant or (op == "div" and node.inputs[0] is not value):
            return None
        return [dims or (_NONE,) * len(node.outputs[0].shape)]
    if node.inputs[0] is not value or (op in UNCHANGED and len(node.inputs) > 1):
        return None
    if op in UNCHANGED or op in ("slice", "dynamic_slice", "split"):
        return [dims] * len(node.outputs)
    if op == "transpose":
        return [tuple(dims[axis] for axis in params["permutation"])]
    if op in ("squeeze", "layer", "unstack"):
        gone = params["dimensions"] if op == "squeeze" else [params.get("axis", 0)]
        return [tuple(d for axis, d in enumerate(dims) if axis not in gone)] * len(node.outputs)
    if op == "broadcast_in_dim":
        targets = zip(params["broadcast_dimensions"], dims, value.shape)
        placed = {axis: d for axis, d, size in targets if params["shape"][axis] == size}
        return [tuple(placed.get(axis, _NONE) for axis in range(len(params["shape"])))]
    if op == "reshape" and params["dimensions"] is None:
        return [reshaped(dims, value.shape, node.outputs[0].shape)]
    return None


def reshaped(dims: Dims, old: tuple[int, ...], new: tuple[int, ...]) -> Dims:
    """Each new axis holds the old ones whose strides overlap with its own."""

    def spans(shape: tuple[int, ...]) -> list[tuple[int, int]]:
        return [
            (math.prod(shape[axis + 1 :]), math.prod(shape[axis:])) for axis in range(len(shape))
        ]

    return tuple(
        _NONE.union(*[d for d, (a, b) in zip(dims, spans(old)) if max(a, low) < min(b, high)])
        for low, high in spans(new)
    )


def lookup(node: Node, value: Value) -> tuple[int, ...] | None:
    """The axes of `value` that a gather indexes, if it takes all of the others whole."""
    if node.op != "gather" or node.inputs[0] is not value:
        return None
    numbers, sizes = node.params["dimension_numbers"], node.params["slice_sizes"]
    indexed = tuple(numbers.collapsed_slice_dims)
    whole = all(sizes[axis] == n for axis, n in enumerate(value.shape) if axis not in indexed)
    plain = whole and not numbers.operand_batching_dims
    return indexed if plain and set(indexed) == set(numbers.start_index_map) else None


def gathered(node: Node, dims: Dims, indexed: tuple[int, ...]) -> Dims:
    """Where the other axes lie after a `lookup`."""
    kept = (d for axis, d in enumerate(dims) if axis not in indexed)
    placed = dict(zip(node.params["dimension_numbers"].offset_dims, kept))
    return tuple(placed.get(axis, _NONE) for axis in range(len(node.outputs[0].shape)))


def _next(node: Node, value: Value, view: View, stack: frozenset[int]) -> list[View] | None:
    op, dims = node.op, view.dims
    if op == "add" and any(x.constant and not x.shape for x in node.inputs):
        return [view._replace(shifted=True)]
    if op in ("concatenate", "stack") and not node.outputs[0].data:
        axis = node.params.get("axis")
        results = [dims if axis is None else (*dims[:axis], _NONE, *dims[axis:])]
    elif (indexed := lookup(node, value)) and all(dims[axis] <= stack for axis in indexed):
        results = [gathered(node, dims, indexed)]
    elif (found := moved(node, value, dims)) is not None:
        results = found
    else:
        return None

    views = []
    for output, new in zip(node.outputs, results):
        if op in ("slice", "dynamic_slice", "split"):
            new = tuple(
                _NONE if n == 1 < old else d for d, n, old in zip(new, output.shape, value.shape)
            )
        lost = _NONE.union(*[d for d, n in zip(dims, value.shape) if n > 1]).difference(*new)
        views.append(view._replace(dims=new, picked=view.picked | lost))
    return views


def follow(
    param: Value, stack_rank: int, views: dict[Value, View]
) -> Iterator[tuple[Node, Value, View]]:
    """Each real use of a parameter. Every rearrangement on the way is added to `views`."""
    stack = frozenset(range(stack_rank))
    pending = [(param, View(tuple(frozenset([axis]) for axis in range(len(param.shape)))))]
    seen = set(pending)
    while pending:
        value, view = pending.pop()
        views[value] = view
        for node in value.uses:
            if (results := _next(node, value, view, stack)) is None:
                yield node, value, view
                continue
            fresh = [pair for pair in zip(node.outputs, results) if pair not in seen]
            seen.update(fresh)
            pending.extend(fresh)

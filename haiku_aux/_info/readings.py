"""What one use of a parameter says about its role. Whatever is not listed here says nothing."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from haiku_aux._info.graph import Node, Value
from haiku_aux._info.views import UNCHANGED, Dims, View, gathered, lookup, moved

Views = dict[Value, View]
_LAYERS = ("dot_general", "conv_general_dilated")
_RESHAPES = UNCHANGED | {"reshape", "broadcast_in_dim", "transpose", "squeeze"}
_NONE: frozenset[int] = frozenset()
_REACH = 12  # How many operations a pattern may span. It keeps the whole walk linear.


class Reading(NamedTuple):
    role: str
    fan_in: frozenset[int] = _NONE
    fan_out: frozenset[int] = _NONE
    sure: bool = True  # False where it only counts beside a sure reading that agrees.


def read(node: Node, value: Value, view: View, views: Views) -> Reading | None:
    """The reading of `node`'s use of the parameter `value`, or None if it is not one we know."""
    if node.inputs.count(value) > 1:
        return None
    if node.op in ("mul", "div"):
        return Reading("norm") if _is_scale(node.outputs[0], value, views) else None
    if view.shifted:
        return None
    if node.op in _LAYERS:
        return _weight(node, value, view)
    if node.op == "gather":
        return _embedding(node, value, view)
    if node.op in ("add", "sub"):
        other = node.inputs[node.inputs[0] is value]
        if node.op == "add" and _is_bias(other, value, views):
            return Reading("bias", sure=other.data)
        return Reading("norm") if _is_offset(other, value, views) else None
    return None


def _stored(dims: Dims, axes: Iterable[int]) -> frozenset[int]:
    return _NONE.union(*[dims[axis] for axis in axes])


def _long(value: Value, axes: frozenset[int]) -> dict[int, int]:
    return {axis: value.shape[axis] for axis in sorted(axes) if value.shape[axis] > 1}


def _behind(value: Value) -> Value:
    while value.op in _RESHAPES:
        value = value.inputs[0]
    return value


def _layout(node: Node, side: int) -> tuple[list[int], list[int], list[int], list[int]] | None:
    """The kernel's input and output axes; the result's axes of features and of shared batches."""
    numbers = node.params["dimension_numbers"]
    if node.op == "conv_general_dilated":
        if side == 0 or node.params["batch_group_count"] != 1:
            return None
        out, *rest = numbers.rhs_spec
        return rest, [out], [numbers.out_spec[1]], []
    contracted, batch = list(numbers[0][side]), list(numbers[1][side])
    free = [axis for axis in range(len(node.inputs[side].shape)) if axis not in contracted + batch]
    first = len(node.outputs[0].shape) - len(free) if side else len(batch)
    return contracted, free, list(range(first, first + len(free))), list(range(len(batch)))


def _weight(node: Node, value: Value, view: View) -> Reading | None:
    side = node.inputs.index(value)
    other = node.inputs[1 - side]
    if not (layout := _layout(node, side)):
        return None
    fan_in, fan_out = _stored(view.dims, layout[0]), _stored(view.dims, layout[1])
    # Against a one-hot input, a matrix and a table do the same thing.
    if not fan_in or not fan_out or fan_in & fan_out or _behind(other).op == "eq":
        return None
    result = node.outputs[0]
    features = tuple(frozenset([0] * (axis in layout[2])) for axis in range(len(result.shape)))
    if _attends(result, features, _REACH):
        return None
    return Reading("weight", fan_in, fan_out, sure=other.data)


def _attends(value: Value, features: Dims, reach: int) -> bool:
    """Whether a softmax follows along an axis of the input, as it does for a learned query."""
    for node in value.uses if reach else ():
        if node.op == "reduce_max":
            centred = any(use.op == "sub" for use in value.uses)
            if centred and not _stored(features, node.params["axes"]):
                return True
        elif node.op == "select_n" or (
            node.op == "add" and not all(x.learned for x in node.inputs)
        ):
            if _attends(node.outputs[0], features, reach - 1):
                return True
        elif (found := moved(node, value, features)) and _attends(
            node.outputs[0], found[0], reach - 1
        ):
            return True
    return False


def _ends(value: Value, dims: Dims) -> Iterator[Node]:
    for node in value.uses:
        if found := moved(node, value, dims):
            yield from _ends(node.outputs[0], found[0])
        elif node.op == "select_n":  # `jnp.take` fills in what is out of range.
            yield from _ends(node.outputs[0], dims)
        else:
            yield node


def _embedding(node: Node, value: Value, view: View) -> Reading | None:
    indexed = lookup(node, value)
    if not indexed or len(indexed) > 1 or len(view.varying) != 2 or node.inputs[1].shape[:-1] == ():
        return None
    # Fixed indices may be positions, or may only reorder a matrix before it is used.
    ends = _ends(node.outputs[0], gathered(node, view.dims, indexed))
    if not node.inputs[1].data and any(end.op != "add" for end in ends):
        return None
    rows, features = view.dims[indexed[0]], _stored(view.dims, view.varying - set(indexed))
    return Reading("embedding", rows, features) if rows and not rows & features else None


def _is_bias(other: Value, value: Value, views: Views) -> bool:
    """Whether `value` lies along just the output axes of a layer in `other` that has no bias."""
    terms = _terms(other, 4)
    if any(term in views for term in terms):
        return False
    view = views[value]
    along = _long(value, view.varying)
    for term in terms:
        if found := _features(term, _REACH):
            dims, kernel = found
            rank = len(dims)
            features = _long(term, frozenset(a for a in range(rank) if 0 in dims[a]))
            shared = {a for a in range(rank) if 1 in dims[a]}
            # One row of a table is a bias only where the kernel is one of a stack too.
            stacked = len(view.picked) <= len(_picked(kernel, views))
            if stacked and features == {a: n for a, n in along.items() if a not in shared}:
                return True
    return False


def _terms(value: Value, reach: int) -> list[Value]:
    """The terms of a sum. One that others read too is a residual stream, and stays closed."""
    if value.op == "add" and len(value.uses) == 1 and reach:
        return [term for part in value.inputs for term in _terms(part, reach - 1)]
    return [value]


def _features(value: Value, reach: int) -> tuple[Dims, Value] | None:
    """If this is a layer's result: its axes of features (0) and of experts (1), and the kernel."""
    node = value.source
    if not (node and reach) or len(value.uses) > 1:
        return None
    if node.op in _LAYERS:
        for side in (1, 0):
            kernel = node.inputs[side]
            if kernel.learned and not kernel.data and (layout := _layout(node, side)):
                marks = {**dict.fromkeys(layout[2], 0), **dict.fromkeys(layout[3], 1)}
                rank = len(value.shape)
                return tuple(
                    frozenset([marks[a]] if a in marks else []) for a in range(rank)
                ), kernel
        return None
    before = next((x for x in node.inputs if x.learned), None)
    if (
        before
        and (found := _features(before, reach - 1))
        and (dims := moved(node, before, found[0]))
    ):
        return dims[0], found[1]
    return None


def _picked(kernel: Value, views: Views) -> frozenset[int]:
    for _ in range(_REACH):
        if kernel in views:
            return views[kernel].picked
        kernel = next(x for x in kernel.inputs if x.learned)
    return _NONE


def _factors(
    value: Value, views: Views, sign: int = 1, reach: int = _REACH
) -> Iterator[tuple[str, Value]]:
    """The factors of a product, each a "parameter", "normalizer", "activation" or "other"."""
    if value in views:
        yield "parameter" if sign > 0 else "other", value
    elif value.constant:
        return
    elif _deviation_power(value) == -sign:
        yield "normalizer", value
    elif reach and value.source and value.op == "integer_pow" and value.source.params["y"] == -1:
        yield from _factors(value.inputs[0], views, -sign, reach - 1)
    elif reach and (value.op in ("mul", "div") or value.op in _RESHAPES):
        for index, part in enumerate(value.inputs):
            yield from _factors(
                part, views, -sign if value.op == "div" and index else sign, reach - 1
            )
    else:
        yield "activation" if value.data and sign > 0 else "other", value


def _deviation_power(value: Value) -> int:
    """1 if this is a standard deviation of activations, -1 if its inverse, and else 0."""
    if value.op in ("add", "max") and sum(x.constant for x in value.inputs) == 1:  # An epsilon.
        value = _behind(next(x for x in value.inputs if not x.constant))
    power = {"sqrt": 1, "rsqrt": -1}.get(value.op, 0)
    if value.op == "pow" and (exponent := _behind(value.inputs[1]).literal) in (0.5, -0.5):
        power = int(2 * exponent)
    return power if power and value.data and _is_variance(value.inputs[0], _NONE, _REACH) else 0


def _is_variance(value: Value, seen: frozenset[object], reach: int) -> bool:
    """Whether this is a mean of squares, or a stored statistic. A mere sum makes a cosine."""
    op, inputs = value.op, value.inputs
    if op in ("", "layer"):
        return value.data and not value.learned and "reduce_sum" not in seen
    if op == "square" or (op == "mul" and inputs[0] is inputs[1]) or op in ("integer_pow", "pow"):
        return {"reduce_sum", "mean"} <= seen
    if not reach or op not in _RESHAPES | {
        "add",
        "sub",
        "max",
        "mul",
        "div",
        "select_n",
        "reduce_sum",
        "psum",
    }:
        return False
    seen |= {"mean" if op in ("mul", "div") else op}
    return any(_is_variance(x, seen, reach - 1) for x in inputs if x.data)


def _scale_of(product: Value, views: Views) -> Value | None:
    """The parameter, if this is exactly parameter times activation over deviation."""
    factors = sorted(_factors(product, views), key=lambda factor: factor[0])
    kinds = [kind for kind, _ in factors]
    if kinds != ["activation", "normalizer", "parameter"]:
        return None
    deviation, scale = factors[1][1], factors[2][1]
    # Along some normalized axes and some others, it may as well be a gate for each position.
    if len(along := _long(scale, views[scale].varying)) > 1:
        same_rank = len(deviation.shape) == len(scale.shape)
        if not same_rank or len({deviation.shape[axis] == 1 for axis in along}) > 1:
            return None
    return scale


def _is_scale(product: Value, value: Value, views: Views, reach: int = 4) -> bool:
    if not _long(value, views[value].varying):  # One number for all is a gate or a temperature.
        return False
    if _scale_of(product, views) is value:
        return True
    # The other factors may come later, as in `g * x / deviation`.
    return bool(reach and product.uses) and all(
        (node.op in ("mul", "div") or node.op in _RESHAPES)
        and _is_scale(node.outputs[0], value, views, reach - 1)
        for node in product.uses
    )


def _is_offset(other: Value, value: Value, views: Views) -> bool:
    """Whether `other` is a scaled norm, and `value` lies just as its scale does."""
    if not (scale := _scale_of(other, views)):
        return False
    ours, theirs = (_long(x, views[x].varying) for x in (value, scale))
    aligned = (
        ours == theirs
        if len(value.shape) == len(scale.shape)
        else [*ours.values()] == [*theirs.values()]
    )
    return bool(ours) and aligned and len(views[value].picked) == len(views[scale].picked)

"""Turns a jaxpr into our graph. All that we know of JAX's primitives is here.

`tests/test_use.py` pins it, with a layer style for each primitive that needs more than its name.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from haiku_aux._capture.jax_internals import open_jaxpr, scan_argument_counts
from haiku_aux._dataflow.graph import Contraction, Convolution, Loop, Node, Value

_COPIES = {
    "convert_element_type", "copy", "device_put", "layout_constraint", "name", "pbroadcast",
    "pvary", "reduce_precision", "reshard", "sharding_constraint", "stop_gradient",
}  # fmt: skip
_SLICES = {"slice", "dynamic_slice", "split", "pad", "rev", "tile"}
_ELEMENTWISE = {
    "abs", "add", "add_any", "and", "atan", "atan2", "cbrt", "ceil", "clamp", "cos", "cosh", "div",
    "eq", "erf", "erfc", "exp", "exp2", "expm1", "floor", "ge", "gt", "integer_pow", "is_finite",
    "le", "log", "log1p", "logistic", "lt", "max", "min", "mul", "ne", "neg", "not", "or", "pow",
    "rem", "round", "rsqrt", "select_n", "sign", "sin", "sinh", "sqrt", "square", "sub", "tan",
    "tanh",
}  # fmt: skip
_REDUCTIONS = {"reduce_sum": "sum", "reduce_max": "max", "reduce_min": "min"}
_NOT_CALLS = ("reduce", "scatter", "select_and_scatter")  # Their jaxprs combine single elements.


class _UnfinishedEinsum(NamedTuple):
    """The product of some of the operands of an einsum that has three or more."""

    formula: str
    operands: list[Value]
    contraction: Contraction


def _shape(var: Any) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


def _ranks(variables: Iterable[Any]) -> list[int]:
    return [len(_shape(var)) for var in variables]


class GraphBuilder:
    """Opens calls, loops and branches, so that one walk sees through them all."""

    def __init__(self) -> None:
        self._orders = itertools.count()
        self._labels = itertools.count()
        self._unfinished: dict[Value, _UnfinishedEinsum] = {}

    def build(self, jaxpr: core.ClosedJaxpr) -> tuple[list[Value], Node]:
        """The values of the arguments, and the node of the output."""
        arguments = [Value(_shape(var)) for var in jaxpr.jaxpr.invars]
        results = self._inline(jaxpr, arguments)
        return arguments, Node("output", results, [], next(self._orders))

    def _node(
        self, op: str, inputs: Sequence[Value], outvars: Sequence[Any], **fields: Any
    ) -> list[Value]:
        node = Node(op, list(inputs), [], next(self._orders), **fields)
        node.outputs = [Value(_shape(var), source=node) for var in outvars]
        return node.outputs

    def _inline(self, closed: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr = open_jaxpr(closed)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        constants = getattr(closed, "consts", ())
        for var, constant in itertools.zip_longest(jaxpr.constvars, constants):
            values[var] = Value(_shape(var), constant if isinstance(constant, np.ndarray) else None)

        def read(var: Any) -> Value:
            return Value(_shape(var), var.val) if isinstance(var, core.Literal) else values[var]

        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, self._equation(eqn, [read(var) for var in eqn.invars])))
        return [read(var) for var in jaxpr.outvars]

    def _equation(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        name, params, outvars = eqn.primitive.name, eqn.params, eqn.outvars
        if name in _ELEMENTWISE:
            op = "add" if name == "add_any" else name
            return self._node(op, inputs, outvars, is_elementwise=True, detail=params.get("y"))
        if name in _COPIES and len(inputs) == 1:
            return self._node("copy", inputs, outvars, detail=params.get("name"))
        if name in _SLICES:
            detail = "reversed" if name == "rev" else params.get("start_indices")
            return self._node("slice", inputs, outvars, detail=detail)
        if name == "reshape" and params["dimensions"] is None:
            return self._node("reshape", inputs, outvars)
        if name in _REDUCTIONS:
            kept = _without(len(inputs[0].shape), params["axes"])
            return self._node("reduce", inputs, outvars, axis_map=kept, detail=_REDUCTIONS[name])
        translate = getattr(self, f"_translate_{name}", self._call_or_opaque)
        return translate(eqn, inputs)

    def _call_or_opaque(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        """A call has one jaxpr, with the arguments and the results of the equation itself."""
        jaxprs = list(core.jaxprs_in_params(eqn.params))
        if len(jaxprs) == 1 and not eqn.primitive.name.startswith(_NOT_CALLS):
            (body,) = jaxprs
            takes_the_same = _ranks(body.invars) == _ranks(eqn.invars)
            if takes_the_same and _ranks(body.outvars) == _ranks(eqn.outvars):
                closed = next((p for p in eqn.params.values() if open_jaxpr(p) is body), body)
                results = self._inline(closed, self._resized(inputs, body.invars))
                return self._resized(results, eqn.outvars)
        return self._node(eqn.primitive.name, inputs, eqn.outvars)

    def _resized(self, values: list[Value], variables: Sequence[Any]) -> list[Value]:
        """Inside `shard_map`, a value has the shape of one shard."""
        return [
            value if value.shape == _shape(var) else self._node("copy", [value], [var])[0]
            for value, var in zip(values, variables)
        ]

    # Rearrangements.

    def _move(
        self, eqn: core.JaxprEqn, inputs: list[Value], axis_map: Iterable[int | None]
    ) -> list[Value]:
        return self._node("move", inputs, eqn.outvars, axis_map=tuple(axis_map))

    def _translate_transpose(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        order = eqn.params["permutation"]
        outputs = self._move(eqn, inputs, order)
        unfinished = self._unfinished.get(inputs[0])
        if unfinished:
            labels = tuple(unfinished.contraction.result[axis] for axis in order)
            contraction = unfinished.contraction._replace(result=labels)
            self._unfinished[outputs[0]] = unfinished._replace(contraction=contraction)
        return outputs

    def _translate_squeeze(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        return self._move(eqn, inputs, _without(len(inputs[0].shape), eqn.params["dimensions"]))

    def _translate_unstack(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        kept = _without(len(inputs[0].shape), [eqn.params["axis"]])
        return [
            self._node("move", inputs, [var], axis_map=kept, detail=index)[0]
            for index, var in enumerate(eqn.outvars)
        ]

    def _translate_stack(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        axis_map: list[int | None] = list(range(len(inputs[0].shape)))
        axis_map.insert(eqn.params["axis"], None)
        expanded = [self._move(eqn, [value], axis_map)[0] for value in inputs]
        return self._node("concatenate", expanded, eqn.outvars)

    def _translate_broadcast_in_dim(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        shape = eqn.params["shape"]
        sources = {
            new: old
            for old, new in enumerate(eqn.params["broadcast_dimensions"])
            if inputs[0].shape[old] == shape[new]
        }
        return self._move(eqn, inputs, map(sources.get, range(len(shape))))

    def _translate_all_gather(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        return self._node("copy" if eqn.params["tiled"] else "all_gather", inputs, eqn.outvars)

    def _translate_gather(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
        shape = inputs[0].shape
        collapsed = numbers.collapsed_slice_dims
        indexed = [a for a, size in enumerate(sizes) if size != shape[a] or a in collapsed]
        takes_whole_slices = all(sizes[a] == 1 and a in numbers.start_index_map for a in indexed)
        if numbers.operand_batching_dims or not takes_whole_slices:
            return self._node("gather", inputs, eqn.outvars)
        offsets = zip(numbers.offset_dims, _without(len(shape), collapsed))
        sources = {new: old for new, old in offsets if old not in indexed}
        axis_map = tuple(map(sources.get, range(len(_shape(eqn.outvars[0])))))
        return self._node("lookup", inputs, eqn.outvars, axis_map=axis_map)

    # Contractions.

    def _new_labels(self, value: Value) -> list[int]:
        return [next(self._labels) for _ in value.shape]

    def _translate_dot_general(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        """JAX runs an einsum pair by pair, in an order that depends on sizes. We rejoin them."""
        formula = str(eqn.source_info.name_stack).rpartition("/")[2]
        operand_count = formula.count(",") + 1
        sides = []
        for value in inputs:
            side = self._unfinished.get(value)
            if side is None or side.formula != formula:
                labels = tuple(self._new_labels(value))
                side = _UnfinishedEinsum(formula, [value], Contraction((labels,), labels))
            sides.append(side)
        left, right = (side.contraction for side in sides)

        summed, shared = eqn.params["dimension_numbers"]
        left_axes, right_axes = (*summed[0], *shared[0]), (*summed[1], *shared[1])
        same = {right.result[j]: left.result[i] for i, j in zip(left_axes, right_axes)}
        relabelled = [tuple(same.get(label, label) for label in each) for each in right.operands]
        result = (
            *[left.result[axis] for axis in shared[0]],
            *[left.result[axis] for axis in _without(len(left.result), left_axes)],
            *[right.result[axis] for axis in _without(len(right.result), right_axes)],
        )
        contraction = Contraction((*left.operands, *relabelled), result)
        operands = sides[0].operands + sides[1].operands
        outputs = self._node("contract", operands, eqn.outvars, contraction=contraction)
        if len(operands) < operand_count:
            self._unfinished[outputs[0]] = _UnfinishedEinsum(formula, operands, contraction)
        return outputs

    def _translate_conv_general_dilated(
        self, eqn: core.JaxprEqn, inputs: list[Value]
    ) -> list[Value]:
        if eqn.params["batch_group_count"] != 1:
            return self._node("conv_general_dilated", inputs, eqn.outvars)
        # As far as axes go, the kernel's window and input channels are summed away.
        image_axes, kernel_axes, result_axes = eqn.params["dimension_numbers"]
        image, kernel = self._new_labels(inputs[0]), self._new_labels(inputs[1])
        image[image_axes[1]] = kernel[kernel_axes[1]]
        result = [0] * len(image)
        for old, new in zip(image_axes, result_axes):
            result[new] = image[old]
        result[result_axes[1]] = kernel[kernel_axes[0]]
        contraction = Contraction((tuple(image), tuple(kernel)), tuple(result))
        is_upsampling = max(eqn.params["lhs_dilation"], default=1) > 1
        detail = Convolution(kernel_axes[1], is_upsampling)
        return self._node("contract", inputs, eqn.outvars, contraction=contraction, detail=detail)

    # Control flow.

    def _translate_cond(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        index, *arguments = inputs
        by_branch = [self._inline(branch, arguments) for branch in eqn.params["branches"]]
        return [
            each[0] if len(set(each)) == 1 else self._node("join", [index, *each], [var])[0]
            for each, var in zip(zip(*by_branch), eqn.outvars)
        ]

    def _loop_body(
        self, loop: Loop, body: Any, fixed: list[Value], starts: list[Value], slices: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        """The carry of a loop, and the other results of its body."""
        jaxpr = open_jaxpr(body)
        carry = [
            start if result is var else self._node("carry", [start], [var], loop=loop)[0]
            for start, var, result in zip(starts, jaxpr.invars[len(fixed) :], jaxpr.outvars)
        ]
        results = self._inline(body, [*fixed, *carry, *slices])
        for start, value, result in zip(starts, carry, results):
            if value is not start and value.source:
                value.source.inputs.append(result)
                loop.carries.append(value.source)
        return carry, results[len(carry) :]

    def _translate_scan(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        body = open_jaxpr(eqn.params["jaxpr"])
        fixed_count, carried = scan_argument_counts(eqn)
        whole = fixed_count + carried
        loop = Loop(is_reversed=eqn.params["reverse"])
        slices = [
            self._node("move", [x], [var], axis_map=_without(len(x.shape), [0]), loop=loop)[0]
            for x, var in zip(inputs[whole:], body.invars[whole:])
        ]
        fixed, starts = inputs[:fixed_count], inputs[fixed_count:whole]
        carry, per_step = self._loop_body(loop, eqn.params["jaxpr"], fixed, starts, slices)
        stacked = zip(per_step, eqn.outvars[carried:])
        return carry + [self._node("join", [value], [var])[0] for value, var in stacked]

    def _translate_while(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        test_end = eqn.params["cond_nconsts"]
        fixed_end = test_end + eqn.params["body_nconsts"]
        fixed, starts = inputs[test_end:fixed_end], inputs[fixed_end:]
        carry, _ = self._loop_body(Loop(), eqn.params["body_jaxpr"], fixed, starts, [])
        test = self._inline(eqn.params["cond_jaxpr"], inputs[:test_end] + carry)
        return [
            start if value is start else self._node("join", [value, *test], [var])[0]
            for start, value, var in zip(starts, carry, eqn.outvars)
        ]


def _without(rank: int, axes: Iterable[int]) -> tuple[int, ...]:
    """All the axes of an array but these."""
    left_out = set(axes)
    return tuple(axis for axis in range(rank) if axis not in left_out)

"""A jaxpr as one flat graph: calls, loops and branches are opened, and dead code is dropped."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend.core import Literal

_CALLS = frozenset(
    ["jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call"]
)


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An array in the graph."""

    shape: tuple[int, ...]
    literal: Any = None
    source: "Node | None" = None
    uses: list["Node"] = dataclasses.field(default_factory=list)
    data: bool = False  # It depends on the model's inputs or state.
    learned: bool = False  # It depends on a parameter.

    @property
    def op(self) -> str:
        return self.source.op if self.source else ""

    @property
    def inputs(self) -> list["Value"]:
        return self.source.inputs if self.source else []

    @property
    def constant(self) -> bool:
        return not (self.data or self.learned)


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """A primitive, or one of ours: `layer` (a step's slice in a scan), `join` and `output`."""

    op: str
    inputs: list[Value]
    outputs: list[Value]
    params: dict[str, Any]


def _shape(var: Any) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


def _node(
    op: str, inputs: Sequence[Value], outvars: Sequence[Any], params: Any = None
) -> list[Value]:
    node = Node(op, list(inputs), [], params or {})
    node.outputs = [Value(_shape(var), source=node) for var in outvars]
    return node.outputs


def _open(jaxpr: Any, arguments: Sequence[Value]) -> list[Value]:
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    values.update({var: Value(_shape(var)) for var in jaxpr.constvars})

    def read(var: Any) -> Value:
        return Value(_shape(var), var.val) if isinstance(var, Literal) else values[var]

    for eqn in jaxpr.eqns:
        op, params, inputs = eqn.primitive.name, eqn.params, [read(var) for var in eqn.invars]
        if op in _CALLS:
            outputs = _open(params.get("jaxpr") or params["call_jaxpr"], inputs)
        elif op == "scan":
            outputs = _scan(eqn, inputs)
        elif op == "while":
            outputs = _while(eqn, inputs)
        elif op == "cond":
            results = zip(*[_open(branch, inputs[1:]) for branch in params["branches"]])
            outputs = [
                each[0] if len(set(each)) == 1 else _node("join", [inputs[0], *each], [var])[0]
                for each, var in zip(results, eqn.outvars)
            ]
        else:
            outputs = _node(op, inputs, eqn.outvars, params)
        values.update(zip(eqn.outvars, outputs))
    return [read(var) for var in jaxpr.outvars]


def _loop(
    body: Any, before: list[Value], starts: list[Value], after: list[Value]
) -> tuple[list[Value], list[Value]]:
    """The carry of a loop, and the other results of its body."""
    body = getattr(body, "jaxpr", body)
    carry = [
        start if result is var else _node("join", [start], [var])[0]
        for start, var, result in zip(starts, body.invars[len(before) :], body.outvars)
    ]
    results = _open(body, [*before, *carry, *after])
    for start, value, result in zip(starts, carry, results):
        if value is not start:
            value.inputs.append(result)
    return carry, results[len(carry) :]


def _scan(eqn: Any, inputs: list[Value]) -> list[Value]:
    # JAX versions count the three kinds of argument differently, but the ranks always tell.
    body = getattr(eqn.params["jaxpr"], "jaxpr", eqn.params["jaxpr"])
    carried = sum(_shape(a) == _shape(b) for a, b in zip(eqn.outvars, body.outvars))
    whole = sum(_shape(a) == _shape(b) for a, b in zip(eqn.invars, body.invars))
    slices = [_node("layer", [x], [var])[0] for x, var in zip(inputs[whole:], body.invars[whole:])]
    carry, ys = _loop(body, inputs[: whole - carried], inputs[whole - carried : whole], slices)
    return carry + [_node("join", [y], [var])[0] for y, var in zip(ys, eqn.outvars[carried:])]


def _while(eqn: Any, inputs: list[Value]) -> list[Value]:
    first = eqn.params["cond_nconsts"]
    second = first + eqn.params["body_nconsts"]
    carry, _ = _loop(eqn.params["body_jaxpr"], inputs[first:second], inputs[second:], [])
    test = _open(eqn.params["cond_jaxpr"], inputs[:first] + carry)
    return [
        start if value is start else _node("join", [value, *test], [var])[0]
        for start, value, var in zip(inputs[second:], carry, eqn.outvars)
    ]


def _spread(starts: Iterable[Value], flag: str) -> None:
    pending = list(starts)
    while pending:
        if not getattr(value := pending.pop(), flag):
            setattr(value, flag, True)
            pending.extend(output for node in value.uses for output in node.outputs)


def graph(jaxpr: Any, parameters: int) -> list[Value]:
    """The values of the first `parameters` arguments, linked to all that they affect."""
    arguments = [Value(_shape(var)) for var in jaxpr.jaxpr.invars]
    pending, live = [Node("output", _open(jaxpr, arguments), [], {})], set()
    while pending:
        node = pending.pop()
        for value in dict.fromkeys(node.inputs):
            value.uses.append(node)
            if value.source and value.source not in live:
                live.add(value.source)
                pending.append(value.source)
    _spread(arguments[:parameters], "learned")
    _spread(arguments[parameters:], "data")
    return arguments[:parameters]

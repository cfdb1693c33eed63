"""A traced model as one flat graph of values and operations."""

import dataclasses
import heapq
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

# Operations that take values from their first input and change none. The last two keep the axes.
REARRANGING = frozenset(["move", "reshape", "slice", "copy"])


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An array in the graph."""

    shape: tuple[int, ...]
    known: Any = None  # Its contents, if it is a constant of the program.
    source: "Node | None" = None
    uses: list["Node"] = dataclasses.field(default_factory=list)
    from_input: bool = False  # It depends on the model's arguments.
    is_data: bool = False  # It depends on the model's arguments or its state.
    is_learned: bool = False  # It depends on a parameter.

    @property
    def op(self) -> str:
        return self.source.op if self.source else ""

    @property
    def inputs(self) -> list["Value"]:
        return self.source.inputs if self.source else []

    @property
    def is_constant(self) -> bool:
        return not (self.is_data or self.is_learned)

    def before_rearranging(self) -> "Value":
        """The value of which this one is a cast, a slice, a transpose or the like."""
        value = self
        while value.op in REARRANGING:
            value = value.inputs[0]
        return value

    def varying_axes(self) -> set[int]:
        """The axes that are longer than 1, and not so by broadcasting."""
        axes = {axis for axis, size in enumerate(self.shape) if size > 1}
        if self.source and self.op == "move":
            return {axis for axis in axes if self.source.axis_map[axis] is not None}
        return axes


class Contraction(NamedTuple):
    """A sum of products, in the notation of `einsum`, with numbers for letters."""

    operands: tuple[tuple[int, ...], ...]
    result: tuple[int, ...]


class Convolution(NamedTuple):
    """What a contraction does not tell of a convolution."""

    kernel_channel_axis: int
    is_upsampling: bool


@dataclasses.dataclass(eq=False, slots=True)
class Loop:
    """A `scan` or a `while_loop`."""

    is_reversed: bool = False
    carries: list["Node"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """An operation. `op` is one of these, or else the name of a JAX primitive:

    - those in `REARRANGING`, and "concatenate".
    - "lookup": takes whole slices by an array of indices.
    - "reduce": a sum, a maximum or the like over some axes.
    - "contract": a matrix product, an einsum or a convolution.
    - "carry": a loop's state. Its inputs are the first value, and the result of a step.
    - "join": the result of some branch, or of all the steps of a loop.
    - "output": what the model returns.
    """

    op: str
    inputs: list[Value]
    outputs: list[Value]
    order: int  # Each node comes after the sources of its inputs, except for a "carry".
    is_elementwise: bool = False
    # In "move", "lookup" and "reduce": for each axis of the result, that of the input, if any.
    axis_map: tuple[int | None, ...] = ()
    contraction: Contraction | None = None
    loop: Loop | None = None  # Of a "carry", or of the "move" that gives a step its slice.
    detail: Any = None  # An exponent, a start, a reduction's kind, a name or a `Convolution`.

    def other_input(self, value: Value) -> Value:
        """Of two inputs, the one that is not `value`."""
        return self.inputs[1] if self.inputs[0] is value else self.inputs[0]


class Worklist:
    """Yields nodes in the order of the program, each once, while more are being added."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self._heap: list[tuple[int, Node]] = []
        self._seen: set[Node] = set()
        self.add(nodes)

    def add(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node not in self._seen:
                self._seen.add(node)
                heapq.heappush(self._heap, (node.order, node))

    def __iter__(self) -> Iterator[Node]:
        while self._heap:
            yield heapq.heappop(self._heap)[1]


def link_uses(output: Node) -> None:
    """Fills in the `uses` of all that the output depends on, and so leaves dead code out."""
    pending, live = [output], set()
    while pending:
        node = pending.pop()
        for value in dict.fromkeys(node.inputs):
            value.uses.append(node)
            if value.source and value.source not in live:
                live.add(value.source)
                pending.append(value.source)


def dependents(starts: Iterable[Value]) -> set[Value]:
    """These values, and all that depend on them."""
    found = set(starts)
    pending = list(found)
    while pending:
        for node in pending.pop().uses:
            for output in node.outputs:
                if output not in found:
                    found.add(output)
                    pending.append(output)
    return found


def leads_to(start: Node, targets: Iterable[Value]) -> bool:
    """Whether one of `targets` depends on the result of `start`, within one step of any loop."""
    sources = {target.source for target in targets if target.source}
    last = max((source.order for source in sources), default=-1)
    worklist = Worklist([start])
    for node in worklist:
        if node in sources:
            return True
        for output in node.outputs:
            worklist.add(use for use in output.uses if node.order < use.order <= last)
            # The result of an inner loop is read from its carry.
            worklist.add(
                use for use in output.uses if use.op == "carry" and use.order > start.order
            )
    return False

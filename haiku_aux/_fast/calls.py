"""The calls that a model makes, kept as a graph so that only the needed ones have to run."""

import dataclasses
import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from haiku_aux._fast.trace_internals import LazyArray, NeedsInputValues


@dataclasses.dataclass(eq=False)
class Operation:
    """What eager JAX would run in one go, for one set of argument types."""

    function: Callable[..., Sequence[jax.Array]]  # Jitted, if eager JAX makes one program of it.
    inputs: Sequence[jax.ShapeDtypeStruct]
    can_be_trimmed: bool = False  # As loops can. A jitted call must stay whole to round alike.
    jaxpr: core.ClosedJaxpr | None = None  # That of a jitted call.

    @property
    def is_jitted(self) -> bool:
        """Whether it is one program, which can be compiled ahead."""
        return hasattr(self.function, "lower")


@dataclasses.dataclass(eq=False, slots=True)
class Call:
    """One use of an operation."""

    operation: Operation
    args: Sequence[Any]
    position: int  # In the order in which the model made its calls.
    is_scheduled: bool = False
    results: Sequence[jax.Array] = ()


def value_of(value: object) -> Any:
    """The array itself, or the one that it stands for, whose call must have run."""
    return value.call.results[value.index] if type(value) is LazyArray else value


def schedule(wanted: Iterable[object]) -> list[Call]:
    """The calls that these values need and that were not scheduled before, in order."""
    results_read: dict[Call, dict[int, LazyArray]] = {}
    latest_first: list[tuple[int, Call]] = []

    def want(values: Iterable[object]) -> None:
        for value in values:
            if type(value) is not LazyArray:
                continue
            if value.call is None:
                raise NeedsInputValues(
                    "This `init` needs the values of its input: for state, as BatchNorm does, for "
                    "a parameter, to move them to a device, or for a side effect such as "
                    "`jax.debug.print`. Pass real arrays, not `jax.ShapeDtypeStruct`."
                )
            if value.call.is_scheduled:
                continue
            if value.call not in results_read:
                results_read[value.call] = {}
                heapq.heappush(latest_first, (-value.call.position, value.call))
            results_read[value.call][value.index] = value

    # Going backwards, we know all that is read of a call by the time that we come to it.
    want(wanted)
    calls = []
    while latest_first:
        _, call = heapq.heappop(latest_first)
        if call.operation.can_be_trimmed:
            call = _trimmed(call, results_read[call])
        calls.append(call)
        want(call.args)
    for call in calls:
        call.is_scheduled = True
    return calls[::-1]


def _trimmed(call: Call, results_read: dict[int, LazyArray]) -> Call:
    """A call that computes just these results, which are moved over to it."""
    whole = call.operation
    traced = jax.make_jaxpr(getattr(whole.function, "__wrapped__", whole.function))(*whole.inputs)
    is_read = [index in results_read for index in range(len(traced.jaxpr.outvars))]
    jaxpr, is_used = partial_eval.dce_jaxpr(traced.jaxpr, is_read)

    def evaluate(*args: jax.Array) -> Sequence[jax.Array]:
        return jax.core.eval_jaxpr(jaxpr, traced.consts, *args)

    inputs = [each for each, used in zip(whole.inputs, is_used) if used]
    args = [each for each, used in zip(call.args, is_used) if used]
    operation = Operation(jax.jit(evaluate) if whole.is_jitted else evaluate, inputs)
    trimmed = Call(operation, args, call.position)
    for new_index, index in enumerate(sorted(results_read)):
        array = results_read[index]
        array.call, array.index = trimmed, new_index
    return trimmed

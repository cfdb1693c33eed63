"""What `fast_init` takes from the undocumented side of JAX.

`tests/test_internals.py` and `tests/test_fast_init.py` pin it.
"""

import abc
import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import dtypes
from jax._src.core import trace_ctx
from jax.extend import core

from haiku_aux._capture.jax_internals import InliningTrace, Params

# A tracer refuses these. A lazy array computes its value, and lets that answer.
_READ_ONE_NUMBER = ("__bool__", "__complex__", "__float__", "__index__", "__int__")
_READ_ALL = ("__array__", "addressable_data", "item", "tobytes", "tolist")

_rows = jax.jit(lambda array: list(array))


class NeedsInputValues(ValueError):
    """A value was asked for that depends on an input which has none."""


class LazyArray(jax.core.Tracer):
    """Stands for one result of a call. Without a call, it is an input that has no values."""

    __slots__ = ("call", "index")

    def __init__(self, trace: "LazyTrace", array_type: Any, call: Any, index: int) -> None:
        self._trace = trace
        self.aval = array_type
        self.call = call
        self.index = index

    def __iter__(self) -> Iterator[jax.Array]:
        """One call in place of two for each row. Haiku does this for each random key."""
        return iter(_rows(self)) if self.ndim else super().__iter__()

    def block_until_ready(self) -> "LazyArray":
        """There is nothing to wait for yet."""
        return self


def _answered_by_value(name: str) -> Callable[..., object]:
    refuse = getattr(jax.core.Tracer, name)

    def method(array: Any, *args: object, **kwargs: object) -> object:
        # JAX tries some of these itself, and goes on if it gets a tracer's own error.
        if name in _READ_ALL or array.size == 1:
            with contextlib.suppress(NeedsInputValues):
                (value,) = array._trace.compute([array])
                with jax.core.eval_context():
                    return getattr(value, name)(*args, **kwargs)
        return refuse(array, *args, **kwargs)

    return method


for _name in (*_READ_ONE_NUMBER, *_READ_ALL):
    setattr(LazyArray, _name, _answered_by_value(_name))


def _as_operand(array: Any) -> Any:
    """`jit` makes a constant of a real array that it closes over, and XLA then rounds otherwise."""
    trace: Any = trace_ctx.trace
    while trace is not None and trace is not array._trace:
        is_jit = hasattr(trace, "frame") and trace.frame.debug_info.traced_for == "jit"
        if is_jit and array._trace.is_valid():
            with contextlib.suppress(NeedsInputValues):
                return array._trace.compute([array])[0]
        trace = getattr(trace, "parent_trace", None)
    return array


dtypes.register_canonicalize_value_handler(LazyArray, _as_operand)


class LazyTrace(InliningTrace, abc.ABC):
    """A trace whose arrays are `LazyArray`s."""

    @abc.abstractmethod
    def compute(self, values: Sequence[Any]) -> list[Any]:
        """The same values, with a real array for each lazy one."""

    def process_shard_map(self, *args: Any, **params: Any) -> Any:
        """Runs it at once. Tracing it first finds the lazy arrays that its body closes over."""
        results = []

        def stage() -> list[jax.Array]:
            with core.take_current_trace() as trace:
                results.append(trace.process_shard_map(*args, **params))
            return list(results[0])

        traced = jax.make_jaxpr(stage)()
        arrays = self.compute(traced.consts)
        with jax.core.eval_context():
            return results[0].update(jax.core.eval_jaxpr(traced.jaxpr, arrays))


def result_types(
    primitive: core.Primitive, types: Sequence[Any], params: Params
) -> tuple[Sequence[Any], bool]:
    """The types of an operation's results, and whether it has a side effect."""
    results, effects = primitive.abstract_eval(*types, **params)
    return results if primitive.multiple_results else [results], bool(effects)


def asks_for_real_arrays(args: Sequence[object]) -> bool:
    """Whether `jax.ensure_compile_time_eval` wants an operation on these to run at once."""
    is_active = jax.config.eager_constant_folding  # type: ignore[attr-defined]
    return is_active and not any(type(arg) is LazyArray for arg in args)


def chooses_devices(primitive: core.Primitive, params: Params) -> bool:
    """Whether this operation itself says where it runs."""
    if primitive.name in ("device_put", "sharding_constraint"):
        return True
    shardings = [params.get("sharding")]
    shardings += [*params.get("in_shardings", ()), *params.get("out_shardings", ())]
    return any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)


def device_dropped_by_full(primitive: core.Primitive, args: Sequence[Any]) -> Any:
    """`jnp.full(shape, tracer, device=...)` drops its device, so only the call stack shows it."""
    if primitive.name != "broadcast_in_dim" or type(args[0]) is not LazyArray or args[0].ndim:
        return None
    frame: Any = sys._getframe()
    for _ in range(12):
        if frame.f_code is jax.lax.full.__code__:
            return frame.f_locals["sharding"]
        frame = frame.f_back
    return None

"""Records what a model asks of JAX, one call for each program that eager JAX would run."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from haiku_aux._capture.jax_internals import Params, stand_in_for
from haiku_aux._fast import trace_internals
from haiku_aux._fast.calls import Call, Operation
from haiku_aux._fast.runner import Runner
from haiku_aux._fast.trace_internals import LazyArray, LazyTrace

_COMPILED_WHOLE = ("jit", "scan", "while", "cond")


class Recorder(LazyTrace):
    """Puts off each operation that can wait, and runs any other at once, as eager JAX does."""

    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self._runner = runner
        self._positions = itertools.count()
        # For each primitive, params and argument types: the operation and its result types.
        self._known: dict[object, tuple[Operation | None, Sequence[Any]]] = {}
        # Most layers ask for the same few numbers, so each becomes an array only once.
        self._scalars: dict[object, jax.Array] = {}
        self._scalar_ids: set[int] = set()

    def input_without_values(self, like: jax.ShapeDtypeStruct) -> LazyArray:
        """An array that the model may use, as long as nothing needs its values."""
        return LazyArray(self, jax.typeof(like), call=None, index=0)

    def compute(self, values: Sequence[Any]) -> list[Any]:
        arrays = self._runner.compute(values)
        with self._runner.settings.restored():  # Arrays that share a buffer cannot all be donated.
            return [each.copy() if id(each) in self._scalar_ids else each for each in arrays]

    def stage_value(self, value: Any) -> Any:
        return value if isinstance(value, jax.Array) else self._constant(jax.lax.stage, value)

    def process_primitive(self, primitive: core.Primitive, args: Any, params: Params, /) -> Any:
        if primitive is core.primitives.convert_element_type_p and _is_host_scalar(args[0]):
            return self._constant(primitive.bind, args[0], **params)
        args = [arg if type(arg) is LazyArray else _snapshot(arg) for arg in args]
        operation, result_types = self._operation_for(primitive, args, params)
        device = trace_internals.device_dropped_by_full(primitive, args)
        if operation is None or device is not None:
            arrays = self.compute(args)
            with jax.core.eval_context():
                result = primitive.bind(*arrays, **params)
                return result if device is None else jax.device_put(result, device)

        call = Call(operation, args, next(self._positions))
        if not primitive.multiple_results:
            return LazyArray(self, result_types[0], call, 0)
        return [LazyArray(self, each, call, index) for index, each in enumerate(result_types)]

    def _operation_for(
        self, primitive: core.Primitive, args: Sequence[Any], params: Params
    ) -> tuple[Operation | None, Sequence[Any]]:
        """The operation and its result types, or None if it cannot wait."""
        if self._runner.settings.have_changed() or trace_internals.asks_for_real_arrays(args):
            return None, ()
        types = []
        for arg in args:
            if type(arg) is LazyArray:
                types.append(arg.aval)
            elif getattr(arg, "committed", False):
                return None, ()
            else:
                types.append(jax.typeof(arg))
        key = primitive, *params.items(), *types
        known = self._known.get(key)
        if known is None:
            known = self._known[key] = _operation_that_can_wait(primitive, types, params)
        return known

    def _constant(self, make: Callable[..., Any], value: Any, **params: object) -> jax.Array:
        """A real array, since JAX takes other paths for a number that it can read."""
        has_changed_settings = self._runner.settings.have_changed()
        if has_changed_settings or params.get("sharding") or not _is_host_scalar(value):
            with jax.core.eval_context():
                return make(_snapshot(value), **params)
        key = jax.typeof(value), np.asarray(value).tobytes(), *params.items()
        if key not in self._scalars:
            with jax.core.eval_context():
                self._scalars[key] = make(_snapshot(value), **params)
            self._scalar_ids.add(id(self._scalars[key]))
        return self._scalars[key]


def _is_host_scalar(value: object) -> bool:
    return not isinstance(value, jax.Array) and not getattr(value, "ndim", 0)


def _snapshot(value: object) -> Any:
    """The owner of a NumPy array may change it before we come to read it."""
    return value.copy() if isinstance(value, np.ndarray) else value


def _operation_that_can_wait(
    primitive: core.Primitive, types: Sequence[Any], params: Params
) -> tuple[Operation | None, Sequence[Any]]:
    result_types, has_effects = trace_internals.result_types(primitive, types, params)
    if has_effects or trace_internals.chooses_devices(primitive, params):
        return None, ()
    if not all(map(_is_ordinary, [*types, *result_types])):
        return None, ()
    is_jitted_call = primitive is core.primitives.jit_p
    has_body = any(core.jaxprs_in_params(params))
    if has_body and primitive.name not in _COMPILED_WHOLE:
        function = _binding(primitive, params)  # Eager JAX may run its body step by step.
    else:
        function = _jitted_binding(primitive, tuple(params.items()))
    operation = Operation(
        function,
        inputs=list(map(stand_in_for, types)),
        can_be_trimmed=has_body and primitive.multiple_results and not is_jitted_call,
        jaxpr=params["jaxpr"] if is_jitted_call else None,
    )
    return operation, result_types


def _is_ordinary(array_type: Any) -> bool:
    """False of references, of sharded arrays, and of arrays made under an inner `enable_x64`."""
    if not (isinstance(array_type, jax.core.ShapedArray) and array_type.sharding.mesh.empty):
        return False
    return jax.dtypes.canonicalize_dtype(array_type.dtype, True) == array_type.dtype


def _binding(primitive: core.Primitive, params: Params) -> Callable[..., Sequence[jax.Array]]:
    def bind(*args: jax.Array) -> Sequence[jax.Array]:
        results = primitive.bind(*args, **params)
        return results if primitive.multiple_results else [results]

    return bind


@functools.lru_cache(maxsize=512)
def _jitted_binding(
    primitive: core.Primitive, params: tuple[tuple[str, object], ...]
) -> Callable[..., Sequence[jax.Array]]:
    return jax.jit(_binding(primitive, dict(params)))

"""What we know of the undocumented side of JAX's tracing. `tests/test_internals.py` pins it."""

import contextlib
import traceback
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import chex
import jax
from jax.extend import core
from jax.typing import DTypeLike

Params = dict[str, Any]

UNNAMED_PMAP_AXIS = "_internal_pmap_axis_name"
_KEEP_VALUES = ("convert_element_type", "sharding_constraint", "device_put", "copy")


class InliningTrace(jax.core.Trace):
    """Calls a function that has custom derivatives like any other, as eager JAX does."""

    def process_call(self, primitive: object, function: Any, *rest: Any, **_: object) -> Any:
        return self._inline(function, rest[0])

    def process_custom_jvp_call(
        self, primitive: object, function: Any, *rest: Any, **_: object
    ) -> Any:
        return self._inline(function, rest[-1])

    process_custom_vjp_call = process_custom_jvp_call

    def _inline(self, function: Any, args: Sequence[object]) -> Any:
        with core.set_current_trace(self):
            return function.call_wrapped(*args)


class ShapesOnly(InliningTrace):
    """Under `eval_shape`, answers a repeated jitted call with the tracers of the first.

    Their values would be wrong, but nothing can read those. All else goes to the trace beneath.
    """

    def __init__(self) -> None:
        super().__init__()
        with core.take_current_trace() as beneath:
            self._beneath: Any = beneath
        self._results: dict[object, Any] = {}
        self._casts: dict[int, tuple[object, object]] = {}  # By id: a result, and its argument.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._beneath, name)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Traces this block in that way."""
        try:
            with core.set_current_trace(self):
                yield
        finally:  # No tracer may outlive its trace.
            self._beneath = None
            del self._results, self._casts

    def blank(self, shape: Sequence[int], dtype: DTypeLike) -> jax.Array:
        """A tracer of this shape and dtype."""
        key = tuple(shape), dtype
        if key not in self._results:
            with core.set_current_trace(self):  # It must outlive any `scan` that asks.
                self._results[key] = jax.lax.full(shape, 0, dtype)
        return self._results[key]

    def before_casts(self, value: object) -> object:
        """The value from which this one came by casts and moves between devices alone."""
        while id(value) in self._casts:
            _, value = self._casts[id(value)]
        return value

    def stage_value(self, value: object) -> Any:
        return self._beneath.stage_value(value)

    def process_primitive(self, primitive: core.Primitive, args: Any, params: Params, /) -> Any:
        process = self._beneath.process_primitive
        # With no tracer in, `jax.ensure_compile_time_eval` may want real values out.
        traced = any(isinstance(arg, jax.core.Tracer) for arg in args)
        if primitive is core.primitives.jit_p and traced:
            jaxpr = params["jaxpr"]
            if jaxpr not in self._results:
                self._results[jaxpr] = process(primitive, args, params)
            return list(self._results[jaxpr])
        result = process(primitive, args, params)
        if primitive.name in _KEEP_VALUES:
            for new, old in zip(result if primitive.multiple_results else [result], args):
                if new is not old:
                    self._casts[id(new)] = new, old
        return result


def is_eager() -> bool:
    """Whether no JAX transformation encloses the caller."""
    here = core.get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(here == core.get_opaque_trace_state())


def before_vmap(value: Any) -> tuple[chex.Array, int]:
    """The array of which `vmap` made this slice, and how many of its leading axes it took."""
    mapped_axes = 0
    while type(value).__name__ == "BatchTracer" and value.batch_dim == 0:
        value = value.val
        mapped_axes += 1
    return value, mapped_axes


def rejected_arguments(error: Exception) -> Iterator[object]:
    """If JAX raised `error` for an argument that is no array, the objects that it may have been."""
    if "__jax_array__" in str(error):
        for frame, _ in traceback.walk_tb((error.__cause__ or error).__traceback__):
            yield from frame.f_locals.values()


def stand_in_for(array_type: Any) -> jax.ShapeDtypeStruct:
    """What stands for an array of this `jax.typeof`."""
    return jax.ShapeDtypeStruct(array_type.shape, array_type.dtype, weak_type=array_type.weak_type)


def open_jaxpr(jaxpr: Any) -> core.Jaxpr:
    """The jaxpr itself, whether or not it comes closed over its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def run_equation(eqn: core.JaxprEqn, inputs: Sequence[object]) -> list[Any]:
    """The results of one equation of a jaxpr."""
    result = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


def scan_argument_counts(eqn: core.JaxprEqn) -> tuple[int, int]:
    """How many arguments of a `scan` are fixed, and how many after those are carried."""

    # JAX versions record these differently, but the ranks always tell.
    def count_unsliced(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        shapes = [[getattr(var.aval, "shape", ()) for var in each] for each in (outer, inner)]
        return sum(a == b for a, b in zip(*shapes))

    body = open_jaxpr(eqn.params["jaxpr"])
    carried = count_unsliced(eqn.outvars, body.outvars)
    return count_unsliced(eqn.invars, body.invars) - carried, carried


def varying(value: jax.Array, axis: Hashable) -> jax.Array:
    """Under `shard_map`, the value with the type of one that differs along this axis."""
    if axis in jax.typeof(value).manual_axis_type.varying:
        return value
    return jax.lax.pcast(value, axis, to="varying")

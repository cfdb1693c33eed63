"""Two ways to trace that JAX does not offer, each a thin layer over the trace that is running.

This file alone relies on the undocumented methods of `jax.core.Trace`, and on the parameters of
the `jit` primitive. `tests/test_internals.py` pins them.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core


class _Layer(jax.core.Trace):
    """Hands everything to the trace beneath, but first shows each primitive to `handle`."""

    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        with core.take_current_trace() as beneath:
            self.beneath = beneath
        self.handle = handle

    def __getattr__(self, name: str) -> Any:
        return getattr(self.beneath, name)

    def stage_value(self, value: Any) -> Any:
        return self.beneath.stage_value(value)

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        return self.handle(self.beneath.process_primitive, primitive, args, params)

    def process_call(self, primitive: Any, function: Any, *rest: Any, **_: Any) -> Any:
        return self._inline(function, rest[0])

    def process_custom_jvp_call(self, primitive: Any, function: Any, *rest: Any, **_: Any) -> Any:
        return self._inline(function, rest[-1])

    process_custom_vjp_call = process_custom_jvp_call

    def _inline(self, function: Any, args: Any) -> Any:
        with core.set_current_trace(self):
            return function.call_wrapped(*args)


@contextlib.contextmanager
def eager_calls(seen: Callable[[Any, Any, Any], None]) -> Iterator[None]:
    """Under `make_jaxpr`, gives one equation for each call that eager JAX would compile.

    Left alone, tracing opens up many of `jax.numpy`'s functions, and XLA rounds differently once
    operations are parted. `seen(primitive, params, args)` hears of each jitted call.
    """
    (sample,) = jax.make_jaxpr(jax.jit(lambda x: -x))(0.0).eqns

    def handle(process: Any, primitive: Any, args: Any, params: Any) -> Any:
        if primitive is sample.primitive:
            params = {**params, "inline": sample.params["inline"]}
            with sample.ctx.manager:  # JAX's caches count it, and every equation runs under one.
                seen(primitive, params, args)
        return process(primitive, args, params)

    with core.set_current_trace(_Layer(handle)):
        yield


@contextlib.contextmanager
def shapes_only() -> Iterator[Callable[[Any, Any], jax.Array]]:
    """Under `eval_shape`, answers a repeated jitted call with the tracers of the first.

    Their values would be wrong, but nothing can read those. The function that it yields gives a
    tracer of any shape and dtype.
    """
    results: dict[Any, Any] = {}

    def handle(process: Any, primitive: Any, args: Any, params: Any) -> Any:
        # With no tracer in, `jax.ensure_compile_time_eval` may want real values out.
        traced = any(isinstance(arg, jax.core.Tracer) for arg in args)
        if primitive is not core.primitives.jit_p or not traced:
            return process(primitive, args, params)
        if (jaxpr := params["jaxpr"]) not in results:
            results[jaxpr] = process(primitive, args, params)
        return list(results[jaxpr])

    def blank(shape: Any, dtype: Any) -> jax.Array:
        if (key := (tuple(shape), dtype)) not in results:
            with core.set_current_trace(layer):  # It must outlive any `scan` that asks for it.
                results[key] = jax.lax.full(shape, 0, dtype)
        return results[key]

    with core.set_current_trace(layer := _Layer(handle)):
        yield blank


def is_eager() -> bool:
    """Whether no JAX transformation encloses the caller."""
    here = core.get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(here == core.get_opaque_trace_state())

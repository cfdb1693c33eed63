"""Traces a function into the very calls that running it eagerly would compile.

XLA rounds differently once operations are fused or parted, and `make_jaxpr` alone opens up many
of `jax.numpy`'s functions. This file alone relies on the undocumented methods of `jax.core.Trace`
and on the `inline` parameter of `jit`. `tests/test_fast_init.py` pins both.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core


class _KeepCalls(jax.core.Trace):
    """Hands everything to the trace beneath, with each jitted function left whole."""

    def __init__(self, beneath: Any) -> None:
        super().__init__()
        self.beneath = beneath
        (eqn,) = jax.make_jaxpr(jax.jit(lambda x: -x))(0.0).eqns
        self.whole = eqn.params["inline"]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.beneath, name)

    def stage_value(self, value: Any) -> Any:
        return self.beneath.stage_value(value)

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        if primitive is core.primitives.jit_p:
            params = {**params, "inline": self.whole}
        return self.beneath.process_primitive(primitive, args, params)

    def process_call(self, primitive: Any, function: Any, *rest: Any, **_: Any) -> Any:
        return self._inline(function, rest[0])

    def process_custom_jvp_call(self, primitive: Any, function: Any, *rest: Any, **_: Any) -> Any:
        return self._inline(function, rest[-1])

    process_custom_vjp_call = process_custom_jvp_call

    def _inline(self, function: Any, args: Any) -> Any:
        with core.set_current_trace(self):
            return function.call_wrapped(*args)


def eager_jaxpr(function: Callable[..., Any], *args: Any) -> Any:
    """Like `jax.make_jaxpr(function)(*args)`, with one equation for each eager dispatch."""

    def traced(*args: Any) -> Any:
        with core.take_current_trace() as beneath:
            pass
        with core.set_current_trace(_KeepCalls(beneath)):
            return function(*args)

    return jax.make_jaxpr(traced)(*args)


def is_eager() -> bool:
    """Whether no JAX transformation encloses the caller."""
    here = core.get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(here == core.get_opaque_trace_state())

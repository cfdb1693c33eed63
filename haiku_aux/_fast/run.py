"""Runs a jaxpr one equation at a time, with the distinct ones compiled side by side."""

import concurrent.futures
import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

_COMPILED_WHOLE = ("jit", "scan", "while", "cond")


@functools.lru_cache(maxsize=512)
def _jitted(primitive: Any, params: tuple[tuple[str, Any], ...]) -> tuple[Any, set[Any]]:
    """One operation as eager JAX compiles it, and the argument types that it is ready for."""
    return jax.jit(lambda *args: primitive.bind(*args, **dict(params))), set()


def _compiles_alone(eqn: Any) -> bool:
    if eqn.effects or eqn.primitive.name == "device_put":
        return False
    return eqn.primitive.name in _COMPILED_WHOLE or not any(core.jaxprs_in_params(eqn.params))


def _prepare(eqn: Any, pool: concurrent.futures.Executor) -> tuple[Any, Any]:
    """The function that runs an equation, and the compilation to wait for, if there is one."""
    if not _compiles_alone(eqn):
        return functools.partial(
            eqn.primitive.bind, **eqn.primitive.get_bind_params(eqn.params)
        ), None
    function, ready = _jitted(eqn.primitive, tuple(eqn.params.items()))
    if (types := tuple(var.aval for var in eqn.invars)) in ready:
        return function, None
    ready.add(types)
    abstract = [jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in types]
    # Lowering reads this thread's settings. Compiling does not hold Python's lock.
    with eqn.ctx.manager:
        return function, pool.submit(function.lower(*abstract).compile)


def run(jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
    """The outputs of a jaxpr with no constants, each value being freed after its last use."""
    values = dict(zip(jaxpr.invars, arguments, strict=True))

    def read(var: Any) -> Any:
        return var.val if isinstance(var, core.Literal) else values[var]

    readers = [*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars]
    last = {v: i for i, each in enumerate(readers) for v in each if isinstance(v, core.Var)}
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        steps = [_prepare(eqn, pool) for eqn in jaxpr.eqns]
        for index, (eqn, (function, compiling)) in enumerate(zip(jaxpr.eqns, steps)):
            if compiling:
                compiling.result()
            with eqn.ctx.manager:
                result = function(*map(read, eqn.invars))
            values.update(zip(eqn.outvars, result if eqn.primitive.multiple_results else [result]))
            for var in eqn.invars:
                if isinstance(var, core.Var) and last[var] == index:
                    values.pop(var, None)
    return list(map(read, jaxpr.outvars))

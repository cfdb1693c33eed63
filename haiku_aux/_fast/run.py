"""Runs a jaxpr one equation at a time, while the distinct ones compile side by side."""

import concurrent.futures
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

_COMPILED_WHOLE = ("jit", "scan", "while", "cond")


@functools.lru_cache(maxsize=512)
def _jitted(primitive: Any, params: tuple[tuple[str, Any], ...]) -> tuple[Any, set[Any]]:
    """One operation as eager JAX compiles it, and the argument types that it is ready for."""
    return jax.jit(lambda *args: primitive.bind(*args, **dict(params))), set()


class Runner:
    """Compiles in a pool of threads. Everything else stays in this one, under its settings."""

    def __init__(self, pool: concurrent.futures.Executor) -> None:
        self.pool = pool
        self.pending: dict[Any, list[concurrent.futures.Future[Any]]] = {}

    def foresee(self, primitive: Any, params: Any, args: Any) -> None:
        """Starts on a sampler while the model is still being traced: those compile slowest."""
        if args and _is_key(args[0]):
            self._compile(primitive, params, tuple(map(jax.typeof, args)))

    def _compile(self, primitive: Any, params: Any, types: tuple[Any, ...]) -> Any:
        function, ready = _jitted(primitive, tuple(params.items()))
        if types not in ready:
            ready.add(types)
            shapes = [jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in types]
            with jax.core.eval_context():
                lowered = function.lower(*shapes)
            self.pending.setdefault(function, []).append(self.pool.submit(lowered.compile))
        return function

    def _function(self, eqn: Any) -> Any:
        name = eqn.primitive.name
        opens = name not in _COMPILED_WHOLE and any(core.jaxprs_in_params(eqn.params))
        if opens or eqn.effects or name == "device_put":
            params = eqn.primitive.get_bind_params(eqn.params)
            return functools.partial(eqn.primitive.bind, **params)
        with eqn.ctx.manager:
            return self._compile(eqn.primitive, eqn.params, tuple(var.aval for var in eqn.invars))

    def run(self, eqns: Sequence[Any], values: dict[Any, Any], outvars: Sequence[Any]) -> list[Any]:
        """The values of `outvars`. Any other is freed after its last use."""

        def read(var: Any) -> Any:
            return var.val if isinstance(var, core.Literal) else values[var]

        readers = [*(eqn.invars for eqn in eqns), outvars]
        last = {v: i for i, each in enumerate(readers) for v in each if isinstance(v, core.Var)}
        functions = [self._function(eqn) for eqn in eqns]
        for index, (eqn, function) in enumerate(zip(eqns, functions)):
            for compiling in self.pending.pop(function, ()):
                compiling.result()
            with eqn.ctx.manager:
                result = function(*map(read, eqn.invars))
            values.update(zip(eqn.outvars, result if eqn.primitive.multiple_results else [result]))
            for var in eqn.invars:
                if isinstance(var, core.Var) and last[var] == index:
                    values.pop(var, None)
        return list(map(read, outvars))


def _is_key(value: Any) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key)

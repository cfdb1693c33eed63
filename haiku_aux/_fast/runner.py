"""Runs a jaxpr one equation at a time, while the distinct ones compile side by side."""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
from jax.extend import core

_COMPILED_WHOLE = ("jit", "scan", "while", "cond")


@dataclasses.dataclass(eq=False)
class _Operation:
    """One operation as eager JAX compiles it."""

    function: jax.stages.Wrapped
    compiled_for: set[tuple[object, ...]]  # The types of its arguments.


@functools.lru_cache(maxsize=512)
def _operation(primitive: core.Primitive, params: tuple[tuple[str, object], ...]) -> _Operation:
    return _Operation(jax.jit(lambda *args: primitive.bind(*args, **dict(params))), set())


class Runner:
    """Compiles in a pool of threads. Everything else stays in this one, under its settings."""

    def __init__(self, pool: concurrent.futures.Executor) -> None:
        self._pool = pool
        self._compiling: dict[object, list[concurrent.futures.Future[object]]] = {}

    def start_on_sampler(
        self, primitive: core.Primitive, args: Sequence[chex.Array], params: dict[str, object]
    ) -> None:
        """Starts to compile a sampler while the model is still being traced: those are slowest."""
        if args and jax.dtypes.issubdtype(jax.typeof(args[0]).dtype, jax.dtypes.prng_key):
            self._start_compiling(primitive, params, tuple(map(jax.typeof, args)))

    def _start_compiling(
        self, primitive: core.Primitive, params: dict[str, object], types: tuple[Any, ...]
    ) -> Callable[..., object]:
        operation = _operation(primitive, tuple(params.items()))
        if types not in operation.compiled_for:
            operation.compiled_for.add(types)
            shapes = [jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in types]
            with jax.core.eval_context():
                lowered = operation.function.lower(*shapes)
            future = self._pool.submit(lowered.compile)
            self._compiling.setdefault(operation.function, []).append(future)  # type: ignore[arg-type]
        return operation.function

    def _function_for(self, eqn: core.JaxprEqn) -> Callable[..., Any]:
        name = eqn.primitive.name
        eager_jax_opens_it = name not in _COMPILED_WHOLE and any(core.jaxprs_in_params(eqn.params))
        if eager_jax_opens_it or eqn.effects:
            params = eqn.primitive.get_bind_params(eqn.params)
            return functools.partial(eqn.primitive.bind, **params)
        with eqn.ctx.manager:
            types = tuple(var.aval for var in eqn.invars)
            return self._start_compiling(eqn.primitive, eqn.params, types)

    def run(
        self, eqns: Sequence[core.JaxprEqn], values: dict[core.Var, Any], outvars: Sequence[Any]
    ) -> list[chex.Array]:
        """The values of `outvars`. Any other is freed after its last use."""

        def read(var: core.Var | core.Literal) -> chex.Array:
            return var.val if isinstance(var, core.Literal) else values[var]

        last_reader = {}
        for index, variables in enumerate([*(eqn.invars for eqn in eqns), outvars]):
            last_reader.update({var: index for var in variables if isinstance(var, core.Var)})

        functions = [self._function_for(eqn) for eqn in eqns]
        for index, (eqn, function) in enumerate(zip(eqns, functions)):
            for future in self._compiling.pop(function, ()):
                future.result()
            with eqn.ctx.manager:
                result = function(*map(read, eqn.invars))
            values.update(zip(eqn.outvars, result if eqn.primitive.multiple_results else [result]))
            for var in eqn.invars:
                if isinstance(var, core.Var) and last_reader[var] == index:
                    values.pop(var, None)
        return list(map(read, outvars))

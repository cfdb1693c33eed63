"""Judges an initializer that is not Haiku's by its traced program.

A number that it holds, in a closure, an attribute or a global, shows up there as a constant.
"""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.typing import DTypeLike

from haiku_aux._capture import haiku_internals, jax_internals
from haiku_aux._capture.initializer_runs import Initializer
from haiku_aux._info import initializers
from haiku_aux._info.record import Mark


class ProgramSummary(NamedTuple):
    """With the same code at hand, this is enough to run the program again."""

    digest: int  # Of the operations and the array constants.
    shape: tuple[int, ...]
    scalars: tuple[float, ...]


class InitializerProgram:
    """One traced call of an initializer. It must be made inside a Haiku transform."""

    def __init__(self, init: Initializer, shape: Sequence[int], dtype: DTypeLike) -> None:
        self.result: Any = None  # With a `jax.ShapeDtypeStruct` for each JAX array.

        def draw(key: jax.Array) -> list[jax.Array]:
            with haiku_internals.allowing_jax_transform(), hk.with_rng(key):
                result = init(shape, dtype)
            self.result = jax.tree.map(_without_tracer, result)
            return [leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array)]

        self.shape = tuple(map(int, shape))
        traced = jax.make_jaxpr(draw)(jax.eval_shape(jax.random.key, 0))
        self.jaxpr = traced.jaxpr
        self.constants = dict(zip(traced.jaxpr.constvars, traced.consts))

    @property
    def is_random(self) -> bool:
        """Whether it draws random numbers."""
        return any(_is_key(var) for eqn in self.jaxpr.eqns for var in eqn.invars)

    def mark(self) -> Mark:
        """What there is to record of it."""
        if isinstance(self.result, np.ndarray | np.generic):
            return initializers.fixed_values_mark(self.result)
        if not isinstance(self.result, jax.ShapeDtypeStruct):
            return Mark(initializers.UNKNOWN, ("it does not return one array",))
        values = [value for var, value in self.constants.items() if not _is_key(var)]
        if any(isinstance(value, jax.core.Tracer) for value in values):
            return initializers.READS_JAX_ARRAY

        digest = zlib.crc32(repr(list(_operations(self.jaxpr))).encode())
        for value in values:
            if np.ndim(value):
                digest = zlib.crc32(np.asarray(value).tobytes(), digest)
        scalars = tuple(float(np.real(self._constant(var))) for var in self._scalar_operands())
        return Mark(initializers.PROGRAM, tuple(ProgramSummary(digest, self.shape, scalars)))

    def _constant(self, var: Any) -> Any:
        return var.val if isinstance(var, core.Literal) else self.constants[var]

    def _is_scalar_constant(self, var: Any) -> bool:
        is_constant = isinstance(var, core.Literal) or var in self.constants
        return is_constant and var.aval.shape == () and not _is_key(var)

    def _scalar_operands(self) -> Iterator[object]:
        for eqn in self.jaxpr.eqns:
            if not _only_handles_keys(eqn):
                yield from filter(self._is_scalar_constant, eqn.invars)
        yield from filter(self._is_scalar_constant, self.jaxpr.outvars)

    def run(self, key: jax.Array, scalars: Sequence[float]) -> jax.Array:
        """One draw, with these scalars in place of the program's own."""
        remaining = iter(scalars)
        values: dict[object, Any] = {self.jaxpr.invars[0]: key}
        for index, (var, value) in enumerate(self.constants.items()):
            values[var] = _key_like(var, jax.random.fold_in(key, index)) if _is_key(var) else value

        def read(var: Any, use_scalars: bool = True) -> Any:
            if use_scalars and self._is_scalar_constant(var):
                return jnp.asarray(next(remaining)).astype(var.aval.dtype)
            return var.val if isinstance(var, core.Literal) else values[var]

        for eqn in self.jaxpr.eqns:
            inputs = [read(var, not _only_handles_keys(eqn)) for var in eqn.invars]
            values.update(zip(eqn.outvars, jax_internals.run_equation(eqn, inputs)))
        return read(self.jaxpr.outvars[0])


def _without_tracer(leaf: object) -> object:
    if isinstance(leaf, jax.Array):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    return leaf


def _is_key(var: Any) -> bool:
    """Old-style keys are arrays of uint32."""
    dtype = var.aval.dtype
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) or dtype == np.uint32


def _key_like(var: Any, key: jax.Array) -> jax.Array:
    return jax.random.key_data(key) if var.aval.dtype == np.uint32 else key


def _only_handles_keys(eqn: core.JaxprEqn) -> bool:
    """These differ between the two styles of key, and say nothing of the distribution."""
    return all(map(_is_key, eqn.outvars))


def _operations(jaxpr: core.Jaxpr, is_nested: bool = False) -> Iterator[object]:
    for eqn in jaxpr.eqns:
        if _only_handles_keys(eqn):
            continue
        yield eqn.primitive.name, [getattr(var.aval, "shape", ()) for var in eqn.outvars]
        yield [value for value in eqn.params.values() if type(value) in (int, float)]
        if is_nested:  # `run` does not replace these, so they must be equal.
            yield [str(var.val) for var in eqn.invars if isinstance(var, core.Literal)]
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _operations(inner, is_nested=True)

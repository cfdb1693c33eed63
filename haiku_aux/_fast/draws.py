"""Lets random draws of different shapes share one compiled program.

Samplers are by far the slowest part of an `init` to compile. With JAX's default generator, a number
depends on its key and its flat index alone, so a draw is the start of any longer draw.
"""

import collections
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from haiku_aux._fast.calls import Operation

# Drawing this many numbers takes about as long as compiling a sampler.
_MOST_WASTED = 2**23


def _normal(shape: tuple[int, ...], dtype: Any, key: jax.Array) -> jax.Array:
    return jax.random.normal(key, shape, dtype)


def _truncated_normal(shape: tuple[int, ...], dtype: Any, key: jax.Array, *ends: Any) -> jax.Array:
    lower, upper = ends
    return jax.random.truncated_normal(key, lower, upper, shape, dtype)


def _uniform(shape: tuple[int, ...], dtype: Any, key: jax.Array, *ends: Any) -> jax.Array:
    return jax.random.uniform(key, shape, dtype, *ends)


_SAMPLERS_BY_ARGUMENT_COUNT = {1: [_normal], 3: [_truncated_normal, _uniform]}


class _Distribution(NamedTuple):
    sampler: Callable[..., jax.Array]
    dtype: jnp.dtype
    inputs: tuple[jax.ShapeDtypeStruct, ...]


class _Draw(NamedTuple):
    distribution: _Distribution
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def _recognize(operation: Operation) -> _Draw | None:
    """What the operation draws, if it is one of JAX's samplers with one key and scalar bounds."""
    inputs, jaxpr = operation.inputs, operation.jaxpr
    if jaxpr is None or not inputs or inputs[0].dtype.name != "key<fry>":
        return None
    if any(each.shape for each in inputs) or len(jaxpr.out_avals) != 1:
        return None
    output: Any = jaxpr.out_avals[0]
    if not (output.size and jnp.issubdtype(output.dtype, jnp.floating)):
        return None
    if not all(jnp.issubdtype(end.dtype, jnp.number) for end in inputs[1:]):
        return None
    for sampler in _SAMPLERS_BY_ARGUMENT_COUNT.get(len(inputs), ()):
        traced = jax.make_jaxpr(functools.partial(sampler, output.shape, output.dtype))(*inputs)
        if traced.eqns[-1].params.get("jaxpr") is jaxpr:  # JAX traces a function only once.
            distribution = _Distribution(sampler, output.dtype, tuple(inputs))
            return _Draw(distribution, output.shape)
    return None


@functools.lru_cache(maxsize=128)
def _flat_draw(distribution: _Distribution, length: int) -> Operation:
    sampler, dtype, inputs = distribution
    return Operation(jax.jit(lambda *args: [sampler((length,), dtype, *args)]), inputs)


@functools.lru_cache(maxsize=512)
def _cut(draw: _Draw, length: int) -> Operation:
    numbers = jax.ShapeDtypeStruct((length,), draw.distribution.dtype)
    return Operation(jax.jit(lambda flat: [flat[: draw.size].reshape(draw.shape)]), [numbers])


class SharedDraws:
    """Decides, for one `init`, which draws are cut from longer ones."""

    def __init__(self) -> None:
        # Other generators lack that property, and we have compared the bits only on CPUs.
        self._can_share = jax.threefry_partitionable.value and jax.default_backend() == "cpu"
        self._recognize = functools.cache(_recognize)
        self._lengths: dict[_Distribution, list[int]] = collections.defaultdict(list)
        self._wasted: collections.Counter[_Draw] = collections.Counter()

    def steps_for(self, uses: Mapping[Operation, int]) -> dict[Operation, Sequence[Operation]]:
        """For operations that are to run so many times, what to run in place of each."""
        found = {operation: self._recognize(operation) for operation in uses if self._can_share}
        draws = {operation: draw for operation, draw in found.items() if draw}
        steps: dict[Operation, Sequence[Operation]] = {}
        for operation in sorted(draws, key=lambda operation: -draws[operation].size):
            draw = draws[operation]
            length = self._choose_length(draw, uses[operation])
            steps[operation] = _flat_draw(draw.distribution, length), _cut(draw, length)
        return steps | {operation: [operation] for operation in uses if operation not in steps}

    def _choose_length(self, draw: _Draw, count: int) -> int:
        """A length that we have, until the unused numbers cost more than another program."""
        lengths = self._lengths[draw.distribution]
        shortest = min((length for length in lengths if length >= draw.size), default=None)
        if shortest is not None:
            self._wasted[draw] += count * (shortest - draw.size)
            if shortest == draw.size or self._wasted[draw] <= _MOST_WASTED:
                return shortest
        lengths.append(draw.size)
        return draw.size

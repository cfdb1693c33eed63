"""A weight plus a low-rank change, kept as two terms for as long as that saves work."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Shape = tuple[int, ...]
Labels = list[int]  # One for each axis, as `jnp.einsum` takes them.

_RANK = -1  # The label of the axis between the factors.


class Operand(NamedTuple):
    """An array in an einsum."""

    array: jax.Array
    labels: Labels

    def spread(self, labels: Labels) -> jax.Array:
        """The array with an axis of size 1 for each of these labels that it lacks."""
        absent = [axis for axis, label in enumerate(labels) if label not in self.labels]
        return jnp.expand_dims(self.array, absent)


def _contract(left: Operand, right: Operand, wanted: Labels, **options: Any) -> Operand:
    labels = [label for label in wanted if label in left.labels + right.labels]
    return Operand(jnp.einsum(*left, *right, labels, **options), labels)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapted:
    """Stands for `base + (a * b).sum(-1)`, cast to each dtype of `casts` in turn.

    A factor has the axes of `base`, with size 1 for those that it does not vary along, and then the
    rank's axis. So it can follow `base` through a transpose or a slice, whatever the axes mean.
    """

    base: jax.Array
    a: jax.Array
    b: jax.Array
    # They wait, so that `merged` rounds just as the plain model does on merged parameters.
    casts: tuple[np.dtype, ...] = dataclasses.field(default=(), metadata={"static": True})

    def cast_base(self) -> jax.Array:
        """The first term, as the model would use it."""
        base = self.base
        for dtype in self.casts:
            base = base.astype(dtype)
        return base

    def merged(self) -> jax.Array:
        """The sum as one array."""
        labels = list(range(self.base.ndim))
        change = _contract(*self._factors(labels), labels)
        total = self.base.astype(change.array.dtype) + change.spread(labels)
        return dataclasses.replace(self, base=total.astype(self.base.dtype)).cast_base()

    def change_to_product(
        self, labels: Labels, other: Operand, result: Labels, **options: Any
    ) -> jax.Array:
        """What the second term adds to an einsum with `other`, as `(x @ A) @ B`."""

        def summed_size(factor: Operand) -> int:
            sizes = zip(factor.labels, factor.array.shape)
            return math.prod(size for label, size in sizes if label not in result)

        first, second = sorted(self._factors(labels), key=summed_size, reverse=True)
        still_needed = [label for label in result + second.labels if label != _RANK]
        narrow = _contract(other, first, [*dict.fromkeys(still_needed), _RANK], **options)
        return _contract(narrow, second, result, **options).spread(result)

    def _factors(self, labels: Labels) -> tuple[Operand, Operand]:
        def without_short_axes(factor: jax.Array) -> Operand:
            short = [axis for axis, size in enumerate(factor.shape[:-1]) if size == 1]
            kept = [label for axis, label in enumerate(labels) if axis not in short]
            return Operand(factor.squeeze(short), [*kept, _RANK])

        return without_short_axes(self.a), without_short_axes(self.b)

    def moved(
        self, base: jax.Array, move_factor: Callable[[jax.Array], jax.Array | None]
    ) -> "Adapted | None":
        """The same terms after a rearrangement, or None if a factor cannot follow it."""
        a, b = move_factor(self.a), move_factor(self.b)
        return None if a is None or b is None else Adapted(base, a, b, self.casts)


def merged(value: Adapted | jax.Array) -> jax.Array:
    """The value as one array, whether or not it is adapted."""
    return value.merged() if isinstance(value, Adapted) else value


def reshaped_factor(factor: jax.Array, old: Shape, new: Shape) -> jax.Array | None:
    """The factor for a reshaped base, unless a new axis mixes some that it has and some not."""
    long_axes = [(size, own == size) for size, own in zip(old, factor.shape) if size > 1]
    # Neighbouring axes of one kind form a run. Each run must end where a new axis does.
    run_ends, end = {}, 1
    for varies, run in itertools.groupby(long_axes, key=operator.itemgetter(1)):
        for size, _ in run:
            end *= size
        run_ends[end] = varies
    new_ends = list(itertools.accumulate(new, operator.mul))
    if not set(run_ends) <= set(new_ends):
        return None

    def size_in_factor(size: int, end: int) -> int:
        in_varying_run = next((varies for last, varies in run_ends.items() if end <= last), False)
        return size if in_varying_run else 1

    return factor.reshape(*map(size_in_factor, new, new_ends), factor.shape[-1])

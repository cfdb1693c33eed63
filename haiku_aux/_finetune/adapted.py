"""A weight plus a low-rank change, kept as two terms for as long as that saves work."""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Shape = tuple[int, ...]
Labels = list[int]  # One for each axis, as `jnp.einsum` takes them.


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
        change = self.contract_change(labels, [], labels, self.base.shape)
        total = (self.base.astype(change.dtype) + change).astype(self.base.dtype)
        return dataclasses.replace(self, base=total).cast_base()

    def contract_change(
        self, own: Labels, others: Sequence[object], result: Labels, shape: Shape, **options: Any
    ) -> jax.Array:
        """An einsum of the second term with `others`, which are arrays and their labels."""
        rank_label = -1
        operands = list(others)
        for factor in (self.a, self.b):
            long_axes = [axis for axis, size in enumerate(factor.shape[:-1]) if size != 1]
            squeezed = factor.reshape(*[factor.shape[axis] for axis in long_axes], factor.shape[-1])
            operands += [squeezed, [*[own[axis] for axis in long_axes], rank_label]]
        present = {label for labels in operands[1::2] for label in labels}  # type: ignore[attr-defined]
        product = jnp.einsum(*operands, [label for label in result if label in present], **options)
        absent = [axis for axis, label in enumerate(result) if label not in present]
        return jnp.broadcast_to(jnp.expand_dims(product, absent), shape)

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

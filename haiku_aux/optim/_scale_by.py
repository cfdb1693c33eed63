"""`scale_by`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax import GradientTransformationExtraArgs as Transformation

from haiku_aux._info.lookup import find_info
from haiku_aux._select.masks import map_user_function
from haiku_aux._tree.paths import Tree, items, map_paths
from haiku_aux.optim._guard import guarded, map_present


class _Factor(NamedTuple):
    path: str
    stack_shape: tuple[int, ...]
    value: chex.Numeric | optax.Schedule


def scale_by(aux: Tree, fn: Callable[[Any], chex.Numeric | optax.Schedule]) -> Transformation:
    """Multiplies each update by `fn(its aux)`: a number, an array, or a schedule of either.

    An array has either the parameter's rank or the shape of its leading stack axes. To scale a
    learning rate, chain this after the optimizer: Adam would cancel a factor that came before it.

    >>> tx = optax.chain(optax.sgd(1.0), hka.optim.scale_by({"m": {"a": 0.5}}, lambda x: x))
    >>> ones = {"m": {"a": jnp.ones(())}}
    >>> jax.tree.map(float, tx.update(ones, tx.init(ones))[0])
    {'m': {'a': -0.5}}
    """
    return scale_by_tree(aux, map_user_function(fn, aux))


def scale_by_tree(aux: Tree, given: Tree) -> Transformation:
    """`scale_by`, with the factors as a tree."""
    factors = map_paths(_checked_factor, aux, given)
    has_schedule = any(callable(factor.value) for _, factor in items(factors))

    def init(params: optax.Params) -> optax.OptState:
        if has_schedule:
            return optax.ScaleByScheduleState(jnp.zeros([], jnp.int32))
        return optax.EmptyState()

    def update(
        updates: Tree, state: Any, params: Tree | None = None, **extra: object
    ) -> tuple[Tree, optax.OptState]:
        current: dict[int, chex.Numeric] = {}  # A schedule that many parameters share runs once.

        def scale(update: jax.Array, factor: _Factor) -> jax.Array:
            value = factor.value
            if callable(value):
                if id(value) not in current:
                    current[id(value)] = _as_number_or_array(factor.path, value(state.count))
                value = current[id(value)]
            if isinstance(value, float) and value == 1:
                return update
            scaled = update * _aligned(factor._replace(value=value), jnp.shape(update))
            return jnp.astype(scaled, jnp.result_type(update))  # As `optax.scale` leaves it.

        updates = map_present(scale, updates, factors)
        if has_schedule:
            state = optax.ScaleByScheduleState(optax.safe_increment(state.count))
        return updates, state

    return guarded(aux, Transformation(init, update))


def _checked_factor(path: str, aux_value: object, given: Any) -> _Factor:
    info = find_info(path, aux_value)
    stack_shape = info.stack_shape if info else ()
    if callable(given):
        return _Factor(path, stack_shape, given)
    factor = _Factor(path, stack_shape, _as_number_or_array(path, given))
    if info:
        _aligned(factor, info.shape)  # A wrong shape is refused now, and not at the first step.
    return factor


def _as_number_or_array(path: str, given: object) -> chex.Numeric:
    if isinstance(given, jax.Array):
        return given
    array = np.asarray(given)
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise ValueError(
            f"The factor for {path!r} is {given!r}. Give a finite number, an array or a "
            "schedule; 1 leaves the update as it is."
        )
    return array if array.ndim else float(array)


def _aligned(factor: _Factor, shape: tuple[int, ...]) -> chex.Numeric:
    """The factor's value, in a shape that broadcasts against the parameter as it is meant to."""
    value: Any = factor.value
    given = getattr(value, "shape", ())
    if not given:
        return value
    if given == factor.stack_shape[: len(given)]:
        return value.reshape(given + (1,) * (len(shape) - len(given)))
    if len(given) == len(shape) and all(n in (1, size) for n, size in zip(given, shape)):
        return value
    raise ValueError(
        f"The factor for {factor.path!r} has shape {given}, but the parameter has shape {shape} "
        f"and stack axes {factor.stack_shape}. Give one value for each layer of the stack, or an "
        "array of the parameter's full rank."
    )

"""`freeze`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax import GradientTransformationExtraArgs as Transformation

from haiku_aux._info.lookup import find_info
from haiku_aux._select.masks import select_layers
from haiku_aux._select.selectors import Selector, as_where
from haiku_aux._tree.paths import Tree, items, map_paths
from haiku_aux.optim._guard import as_transformation, guarded, map_present


def freeze(tx: optax.GradientTransformation, aux: Tree, where: Selector) -> Transformation:
    """`tx`, with the selected parameters left exactly as they are.

    `tx` never sees them: they hold no state, do not decay, and do not count towards a norm. A
    selector may also choose some layers of a stack. `tx` sees zeros for their gradients.

    Raises:
        ValueError: if `where` matches nothing, or everything.

    >>> tx = hka.optim.freeze(optax.sgd(1.0), {"m": {"a": True, "b": False}}, lambda x: x)
    >>> ones = {"m": {"a": jnp.ones(()), "b": jnp.ones(())}}
    >>> jax.tree.map(float, optax.apply_updates(ones, tx.update(ones, tx.init(ones))[0]))
    {'m': {'a': 1.0, 'b': 0.0}}
    """
    frozen = select_layers(aux, where)
    if all(is_frozen is True for _, is_frozen in items(frozen)):
        raise ValueError(
            f"{as_where(where)!r} would freeze every parameter, so that nothing is trained. "
            "`print(hka.summary(aux))` shows what there is to select."
        )
    infos = map_paths(find_info, aux)
    inner = optax.masked(
        as_transformation(tx, "The first argument of `freeze`"),
        lambda tree: map_present(lambda _, is_frozen: is_frozen is not True, tree, frozen),
    )

    def hold_still(update: Any, is_frozen: bool | np.ndarray, param_or_info: Any) -> object:
        if is_frozen is not True:
            return _without_frozen_layers(update, is_frozen)
        param_dtype = getattr(param_or_info, "dtype", None)
        return jax.tree.map(lambda leaf: _no_change(leaf, param_dtype), update)

    def update(
        updates: Tree, state: optax.OptState, params: Tree | None = None, **extra: object
    ) -> tuple[Tree, optax.OptState]:
        updates = map_present(_without_frozen_layers, updates, frozen)
        updates, state = inner.update(updates, state, params, **extra)
        return map_present(hold_still, updates, frozen, params or infos), state

    return guarded(aux, Transformation(inner.init, update))


def _without_frozen_layers(update: jax.Array, is_frozen: bool | np.ndarray) -> jax.Array:
    """Multiplying by zero would let a NaN through."""
    if not isinstance(is_frozen, np.ndarray):
        return update
    layer_axes = range(is_frozen.ndim, update.ndim)
    return jnp.where(np.expand_dims(is_frozen, tuple(layer_axes)), _no_change(update, None), update)


def _no_change(gradient: jax.Array, param_dtype: jnp.dtype | None) -> jax.Array:
    """An update that leaves every bit of the parameter as it is."""
    shape = jnp.shape(gradient)
    if param_dtype is not None and not jnp.issubdtype(param_dtype, jnp.inexact):
        return jnp.zeros(shape, param_dtype)  # Adding a float would round large integers.
    if jnp.result_type(gradient) == jax.dtypes.float0:  # The gradient of some integer.
        return jnp.zeros(shape, bool)
    return jnp.full_like(gradient, -0.0)  # Adding 0.0 would turn a -0.0 into 0.0.

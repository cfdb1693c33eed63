"""`norms`."""

import collections
from collections.abc import Callable, Hashable
from typing import Any

import chex
import jax
import jax.numpy as jnp

from haiku_aux._info.axes import with_own_depth_axis
from haiku_aux._info.compatible import assert_compatible
from haiku_aux._info.lookup import find_info
from haiku_aux._select.masks import map_user_function
from haiku_aux._tree.paths import Tree, by_key, map_paths


def norms(tree: Tree, aux: Tree, *, by: Callable[[Any], Hashable] | None = None) -> dict[Any, Any]:
    """The L2 norm of each layer of each parameter, in float32. It works inside `jit` and `pmap`.

    Args:
        tree: gradients, updates or parameters.
        aux: their aux.
        by: a function from an aux value to a label, such as `lambda info: info.role`.

    Returns:
        A tree like `aux`, in which a stacked parameter has an array of its stack's shape. With
        `by`, a dict with the norm of each label's group.

    >>> aux = hka.describe(hk.transform(lambda x: hk.Linear(4)(x)), jnp.ones(4))
    >>> ones = jax.tree.map(lambda info: jnp.ones(info.shape), aux)
    >>> jax.tree.map(float, hka.norms(ones, aux, by=lambda info: info.role))
    {'bias': 2.0, 'weight': 4.0}
    """
    assert_compatible(tree, aux, dtypes=False)
    if not (by is None or callable(by)):
        raise TypeError(f"`by` must be a function, such as `lambda info: info.role`, not {by!r}.")
    squares = map_paths(_squares_by_layer, aux, tree)
    if by is None:
        return map_paths(lambda _, total: jnp.sqrt(total), squares)
    groups = collections.defaultdict(list)
    for (module, name), label in by_key(map_user_function(by, aux)).items():
        groups[label].append(squares[module][name].sum())
    return {label: jnp.sqrt(jnp.stack(totals).sum()) for label, totals in groups.items()}


def _squares_by_layer(path: str, aux_value: object, value: chex.ArrayTree) -> jax.Array:
    info = find_info(path, aux_value)
    stack_shape = with_own_depth_axis(info).stack_shape if info else ()
    total = jnp.zeros(stack_shape, jnp.float32)
    for leaf in jax.tree.leaves(value):
        if jnp.result_type(leaf) != jax.dtypes.float0:  # The gradient of an integer is zero.
            sizes = jnp.astype(jnp.abs(leaf) if jnp.iscomplexobj(leaf) else leaf, jnp.float32)
            total += jnp.square(sizes).sum(tuple(range(len(stack_shape), sizes.ndim)))
    return total

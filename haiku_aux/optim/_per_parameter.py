"""`per_parameter`."""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from optax import GradientTransformationExtraArgs as Transformation

from haiku_aux._info.lookup import find_info
from haiku_aux._select.masks import map_user_function
from haiku_aux._tree.paths import Tree, map_paths
from haiku_aux.optim._guard import as_transformation, guarded, map_present
from haiku_aux.optim._optax_internals import is_params_placeholder


def per_parameter(aux: Tree, rule: Callable[[Any], optax.GradientTransformation]) -> Transformation:
    """Gives each parameter the transformation `rule(its aux)`, run on that parameter alone.

    Each layer of a stacked parameter is a parameter of its own, with its own random numbers.
    Whatever must see all the gradients at once, such as `clip_by_global_norm`, goes before this in
    an `optax.chain`.

    >>> tx = hka.optim.per_parameter({"m": {"a": 0.5, "b": 2.0}}, lambda rate: optax.sgd(rate))
    >>> ones = {"m": {"a": jnp.ones(()), "b": jnp.ones(())}}
    >>> jax.tree.map(float, tx.update(ones, tx.init(ones))[0])
    {'m': {'a': -0.5, 'b': -2.0}}
    """

    def for_whole_array(path: str, value: object, given: object) -> Transformation:
        tx = as_transformation(given, f"The rule's result for {path!r}")
        info = find_info(path, value)
        for size in reversed(info.stack_shape if info else ()):
            tx = _over_layers(tx, size)
        return _with_own_keys(tx, path)

    txs = map_paths(for_whole_array, aux, map_user_function(rule, aux))

    def init(params: Tree) -> optax.OptState:
        if is_params_placeholder(params):
            raise TypeError(
                "`optax.tree_map_params` cannot see into `per_parameter`, whose state is "
                "{module: {name: state}}. To shard it, use `hka.distributed.optimizer_shardings`."
            )
        return map_present(lambda param, tx: tx.init(param), params, txs)

    def update(
        updates: Tree, state: Tree, params: Tree | None = None, **extra: object
    ) -> tuple[Tree, optax.OptState]:
        def update_one(
            update: chex.Array, tx: Transformation, state: optax.OptState, param: object = None
        ) -> object:
            return tx.update(update, state, param, **extra)

        given = [state] if params is None else [state, params]
        pairs = map_present(update_one, updates, txs, *given)
        return map_present(lambda pair: pair[0], pairs), map_present(lambda pair: pair[1], pairs)

    return guarded(aux, Transformation(init, update))


def _over_layers(tx: Transformation, layers: int) -> Transformation:
    """Runs `tx` on each slice along the first axis."""

    def init_layer(param: chex.Array, index: chex.Array) -> optax.OptState:
        return _fold_into_keys(tx.init(param), index)

    def init(param: chex.Array) -> optax.OptState:
        return jax.vmap(init_layer)(param, jnp.arange(layers))

    def one_for_each_layer(leaf: chex.Array) -> chex.Array:
        # `optax.tree.set` puts a single number where there was one for each layer.
        return leaf if jnp.ndim(leaf) else jnp.broadcast_to(leaf, (layers,))

    def update(
        update: chex.Array, state: optax.OptState, param: chex.Array | None = None, **extra: object
    ) -> tuple[chex.Array, optax.OptState]:
        state = jax.tree.map(one_for_each_layer, state)
        return jax.vmap(functools.partial(tx.update, **extra))(update, state, param)

    return Transformation(init, update)


def _with_own_keys(tx: Transformation, path: str) -> Transformation:
    """A rule gives every parameter the same seed, and so would give them the same noise."""
    seed = zlib.crc32(path.encode(errors="replace"))

    def init(param: chex.Array) -> optax.OptState:
        return _fold_into_keys(tx.init(param), seed)

    return Transformation(init, tx.update)


def _fold_into_keys(state: optax.OptState, number: chex.Numeric) -> optax.OptState:
    """The state, with `number` folded into each PRNG key in it."""

    def fold_into_array(keys: jax.Array) -> jax.Array:
        return jnp.vectorize(lambda key: jax.random.fold_in(key, number))(keys)

    def fold(leaf: Any) -> object:
        dtype = getattr(leaf, "dtype", None)
        if dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
            return fold_into_array(leaf)
        is_old_style_key = dtype == jnp.uint32 and leaf.shape[-1:] == (2,)
        if is_old_style_key:
            return jax.random.key_data(fold_into_array(jax.random.wrap_key_data(leaf)))
        return leaf

    return jax.tree.map(fold, state)

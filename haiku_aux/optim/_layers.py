"""Runs a transformation on each layer of a parameter by itself."""

import functools
from types import ModuleType
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from optax import GradientTransformationExtraArgs as Transformation

from haiku_aux._tree.paths import seed_for


class LayerRule(NamedTuple):
    """The transformation for one layer of a parameter, and the axes that hold its layers."""

    tx: Transformation
    stack_shape: tuple[int, ...]


def for_whole_array(path: str, rule: LayerRule) -> Transformation:
    """The transformation for all the layers, each with its own random numbers."""
    return _with_own_keys(over_layers(rule.tx, rule.stack_shape), path)


def over_layers(tx: Transformation, stack_shape: tuple[int, ...]) -> Transformation:
    """Runs `tx` on each slice along these leading axes."""
    for size in reversed(stack_shape):
        tx = _over_first_axis(tx, size)
    return tx


def with_stack_axes(state: optax.OptState, stack_shape: tuple[int, ...], xp: ModuleType) -> Any:
    """The state with a value for each layer, where `optax.tree.set` has put a single number."""
    return jax.tree.map(lambda x: x if xp.ndim(x) else xp.broadcast_to(x, stack_shape), state)


def _over_first_axis(tx: Transformation, layers: int) -> Transformation:
    def init_layer(param: chex.Array, index: chex.Array) -> optax.OptState:
        return _fold_into_keys(tx.init(param), index)

    def init(param: chex.Array) -> optax.OptState:
        return jax.vmap(init_layer)(param, jnp.arange(layers))

    def update(
        update: chex.Array, state: optax.OptState, param: chex.Array | None = None, **extra: object
    ) -> tuple[chex.Array, optax.OptState]:
        state = with_stack_axes(state, (layers,), jnp)
        return jax.vmap(functools.partial(tx.update, **extra))(update, state, param)

    return Transformation(init, update)


def _with_own_keys(tx: Transformation, path: str) -> Transformation:
    """A rule gives every parameter the same seed, and so would give them the same noise."""
    seed = seed_for(path)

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

"""`per_parameter`."""

from collections.abc import Callable, Hashable
from typing import Any

import chex
import optax
from optax import GradientTransformationExtraArgs as Transformation

from haiku_aux._info.lookup import find_info
from haiku_aux._select.masks import map_user_function
from haiku_aux._tree.paths import Tree, TreeOf, map_paths
from haiku_aux.optim._divided import divided
from haiku_aux.optim._guard import (
    as_transformation,
    guarded,
    map_present,
    refuse_params_placeholder,
)
from haiku_aux.optim._layers import LayerRule, for_whole_array


def per_parameter(
    aux: Tree, rule: Callable[[Any], optax.GradientTransformation], *, axis_name: Hashable = None
) -> Transformation:
    """Gives each parameter the transformation `rule(its aux)`, run on that parameter alone.

    Each layer of a stacked parameter is a parameter of its own, with its own random numbers.
    Whatever must see all the gradients at once, such as `clip_by_global_norm`, goes before this in
    an `optax.chain`.

    With the `axis_name` of a `pmap` or `shard_map`, each device updates a share of the parameters
    and holds only their state. The gradients must already be averaged, and the updates come back
    whole. Move the state with `hka.distributed.replicate` and `unreplicate`.

    >>> tx = hka.optim.per_parameter({"m": {"a": 0.5, "b": 2.0}}, lambda rate: optax.sgd(rate))
    >>> ones = {"m": {"a": jnp.ones(()), "b": jnp.ones(())}}
    >>> jax.tree.map(float, tx.update(ones, tx.init(ones))[0])
    {'m': {'a': -0.5, 'b': -2.0}}
    """

    def layer_rule(path: str, value: object, given: object) -> LayerRule:
        info = find_info(path, value)
        tx = as_transformation(given, f"The rule's result for {path!r}")
        return LayerRule(tx, info.stack_shape if info else ())

    return by_layer_rules(aux, map_paths(layer_rule, aux, map_user_function(rule, aux)), axis_name)


def by_layer_rules(aux: Tree, rules: TreeOf[LayerRule], axis_name: Hashable) -> Transformation:
    """`per_parameter`, with the rules as a tree."""
    txs = map_paths(for_whole_array, rules)

    def init(params: Tree) -> optax.OptState:
        refuse_params_placeholder(params)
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

    if axis_name is None:
        return guarded(aux, Transformation(init, update))
    return guarded(aux, divided(rules, init, axis_name))

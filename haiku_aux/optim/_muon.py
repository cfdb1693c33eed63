"""Optax's Muon, told which parameters are hidden matrices and how they lie."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax import GradientTransformationExtraArgs as Transformation
from optax.contrib import MuonDimensionNumbers

from haiku_aux._info.axes import matrix_view, slice_along_leading_axes
from haiku_aux._info.lookup import require_infos, shapes_and_dtypes
from haiku_aux._info.record import Info
from haiku_aux._select.masks import selected_paths
from haiku_aux._select.selectors import Selector, where
from haiku_aux._tree.paths import Tree, TreeOf, map_paths
from haiku_aux.optim._guard import guarded, map_present
from haiku_aux.optim._layers import LayerRule
from haiku_aux.optim._optax_internals import takes_options_of
from haiku_aux.optim._per_parameter import by_layer_rules


@takes_options_of(optax.contrib.muon, except_for=("muon_weight_dimension_numbers",))
def muon(
    aux: Tree,
    learning_rate: optax.ScalarOrSchedule,
    *,
    readout: Selector | None,
    axis_name: Hashable = None,
    **options: Any,
) -> Transformation:
    """Muon on hidden matrices, convolution kernels and each layer of a stack; AdamW on the rest.

    Args:
        aux: a tree of `Info`.
        learning_rate: for both, unless `adam_learning_rate` is given.
        readout: selects the output layer, and any other weight that should get AdamW. Pass None
            if there is none, as when the embedding is tied.
        axis_name: divides the work and the state among devices, as in `per_parameter`.
        **options: those of `optax.contrib.muon`. A `weight_decay_mask` holds for AdamW too.

    >>> aux = hka.describe(hk.transform(lambda x: hk.nets.MLP([8, 2])(x)), jnp.ones(4))
    >>> tx = hka.optim.muon(aux, 0.02, readout=hka.where(path="*linear_1/*"))
    """
    infos = require_infos(aux, "muon")
    readouts = selected_paths(aux, readout)
    # The role of a readout may stay unknown, so the selector is not asked about those.
    others = {
        module: {name: info for name, info in bundle.items() if f"{module}/{name}" not in readouts}
        for module, bundle in infos.items()
    }
    hidden = selected_paths(others, where(role="weight").optional())

    def dimension_numbers(path: str, info: Info) -> MuonDimensionNumbers | None:
        if path not in hidden:
            return None
        view = matrix_view(info, "Muon")
        if view.separate_axes and options.get("adaptive"):
            raise ValueError(
                f"`adaptive=True` would mix the layers of {path!r}. Leave it out, or build Muon "
                "for each layer with `per_parameter`."
            )
        return MuonDimensionNumbers(view.fan_in_axes, view.fan_out_axes)

    numbers = map_paths(dimension_numbers, infos)
    if axis_name is not None:
        return by_layer_rules(aux, _layer_rules(infos, numbers, learning_rate, options), axis_name)
    tx = optax.contrib.muon(
        learning_rate,
        muon_weight_dimension_numbers=lambda tree: map_present(lambda _, own: own, tree, numbers),
        **options,
    )
    return guarded(aux, _decaying_only(tx, options.get("weight_decay_mask")))


def _layer_rules(
    infos: TreeOf[Info],
    numbers: Tree,
    learning_rate: optax.ScalarOrSchedule,
    options: dict[str, Any],
) -> TreeOf[LayerRule]:
    """The same optimizer, built for each matrix alone."""
    shapes = shapes_and_dtypes(infos)
    decay_mask = options.get("weight_decay_mask")
    decay_mask = decay_mask(shapes) if callable(decay_mask) else decay_mask
    decays = jax.tree.broadcast(True if decay_mask is None else decay_mask, shapes)

    @functools.cache  # Like matrices share a transformation, so that it is traced once.
    def transformation(numbers: MuonDimensionNumbers | None, decays: bool) -> Transformation:
        tx = optax.contrib.muon(
            learning_rate,
            muon_weight_dimension_numbers=lambda _: numbers,
            **options | {"weight_decay_mask": None},
        )
        return _decaying_only(tx, decays)

    def rule(path: str, info: Info, own: MuonDimensionNumbers | None, decays: bool) -> LayerRule:
        if own is None:
            return LayerRule(transformation(None, bool(decays)), info.stack_shape)
        stack_rank = min(info.fan_in_axes + info.fan_out_axes)  # This takes in dense experts too.
        layer = slice_along_leading_axes(info, stack_rank)
        own = MuonDimensionNumbers(layer.fan_in_axes, layer.fan_out_axes)
        return LayerRule(transformation(own, bool(decays)), info.shape[:stack_rank])

    return map_paths(rule, infos, numbers, decays)


def _decaying_only(tx: optax.GradientTransformation, decay_mask: Any) -> Transformation:
    """Optax gives its AdamW half no mask. It reads params only to decay them, so we hide those."""
    tx = optax.with_extra_args_support(tx)
    if decay_mask is None:
        return tx

    def hide_unless(decays: bool, subtree: optax.Params) -> optax.Params:
        return subtree if decays else jax.tree.map(jnp.zeros_like, subtree)

    def update(
        updates: Tree, state: optax.OptState, params: Tree | None = None, **extra: object
    ) -> tuple[Tree, optax.OptState]:
        if params is not None:
            decays = decay_mask(params) if callable(decay_mask) else decay_mask
            params = jax.tree.map(hide_unless, decays, params)
        return tx.update(updates, state, params, **extra)

    return Transformation(tx.init, update)

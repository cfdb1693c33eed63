"""Optax's optimizers, with muP's learning rate for each parameter."""

from collections.abc import Callable
from typing import Any

import chex
import optax
from optax import GradientTransformationExtraArgs as Transformation

from haiku_aux._tree.paths import Tree, map_paths
from haiku_aux.mup._growth import Growth, by_growth, require_mup_infos
from haiku_aux.optim._optax_internals import takes_options_of
from haiku_aux.optim._scale_by import scale_by_tree


def _scale_by_growth(aux: Tree, factor: Callable[[Growth], float]) -> Transformation:
    return scale_by_tree(aux, map_paths(lambda _, i: by_growth(i, factor), require_mup_infos(aux)))


def _adam_factor(growth: Growth) -> float:
    return 1 / growth.fan_in if growth.is_hidden else 1.0


def _sgd_factor(growth: Growth) -> float:
    return growth.fan_out / growth.fan_in if growth.is_hidden else growth.fan_in * growth.fan_out


@takes_options_of(optax.adam)
def adam(aux: Tree, learning_rate: optax.ScalarOrSchedule, **options: Any) -> Transformation:
    """`optax.adam`, with the rate over `mup_in` where both fans grow."""
    return optax.chain(optax.adam(learning_rate, **options), _scale_by_growth(aux, _adam_factor))


@takes_options_of(optax.scale_by_adam)
def adamw(
    aux: Tree,
    learning_rate: optax.ScalarOrSchedule,
    *,
    weight_decay: chex.Numeric = 1e-4,
    mask: chex.ArrayTree | None = None,
    **options: Any,
) -> Transformation:
    """`optax.adamw` with the rates of `mup.adam`. Decay shrinks by the same share at any width."""
    return optax.chain(
        optax.scale_by_adam(**options),
        _scale_by_growth(aux, _adam_factor),
        optax.add_decayed_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )


@takes_options_of(optax.sgd)
def sgd(aux: Tree, learning_rate: optax.ScalarOrSchedule, **options: Any) -> Transformation:
    """`optax.sgd`, with the rate times the growth where one fan grows, or `mup_out / mup_in`."""
    return optax.chain(optax.sgd(learning_rate, **options), _scale_by_growth(aux, _sgd_factor))

"""Optax's optimizers, with muP's learning rate for each parameter."""

from collections.abc import Callable
from typing import Any

import optax
from optax import GradientTransformationExtraArgs as Transformation

from haiku_aux._core.errors import listing
from haiku_aux._core.tree import Tree
from haiku_aux._info.record import infos
from haiku_aux.mup._growth import Growth
from haiku_aux.optim import scale_by


def _by_growth(aux: Tree, factor: Callable[[Growth], float]) -> Transformation:
    if plain := [info.path for info in infos(aux, "muP") if "mup_in" not in info.tags]:
        raise ValueError(
            f"There are no muP multipliers for {listing(plain)}. Take the aux from the model that "
            "`hka.mup.wrap` returns, at the base width too."
        )
    return scale_by(aux, lambda info: factor(Growth(info.tags["mup_in"], info.tags["mup_out"])))


def _adam_factor(grown: Growth) -> float:
    return 1 / grown.fan_in if grown.hidden else 1.0


def _sgd_factor(grown: Growth) -> float:
    return grown.fan_out / grown.fan_in if grown.hidden else grown.fan_in * grown.fan_out


def adam(aux: Tree, learning_rate: optax.ScalarOrSchedule, **options: Any) -> Transformation:
    """`optax.adam`, with the rate over `mup_in` where both fans grow."""
    return optax.chain(optax.adam(learning_rate, **options), _by_growth(aux, _adam_factor))


def adamw(
    aux: Tree,
    learning_rate: optax.ScalarOrSchedule,
    *,
    weight_decay: float = 1e-4,
    mask: Any = None,
    **options: Any,
) -> Transformation:
    """`optax.adamw` with the rates of `mup.adam`. Decay shrinks by the same share at any width."""
    return optax.chain(
        optax.scale_by_adam(**options),
        _by_growth(aux, _adam_factor),
        optax.add_decayed_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )


def sgd(aux: Tree, learning_rate: optax.ScalarOrSchedule, **options: Any) -> Transformation:
    """`optax.sgd`, with the rate times the growth where one fan grows, or `mup_out / mup_in`."""
    return optax.chain(optax.sgd(learning_rate, **options), _by_growth(aux, _sgd_factor))

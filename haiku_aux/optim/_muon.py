"""Optax's Muon, told which parameters are hidden matrices and how they lie."""

from typing import Any

import optax

from haiku_aux._core.errors import listing
from haiku_aux._core.tree import Tree, items, map_paths
from haiku_aux._info.record import Info, infos
from haiku_aux._info.select import Predicate, mask, select, where
from haiku_aux.optim._guard import guarded, map_present


def muon(
    aux: Tree, learning_rate: optax.ScalarOrSchedule, *, readout: Predicate | None, **options: Any
) -> optax.GradientTransformationExtraArgs:
    """Muon on hidden matrices, convolution kernels and each layer of a stack; AdamW on the rest.

    Args:
        aux: a tree of `Info`.
        learning_rate: for both, unless `adam_learning_rate` is given.
        readout: selects the output layer, and any other weight that should get AdamW. Pass None
            if there is none, as when the embedding is tied.
        **options: for `optax.contrib.muon`.

    >>> aux = hka.describe(hk.transform(lambda x: hk.nets.MLP([8, 2])(x)), jnp.ones(4))
    >>> tx = hka.optim.muon(aux, 0.02, readout=hka.where(path="*linear_1/*"))
    """
    infos(aux, "muon")
    hidden = where(role="weight")
    if readout is not None:
        select(aux, readout)
        hidden &= ~(where() & readout)

    def axes(path: str, info: Info, chosen: bool) -> optax.contrib.MuonDimensionNumbers | None:
        if chosen and not (info.fan_in_axes and info.fan_out_axes):
            raise ValueError(
                f"Muon needs the fan axes of {path!r}. Give `fan_in_axes` and `fan_out_axes` "
                "with `hka.retag`, or add it to `readout`, which gets AdamW."
            )
        if not chosen:
            return None
        return optax.contrib.MuonDimensionNumbers(info.fan_in_axes, info.fan_out_axes)

    chosen = mask(aux, hidden)
    stacked = [
        p for (p, info), (_, yes) in zip(items(aux), items(chosen)) if yes and info.stack_shape
    ]
    if stacked and options.get("adaptive"):
        raise ValueError(
            f"`adaptive=True` would mix the layers of {listing(stacked)}. Leave it out, or build "
            "Muon for each layer with `per_parameter`."
        )
    numbers = map_paths(axes, aux, chosen)
    tx = optax.contrib.muon(
        learning_rate,
        muon_weight_dimension_numbers=lambda tree: map_present(lambda _, n: n, tree, numbers),
        **options,
    )
    return guarded(aux, optax.with_extra_args_support(tx))

"""Layer-wise decay of the learning rate."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import optax

from haiku_aux._core.errors import blame, listing, suggestion
from haiku_aux._core.tree import Tree
from haiku_aux._info.record import Info, class_name, infos
from haiku_aux._info.select import select, where
from haiku_aux.optim._transforms import scale_by


def layerwise_decay(
    aux: Tree,
    rate: float,
    *,
    blocks: type | tuple[type, ...] | None = None,
    depth: str | Callable[[Info], Any] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Scales the last layer's updates by 1, and each earlier layer's by `rate` times the next.

    Chain it after the optimizer. By default each module is a layer, in creation order, and each
    slice of a stack has its own depth.

    Args:
        aux: a tree of `Info`.
        rate: the factor from one layer to the one before it.
        blocks: module classes; all that lies within one such module is one layer.
        depth: a tag's name, or a function of `Info`, that gives a number to sort layers by.
            Equal numbers make one layer. An array of the stack's shape places each slice.

    >>> aux = hka.describe(hk.transform(lambda x: hk.nets.MLP([1, 1])(x)), jnp.ones(1))
    >>> tx = hka.optim.layerwise_decay(aux, 0.5)
    >>> ones = jax.tree.map(lambda info: jnp.ones(info.shape), aux)
    >>> [layer["w"].item() for layer in tx.update(ones, tx.init(ones))[0].values()]
    [0.5, 1.0]
    """
    records = infos(aux, "layerwise_decay")
    if isinstance(rate, numbers.Real) and not 0 < rate <= 1:
        raise ValueError(f"`rate` must be above 0 and at most 1, such as 0.8; got {rate}.")
    if blocks is not None and depth is not None:
        raise ValueError("Give `blocks` or `depth`, not both: each decides what a layer is.")
    if depth is None:
        if blocks is not None:
            select(aux, where(within=blocks))
        keys = _by_creation(records, blocks)
    else:
        keys = _by_rule(records, _tag_reader(records, depth) if isinstance(depth, str) else depth)

    places = _places(records, keys)
    layers = sorted({place for each in places.values() for place in each}, reverse=True)
    from_last = {place: index for index, place in enumerate(layers)}
    return scale_by(
        aux,
        lambda info: rate ** np.reshape([from_last[p] for p in places[info]], info.stack_shape),
    )


def _by_creation(records: list[Info], blocks: Any) -> list[Any]:
    """For each parameter, the order of the first one in its layer."""
    classes = set(
        map(class_name, blocks if isinstance(blocks, tuple | list) else [blocks] if blocks else [])
    )
    starts: dict[Any, int] = {}
    keys, last = [], None
    for info in records:
        modules = (module for module in (*info.parents, info.module) if module)
        block = next((module for module in modules if classes.intersection(module.classes)), None)
        layer = (block or info.module, info.stacks)
        # A module may own both the first parameter and the last, and those are not one layer.
        if layer not in starts or not (block or layer == last or info.role == "bias"):
            starts[layer] = info.order
        keys.append(starts[layer])
        last = layer
    return keys


def _tag_reader(records: list[Info], tag: str) -> Callable[[Info], Any]:
    if missing := [info.path for info in records if tag not in info.tags]:
        known = {key for info in records for key in info.tags}
        advice = "Give them one with `hka.retag`." if tag in known else suggestion(tag, known)
        raise ValueError(f"There is no tag {tag!r} on {listing(missing)}. {advice}")
    return lambda info: info.tags[tag]


def _by_rule(records: list[Info], depth: Callable[[Info], Any]) -> list[Any]:
    keys = []
    for info in records:
        with blame(info.path):
            given = depth(info)
        key = np.asarray(given)
        if (
            key.dtype.kind not in "iuf"
            or key.shape not in ((), info.stack_shape)
            or np.isnan(key).any()
        ):
            raise ValueError(
                f"The depth of {info.path!r} is {given!r}. Give a number, or an array of the "
                f"stack's shape {info.stack_shape}."
            )
        keys.append(key if key.ndim else key.item())
    return keys


def _places(records: list[Info], keys: list[Any]) -> dict[Info, list[tuple[float, ...]]]:
    """For each slice of each parameter, a tuple that sorts as the model runs."""
    starts: dict[tuple[int, ...], float] = {}
    for info, key in zip(records, keys):
        for count in range(1, len(info.stacks) + 1):
            stack = info.stacks[:count]
            starts[stack] = min(starts.get(stack, np.inf), np.min(key))

    def place(info: Info, key: Any, index: tuple[int, ...]) -> tuple[float, ...]:
        if isinstance(key, np.ndarray):
            return (key[index],)
        steps = [(starts[info.stacks[: axis + 1]], i) for axis, i in enumerate(index)]
        return (*[number for step in steps for number in step], key)

    return {
        info: [place(info, key, index) for index in np.ndindex(info.stack_shape)]
        for info, key in zip(records, keys)
    }

"""Layer-wise decay of the learning rate.

Each slice of each parameter gets a position: a tuple that sorts in the order in which the model
runs. Slices with equal positions make one layer.
"""

import numbers
from collections.abc import Callable
from typing import Any

import chex
import numpy as np
from optax import GradientTransformationExtraArgs as Transformation

from haiku_aux._errors import listing, suggestion
from haiku_aux._info.axes import indices_in_whole_stack, with_own_depth_axis
from haiku_aux._info.lookup import require_infos
from haiku_aux._info.record import Info, ModuleInfo, class_name
from haiku_aux._select.masks import map_user_function, select
from haiku_aux._select.selectors import where
from haiku_aux._tree.paths import Key, Tree, by_key
from haiku_aux.optim._scale_by import scale_by_tree

# A number by which a parameter sorts, or an array with one for each slice of its stack.
Rank = float | np.ndarray
Position = tuple[float, ...]

_DIRECTIONS = {"sequential": 1, "reversed": -1}  # The kinds of stack that are depth.


def layerwise_decay(
    aux: Tree,
    rate: chex.Numeric,
    *,
    blocks: type | tuple[type, ...] | None = None,
    depth: str | Callable[[Any], chex.Numeric] | None = None,
) -> Transformation:
    """Scales the last layer's updates by 1, and each earlier layer's by `rate` times the next.

    Chain it after the optimizer. By default each module is a layer, in creation order. The slices
    of a stack have their own depths if they run one after another, and share one if they run side
    by side, as experts do.

    Args:
        aux: a tree of `Info`.
        rate: the factor from one layer to the one before it.
        blocks: module classes; all that lies within one such module is one layer.
        depth: a tag's name, or a function of the aux value, that gives a number to sort layers
            by. Equal numbers make one layer. An array of the stack's shape places each slice.

    >>> aux = hka.describe(hk.transform(lambda x: hk.nets.MLP([1, 1])(x)), jnp.ones(1))
    >>> tx = hka.optim.layerwise_decay(aux, 0.5)
    >>> ones = jax.tree.map(lambda info: jnp.ones(info.shape), aux)
    >>> [layer["w"].item() for layer in tx.update(ones, tx.init(ones))[0].values()]
    [0.5, 1.0]
    """
    if isinstance(rate, numbers.Real) and not 0 < float(rate) <= 1:
        raise ValueError(f"`rate` must be above 0 and at most 1, such as 0.8; got {rate}.")
    if blocks is not None and depth is not None:
        raise ValueError("Give `blocks` or `depth`, not both: each decides what a layer is.")
    info_tree = require_infos(aux, "layerwise_decay")
    in_order = sorted(by_key(info_tree).items(), key=lambda item: item[1].order)
    infos = {key: with_own_depth_axis(info) for key, info in in_order}

    if depth is None:
        ranks = _ranks_by_creation(infos, _block_classes(aux, blocks))
    elif isinstance(depth, str):
        ranks = _checked_ranks(infos, _tag_values(infos, depth))
    else:
        ranks = _checked_ranks(infos, by_key(map_user_function(depth, aux)))

    positions = _positions(infos, ranks)
    last_to_first = sorted({p for slices in positions.values() for p in slices}, reverse=True)
    layers_after = {position: count for count, position in enumerate(last_to_first)}

    def factor(key: Key) -> chex.Numeric:
        info = infos[key]
        powers = np.reshape([layers_after[p] for p in positions[key]], info.stack_shape)
        if info.stack_shape:
            powers = powers.reshape(info.stack_shape + (1,) * len(info.layer_shape))
        return rate**powers

    factors = {module: {name: factor((module, name)) for name in aux[module]} for module in aux}
    return scale_by_tree(aux, factors)


def _block_classes(aux: Tree, blocks: type | tuple[type, ...] | None) -> set[str]:
    if blocks is None:
        return set()
    classes = blocks if isinstance(blocks, tuple | list) else (blocks,)
    select(aux, where(within=classes))
    return {class_name(cls) if isinstance(cls, type) else cls for cls in classes}


def _outermost_block(info: Info, block_classes: set[str]) -> ModuleInfo | None:
    for module in (*info.parents, info.module):
        if module and block_classes.intersection(module.classes):
            return module
    return None


def _sequential_stacks(info: Info) -> tuple[int, ...]:
    return tuple(stack for stack, kind in zip(info.stacks, info.stack_kinds) if kind in _DIRECTIONS)


def _ranks_by_creation(infos: dict[Key, Info], block_classes: set[str]) -> dict[Key, Rank]:
    """For each parameter, the order of the first one in its layer."""
    first_orders: dict[object, int] = {}
    ranks: dict[Key, Rank] = {}
    previous_owner = None
    for key, info in infos.items():
        block = _outermost_block(info, block_classes)
        owner = (block or info.module, _sequential_stacks(info))
        # A module may own both the first parameter and the last, and those are not one layer.
        continues_layer = bool(block) or owner == previous_owner or info.role == "bias"
        if owner not in first_orders or not continues_layer:
            first_orders[owner] = info.order
        ranks[key] = first_orders[owner]
        previous_owner = owner
    return ranks


def _tag_values(infos: dict[Key, Info], tag: str) -> dict[Key, object]:
    missing = [info.path for info in infos.values() if tag not in info.tags]
    if missing:
        known = {key for info in infos.values() for key in info.tags}
        advice = "Give them one with `hka.retag`." if tag in known else suggestion(tag, known)
        raise ValueError(f"There is no tag {tag!r} on {listing(missing)}. {advice}")
    return {key: info.tags[tag] for key, info in infos.items()}


def _checked_ranks(infos: dict[Key, Info], given: dict[Key, object]) -> dict[Key, Rank]:
    ranks: dict[Key, Rank] = {}
    for key, info in infos.items():
        rank = np.asarray(given[key])
        is_number = rank.dtype.kind in "iuf" and not np.isnan(rank).any()
        if not is_number or rank.shape not in ((), info.stack_shape):
            raise ValueError(
                f"The depth of {info.path!r} is {given[key]!r}. Give a number, or an array of the "
                f"stack's shape {info.stack_shape}."
            )
        ranks[key] = rank if rank.ndim else rank.item()
    return ranks


def _positions(infos: dict[Key, Info], ranks: dict[Key, Rank]) -> dict[Key, list[Position]]:
    """The position of each slice of each parameter.

    A stack as a whole sorts by the lowest rank in it. Within it, the layer's index comes first and
    the parameter's own rank second.
    """
    _check_stack_kinds([info for key, info in infos.items() if not np.ndim(ranks[key])])
    stack_ranks: dict[tuple[int, ...], float] = {}  # A nested stack goes by all that enclose it.
    for key, info in infos.items():
        stacks = _sequential_stacks(info)
        for count in range(1, len(stacks) + 1):
            lowest = stack_ranks.get(stacks[:count], np.inf)
            stack_ranks[stacks[:count]] = min(lowest, float(np.min(ranks[key])))

    def position(info: Info, rank: float, index: tuple[int, ...]) -> Position:
        stacks = _sequential_stacks(info)
        kinds = info.stack_kinds
        layers = [i * _DIRECTIONS[kind] for i, kind in zip(index, kinds) if kind in _DIRECTIONS]
        steps: list[float] = []
        for count, layer in enumerate(layers, 1):
            steps += [stack_ranks[stacks[:count]], layer]
        return (*steps, rank)

    def positions(info: Info, rank: Rank) -> list[Position]:
        if isinstance(rank, np.ndarray):
            return [(each,) for each in rank.flat]
        return [position(info, rank, index) for index in indices_in_whole_stack(info)]

    return {key: positions(info, ranks[key]) for key, info in infos.items()}


def _check_stack_kinds(infos: list[Info]) -> None:
    unclear = [
        info.path
        for info in infos
        if any(kind == "unknown" and n > 1 for kind, n in zip(info.stack_kinds, info.stack_shape))
    ]
    if unclear:
        raise ValueError(
            f"It is not known whether the stacked layers of {listing(unclear)} run one after "
            "another or side by side. Let `hka.infer_from_use` read that from the model, or state "
            "it with `hka.retag(aux, where, stack_kinds='sequential')` or `'parallel'`."
        )

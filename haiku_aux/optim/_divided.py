"""Has each device update its share of the parameters, and then gathers the updates."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from optax import GradientTransformationExtraArgs as Transformation

from haiku_aux._capture import jax_internals
from haiku_aux._tree.paths import Key, Tree, TreeOf, by_key, from_keys
from haiku_aux.optim._divided_state import (
    StateShare,
    WholeState,
    packing_of,
    with_plain_keys,
    with_typed_keys,
)
from haiku_aux.optim._guard import is_absent, map_present
from haiku_aux.optim._layers import LayerRule, over_layers
from haiku_aux.optim._optax_internals import is_params_placeholder
from haiku_aux.optim._packing import Buffers, Form, Packing, Param, Piece


def divided(
    rules: TreeOf[LayerRule], init_all: Callable[[Tree], Tree], axis_name: Hashable
) -> Transformation:
    """The transformation whose whole state is `init_all(params)`, divided along a named axis."""

    def init(params: Tree) -> WholeState | StateShare:
        if is_params_placeholder(params):
            return init_all(params)  # type: ignore[return-value]  # It raises.
        present = sorted(_present(params).items())
        sizes = tuple(_param(key, rules[key[0]][key[1]], value) for key, value in present)
        axis = _axis_for_init(axis_name)
        if axis is None:
            return WholeState(from_keys(_present(init_all(params))), sizes)
        return _init_share(
            lambda: WholeState(init_all(params), sizes).plain_states(jnp), sizes, axis
        )

    def update(
        updates: Tree, state: StateShare, params: Tree | None = None, **extra: object
    ) -> tuple[Tree, StateShare]:
        gradients, values = _present(updates), _present(params or {})
        _check_share(state, axis_name, set(gradients))

        def update_piece(piece: Piece, piece_state: object) -> tuple[Any, Any]:
            key = module, name = piece.param.key
            tx = over_layers(rules[module][name].tx, piece.stack_shape)
            gradient, value = piece.take_from((gradients[key], values.get(key)))
            update, new_state = tx.update(gradient, with_typed_keys(piece_state), value, **extra)
            return update, with_plain_keys(new_state)

        whole, state = _update_and_gather(update_piece, state, axis_name)
        return map_present(lambda _, new: new, updates, from_keys(whole)), state

    return Transformation(init, update)


def _present(tree: Tree) -> dict[Key, Any]:
    bundles = {module: bundle for module, bundle in tree.items() if not is_absent(bundle)}
    return {key: value for key, value in by_key(bundles).items() if not is_absent(value)}


def _param(key: Key, rule: LayerRule, value: object) -> Param:
    nbytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(value))
    return Param(key, rule.stack_shape, nbytes // math.prod(rule.stack_shape))


def _axis_size(axis_name: Hashable) -> int | None:
    try:
        return jax.lax.axis_size(axis_name)
    except NameError:
        return None


def _wrong_axis(axis_name: Hashable) -> ValueError:
    return ValueError(
        f"This optimizer divides its work along the axis {axis_name!r}, which is not in use here. "
        f"Run it under `jax.pmap(step, {axis_name!r})` or a `shard_map` with that axis, or build "
        "it without `axis_name`."
    )


def _axis_for_init(axis_name: Hashable) -> Hashable:
    """None outside any `pmap`. `jax.pmap(tx.init)` need not name its axis."""
    if _axis_size(axis_name):
        return axis_name
    axes_in_use = jax.sharding.get_abstract_mesh().manual_axes
    if axes_in_use not in ((), (jax_internals.UNNAMED_PMAP_AXIS,)):
        raise _wrong_axis(axis_name)
    return axes_in_use[0] if axes_in_use else None


def _check_share(state: object, axis_name: Hashable, keys: set[Key]) -> None:
    devices = _axis_size(axis_name)
    if devices is None:
        raise _wrong_axis(axis_name)
    if not isinstance(state, StateShare) or jnp.ndim(state.owner):
        raise ValueError(
            "This optimizer needs its device's share of the state. Divide the state with "
            "`hka.distributed.replicate`, or create it with `jax.pmap(tx.init)`. Under "
            "`shard_map`, drop the leading axis of size 1 from each leaf."
        )
    division = state.packing.division
    if len(division) != devices:
        raise ValueError(
            f"The state was divided among {len(division)} devices, but the axis {axis_name!r} has "
            f"{devices}. Use `hka.distributed.unreplicate`, and `replicate` it on these devices."
        )
    if keys != {piece.param.key for pieces in division for piece in pieces}:
        raise ValueError("The state is that of other parameters. Take it from this `tx.init`.")


def _filler(index: jax.Array) -> jax.Array:
    """A zero that `shard_map` takes to vary by device, as the results of all branches must."""
    return 0 * index


def _init_share(
    plain_states: Callable[[], dict[Key, Any]], params: tuple[Param, ...], axis: Hashable
) -> StateShare:
    packing = packing_of(params, jax.eval_shape(plain_states), jax.lax.axis_size(axis))
    index = jax.lax.axis_index(axis)

    def init_on(device: int) -> Buffers:
        states = plain_states()  # The compiler drops all but this device's pieces.
        pieces = [piece.take_from(states[piece.param.key]) for piece in packing.division[device]]
        return packing.pack(pieces, _filler(index), jnp)

    branches = [functools.partial(init_on, device) for device in range(len(packing.division))]
    return StateShare(jax.lax.switch(index, branches), index, packing)


def _update_and_gather(
    update_piece: Callable[[Piece, object], tuple[Any, Any]], state: StateShare, axis: Hashable
) -> tuple[dict[Key, Any], StateShare]:
    division = state.packing.division
    index = jax.lax.axis_index(axis)

    def work_of(device: int) -> list[tuple[Any, Any]]:
        states = state.packing.unpack(state.buffers, device)
        return list(map(update_piece, division[device], states))

    # The buffers must suit the results of all devices. With `jit`, each is still traced only once.
    work = [jax.jit(functools.partial(work_of, device)) for device in range(len(division))]
    shapes = [each.eval_shape() for each in work]

    def packing_of_result(position: int) -> Packing:
        forms = [
            tuple(Form.of(pair[position], len(p.stack_shape)) for p, pair in zip(pieces, pairs))
            for pieces, pairs in zip(division, shapes)
        ]
        return Packing(division, tuple(forms))

    update_packing, state_packing = packing_of_result(0), packing_of_result(1)
    if state_packing == state.packing:
        state_packing = state.packing  # At each step, `pmap` compares the same object at once.

    def run_on(device: int) -> tuple[Buffers, Buffers]:
        pairs = work[device]()
        return (
            update_packing.pack([update for update, _ in pairs], _filler(index), jnp),
            state_packing.pack([new_state for _, new_state in pairs], _filler(index), jnp),
        )

    def spoil() -> tuple[Buffers, Buffers]:
        """A compiled step cannot raise, so a share on the wrong device gives NaN updates."""
        nothing = _filler(index) / 0
        return update_packing.pack([], nothing, jnp), state_packing.pack([], nothing, jnp)

    branches = [functools.partial(run_on, device) for device in range(len(division))]
    branch = jnp.where(state.owner == index, index, len(branches))
    own_updates, buffers = jax.lax.switch(branch, [*branches, spoil])
    all_updates = jax.lax.all_gather(own_updates, axis, to="invarying")
    updates = {param.key: new for param, new in update_packing.join(all_updates, jnp).items()}
    return updates, StateShare(buffers, state.owner, state_packing)

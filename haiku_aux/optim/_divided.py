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
    buffers_of,
    with_plain_keys,
    with_typed_keys,
)
from haiku_aux.optim._division import Param, Piece
from haiku_aux.optim._guard import is_absent, map_present, refuse_params_placeholder
from haiku_aux.optim._layers import LayerRule, over_layers
from haiku_aux.optim._packing import plan_rounds
from haiku_aux.optim._rounds import Job, on_each_device, update_and_gather


def divided(
    rules: TreeOf[LayerRule], init_all: Callable[[Tree], Tree], axis_name: Hashable
) -> Transformation:
    """The transformation whose whole state is `init_all(params)`, divided along a named axis."""
    rule_of = by_key(rules)

    def init(params: Tree) -> WholeState | StateShare:
        refuse_params_placeholder(params)
        present = sorted(_present(params).items())
        sizes = tuple(_param(key, rule_of[key], value) for key, value in present)
        axis = _axis_for_init(axis_name)
        if axis is None:
            return WholeState(from_keys(_present(init_all(params))), sizes)
        return _init_share(lambda: WholeState(init_all(params), sizes).plain_states(jnp), axis)

    def update(
        updates: Tree, state: StateShare, params: Tree | None = None, **extra: object
    ) -> tuple[Tree, StateShare]:
        gradients, values = _present(updates), _present(params or {})
        _check_share(state, axis_name, {key: rule_of[key].stack_shape for key in gradients})
        is_in_place = state.owner == jax.lax.axis_index(axis_name)

        def spoil_if_misplaced(update: jax.Array) -> jax.Array:
            """A compiled step cannot raise, so a share on the wrong device gives NaN updates."""
            return jnp.where(is_in_place, update, jnp.nan).astype(update.dtype)

        @functools.cache
        def traced_once(tx: Transformation, stack_shape: tuple[int, ...]) -> Callable[..., Any]:
            def update_layers(old_state: Any, gradient: Any, value: Any) -> tuple[Any, Any]:
                new_update, new_state = over_layers(tx, stack_shape).update(
                    gradient, with_typed_keys(old_state), value, **extra
                )
                return jax.tree.map(spoil_if_misplaced, new_update), with_plain_keys(new_state)

            return jax.jit(update_layers)

        def job_of(piece: Piece) -> Job:
            key = piece.param.key
            function = traced_once(rule_of[key].tx, piece.stack_shape)
            return Job(function, lambda: piece.take_from((gradients[key], values.get(key))))

        whole, state = update_and_gather(job_of, state, axis_name)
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


def _check_share(
    state: object, axis_name: Hashable, stack_shapes: dict[Key, tuple[int, ...]]
) -> None:
    devices = _axis_size(axis_name)
    if devices is None:
        raise _wrong_axis(axis_name)
    if not isinstance(state, StateShare) or jnp.ndim(state.owner):
        raise ValueError(
            "This optimizer needs its device's share of the state. Divide the state with "
            "`hka.distributed.replicate`, or create it with `jax.pmap(tx.init)`. Under "
            "`shard_map`, drop the leading axis of size 1 from each leaf."
        )
    if state.devices != devices:
        raise ValueError(
            f"The state was divided among {state.devices} devices, but the axis {axis_name!r} has "
            f"{devices}. Use `hka.distributed.unreplicate`, and `replicate` it on these devices."
        )
    pieces = [piece for packing in state.rounds for own in packing.pieces for piece in own]
    if stack_shapes != {piece.param.key: piece.param.stack_shape for piece in pieces}:
        raise ValueError("The state is that of other parameters. Take it from this `tx.init`.")


def _init_share(plain_states: Callable[[], dict[Param, Any]], axis: Hashable) -> StateShare:
    devices = jax.lax.axis_size(axis)
    plain_states = jax.jit(plain_states)
    rounds = plan_rounds(jax.eval_shape(plain_states), devices)
    # In each case, the compiler drops all but that device's pieces.
    buffers = on_each_device(lambda device: buffers_of(device, plain_states(), rounds, jnp), axis)
    return StateShare(buffers, jax.lax.axis_index(axis), rounds, devices)

"""The state of a divided optimizer, in its two forms: whole, and as one device's share."""

import dataclasses
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import chex
import jax
import numpy as np

from haiku_aux._tree.paths import Tree, from_keys
from haiku_aux.optim._division import Param
from haiku_aux.optim._layers import with_stack_axes
from haiku_aux.optim._packing import Buffers, Packing, join, plan_rounds


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _KeyData:
    """PRNG keys as plain numbers, which can share a buffer."""

    data: chex.Array
    impl: Any = dataclasses.field(metadata={"static": True})


def with_plain_keys(state: chex.ArrayTree) -> Any:
    """The state with only arrays of numbers as its leaves."""

    def plain(leaf: Any) -> object:
        if not hasattr(leaf, "dtype"):
            return jax.numpy.asarray(leaf)
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return _KeyData(jax.random.key_data(leaf), jax.random.key_impl(leaf))
        return leaf

    return jax.tree.map(plain, state)


def with_typed_keys(state: chex.ArrayTree) -> Any:
    """The inverse of `with_plain_keys`."""

    def typed(node: Any) -> object:
        is_keys = isinstance(node, _KeyData)
        return jax.random.wrap_key_data(node.data, impl=node.impl) if is_keys else node

    return jax.tree.map(typed, state, is_leaf=lambda node: isinstance(node, _KeyData))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StateShare:
    """What one device holds. `owner` shows if it has reached another device than its own."""

    buffers: tuple[Buffers, ...]  # For each round.
    owner: chex.Array
    rounds: tuple[Packing, ...] = dataclasses.field(metadata={"static": True}, repr=False)
    devices: int = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WholeState:
    """The state of each parameter. It does not depend on the number of devices."""

    states: Tree
    params: tuple[Param, ...] = dataclasses.field(metadata={"static": True}, repr=False)

    def plain_states(self, xp: ModuleType) -> dict[Param, Any]:
        """The states as they are packed."""

        def plain(param: Param) -> Any:
            module, name = param.key
            state = jax.tree.map(xp.asarray, with_plain_keys(self.states[module][name]))
            return with_stack_axes(state, param.stack_shape, xp)

        return {param: plain(param) for param in self.params}

    def shares(self, owners: Sequence[int], devices: int) -> list[StateShare]:
        """The shares of some of so many devices, on the host."""
        states = self.plain_states(np)
        rounds = plan_rounds(states, devices)
        return [
            StateShare(buffers_of(owner, states, rounds, np), np.int32(owner), rounds, devices)
            for owner in owners
        ]


def buffers_of(
    device: int, states: dict[Param, Any], rounds: Sequence[Packing], xp: ModuleType
) -> tuple[Buffers, ...]:
    """One device's share of these states."""
    return tuple(
        packing.pack([piece.take_from(states[piece.param]) for piece in packing.pieces[device]], xp)
        for packing in rounds
    )


def whole_state(shares: StateShare) -> WholeState:
    """The inverse of `WholeState.shares`, from NumPy arrays with a row for each device."""
    devices = shares.devices
    if not np.array_equal(shares.owner, np.arange(devices)):
        raise ValueError(
            f"This optimizer's state was divided among {devices} devices, but here are the shares "
            f"{shares.owner}. Move it only with `hka.distributed.unreplicate` and `replicate`."
        )
    states = join(shares.rounds, shares.buffers, np)
    by_key = {param.key: with_typed_keys(states[param]) for param in sorted(states)}
    return WholeState(from_keys(by_key), tuple(sorted(states)))

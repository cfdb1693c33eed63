"""The state of a divided optimizer, in its two forms: whole, and as one device's share."""

import dataclasses
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import chex
import jax
import numpy as np

from haiku_aux._tree.paths import Key, Tree, from_keys
from haiku_aux.optim._packing import Buffers, Form, Packing, Param, divide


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

    buffers: Buffers
    owner: chex.Array
    packing: Packing = dataclasses.field(metadata={"static": True}, repr=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WholeState:
    """The state of each parameter. It does not depend on the number of devices."""

    states: Tree
    params: tuple[Param, ...] = dataclasses.field(metadata={"static": True}, repr=False)

    def plain_states(self, xp: ModuleType) -> dict[Key, Any]:
        """The states as they are packed."""

        def for_each_layer(param: Param) -> Any:
            def array(leaf: Any) -> Any:
                # `optax.tree.set` puts a single number where there was one for each layer.
                leaf = xp.asarray(leaf)
                return leaf if leaf.ndim else xp.broadcast_to(leaf, param.stack_shape)

            module, name = param.key
            return jax.tree.map(array, with_plain_keys(self.states[module][name]))

        return {param.key: for_each_layer(param) for param in self.params}

    def shares(self, owners: Sequence[int], devices: int) -> list[StateShare]:
        """The shares of some of so many devices, on the host."""
        states = self.plain_states(np)
        packing = packing_of(self.params, states, devices)

        def share(owner: int) -> StateShare:
            pieces = [piece.take_from(states[piece.param.key]) for piece in packing.division[owner]]
            return StateShare(packing.pack(pieces, 0, np), np.int32(owner), packing)

        return [share(owner) for owner in owners]


def packing_of(params: Sequence[Param], states: dict[Key, Any], devices: int) -> Packing:
    """How these states are divided among so many devices."""
    forms = {param.key: Form.of(states[param.key], len(param.stack_shape)) for param in params}
    division = divide(params, forms, devices)
    return Packing(division, tuple(tuple(forms[p.param.key] for p in own) for own in division))


def whole_state(shares: StateShare) -> WholeState:
    """The inverse of `WholeState.shares`, from NumPy arrays with a row for each device."""
    devices = len(shares.packing.division)
    if not np.array_equal(shares.owner, np.arange(devices)):
        raise ValueError(
            f"This optimizer's state was divided among {devices} devices, but here are the shares "
            f"{shares.owner}. Move it only with `hka.distributed.unreplicate` and `replicate`."
        )
    states = shares.packing.join(shares.buffers, np)
    by_key = {param.key: with_typed_keys(states[param]) for param in sorted(states)}
    return WholeState(from_keys(by_key), tuple(sorted(states)))

"""Adds and removes the device axis that `pmap` expects."""

from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import KeyPath, keystr

from haiku_aux._tree.static import is_array
from haiku_aux.optim._divided_state import StateShare, WholeState, whole_state


def replicate(tree: chex.ArrayTree, devices: Sequence[chex.Device] | None = None) -> Any:
    """One copy of each leaf on each device, along a new first axis, as `pmap` takes it.

    `devices` defaults to all of this process's devices. Pass aux as `hka.pack(aux)`. The state
    of an optimizer with an `axis_name` is not copied, but divided.

    >>> hka.distributed.replicate({"w": jnp.ones(3)}, jax.local_devices()[:2])["w"].shape
    (2, 3)
    """
    devices = jax.local_devices() if devices is None else list(devices)
    sharding = NamedSharding(Mesh(np.array(devices), "copies"), PartitionSpec("copies"))

    def on_devices(rows: list[chex.Array]) -> jax.Array:
        # Real copies, so that a step that donates its arguments cannot take the original with it.
        shards = jax.device_put(rows, devices, may_alias=False)
        shape = (len(devices), *rows[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    def place(path: KeyPath, node: Any) -> object:
        if isinstance(node, WholeState):
            first = jax.process_index() * len(devices)
            owners = range(first, first + len(devices))
            shares = node.shares(owners, jax.process_count() * len(devices))
            return jax.tree.map(lambda *own: on_devices([leaf[None] for leaf in own]), *shares)
        if isinstance(node, StateShare):
            raise ValueError(
                f"The optimizer's state at {keystr(path) or 'the top'} is divided already. Get all "
                "of it with `hka.distributed.unreplicate`: `x[0]` keeps only one device's share."
            )
        if not (is_array(node) or isinstance(node, int | float | complex | np.generic)):
            raise TypeError(
                f"Cannot replicate the {type(node).__name__} at {keystr(path)}. "
                "If it is aux, pass `hka.pack(aux)`."
            )
        return on_devices([jnp.asarray(node)[None]] * len(devices))

    return jax.tree.map_with_path(place, tree, is_leaf=_is_divided_state)


def _is_divided_state(node: object) -> bool:
    return isinstance(node, WholeState | StateShare)


def unreplicate(tree: chex.ArrayTree) -> Any:
    """The first copy of each leaf, read from this process's own devices.

    The state of an optimizer with an `axis_name` comes back whole, in NumPy arrays. It is gathered
    from all processes, so each of them must make this call.

    Raises:
        ValueError: for an array whose first axis does not lie across devices.

    >>> hka.distributed.unreplicate(hka.distributed.replicate({"w": jnp.ones(3)}))["w"].shape
    (3,)
    """

    def collect(path: KeyPath, node: Any) -> object:
        leaf = node.owner if isinstance(node, StateShare) else node
        if not _has_device_axis(leaf):
            raise ValueError(
                f"{keystr(path) or 'The array'} has shape {np.shape(leaf)} and no device axis. "
                "`unreplicate` takes the result of `replicate` or `pmap`, once, and before "
                "`jax.device_get`."
            )
        if isinstance(node, StateShare):
            return whole_state(multihost_utils.process_allgather(node, tiled=True))
        return leaf.addressable_shards[0].data[0]

    return jax.tree.map_with_path(collect, tree, is_leaf=lambda node: isinstance(node, StateShare))


def _has_device_axis(leaf: object) -> bool:
    if not (isinstance(leaf, jax.Array) and isinstance(leaf.sharding, NamedSharding)):
        return False
    one_row_each = (1, *leaf.shape[1:])
    is_split_by_row = leaf.sharding.shard_shape(leaf.shape) == one_row_each
    return is_split_by_row and len(leaf) == len(leaf.sharding.device_set)

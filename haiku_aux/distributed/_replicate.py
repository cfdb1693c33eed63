"""Adds and removes the device axis that `pmap` expects."""

from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import KeyPath, keystr

from haiku_aux._tree.static import is_array


def replicate(tree: chex.ArrayTree, devices: Sequence[chex.Device] | None = None) -> Any:
    """One copy of each leaf on each device, along a new first axis, as `pmap` takes it.

    `devices` defaults to all of this process's devices. Pass aux as `hka.pack(aux)`.

    >>> hka.distributed.replicate({"w": jnp.ones(3)}, jax.local_devices()[:2])["w"].shape
    (2, 3)
    """
    devices = jax.local_devices() if devices is None else list(devices)
    sharding = NamedSharding(Mesh(np.array(devices), "copies"), PartitionSpec("copies"))

    def copies(path: KeyPath, leaf: chex.Numeric) -> jax.Array:
        if not (is_array(leaf) or isinstance(leaf, int | float | complex | np.generic)):
            raise TypeError(
                f"Cannot replicate the {type(leaf).__name__} at {keystr(path)}. "
                "If it is aux, pass `hka.pack(aux)`."
            )
        # Real copies, so that a step that donates its arguments cannot take the original with it.
        shard = jnp.asarray(leaf)[None]
        shards = [jax.device_put(shard, device, may_alias=False) for device in devices]
        shape = (len(devices), *np.shape(leaf))
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    return jax.tree.map_with_path(copies, tree)


def unreplicate(tree: chex.ArrayTree) -> Any:
    """The first copy of each leaf, read from this process's own devices.

    Raises:
        ValueError: for an array whose first axis does not lie across devices.

    >>> hka.distributed.unreplicate(hka.distributed.replicate({"w": jnp.ones(3)}))["w"].shape
    (3,)
    """

    def first_copy(path: KeyPath, leaf: jax.Array) -> jax.Array:
        if not _has_device_axis(leaf):
            raise ValueError(
                f"{keystr(path) or 'The array'} has shape {np.shape(leaf)} and no device axis. "
                "`unreplicate` takes the result of `replicate` or `pmap`, once, and before "
                "`jax.device_get`."
            )
        return leaf.addressable_shards[0].data[0]

    return jax.tree.map_with_path(first_copy, tree)


def _has_device_axis(leaf: object) -> bool:
    if not (isinstance(leaf, jax.Array) and isinstance(leaf.sharding, NamedSharding)):
        return False
    one_row_each = (1, *leaf.shape[1:])
    is_split_by_row = leaf.sharding.shard_shape(leaf.shape) == one_row_each
    return is_split_by_row and len(leaf) == len(leaf.sharding.device_set)

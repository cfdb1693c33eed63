"""What aux knows about placing parameters on devices. JAX does the placing."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from haiku_aux._core.errors import listing, suggestion
from haiku_aux._core.static import is_array
from haiku_aux._core.tree import NewTree, Tree, check_same_paths, map_paths
from haiku_aux._info.record import Info, infos

__all__ = ["fsdp", "optimizer_shardings", "replicate", "shardings", "unreplicate"]

MeshAxes = str | Sequence[str] | None


def replicate(tree: Any, devices: Sequence[Any] | None = None) -> Any:
    """One copy of each leaf on each device, along a new first axis, as `pmap` takes it.

    `devices` defaults to all of this process's devices. Pass aux as `hka.pack(aux)`.

    >>> hka.distributed.replicate({"w": jnp.ones(3)}, jax.local_devices()[:2])["w"].shape
    (2, 3)
    """
    devices = jax.local_devices() if devices is None else list(devices)
    sharding = NamedSharding(Mesh(np.array(devices), "copies"), PartitionSpec("copies"))

    def copies(path: Any, leaf: Any) -> jax.Array:
        if not (is_array(leaf) or isinstance(leaf, int | float | complex | np.generic)):
            raise TypeError(
                f"Cannot replicate the {type(leaf).__name__} at {jax.tree_util.keystr(path)}. "
                "If it is aux, pass `hka.pack(aux)`."
            )
        # Copies, so that a step that donates its arguments cannot take the original with it.
        shards = [jax.device_put(jnp.asarray(leaf)[None], d, may_alias=False) for d in devices]
        shape = (len(devices), *np.shape(leaf))
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    return jax.tree.map_with_path(copies, tree)


def unreplicate(tree: Any) -> Any:
    """The first copy of each leaf, read from this process's own devices.

    >>> hka.distributed.unreplicate(hka.distributed.replicate({"w": jnp.ones(3)}))["w"].shape
    (3,)
    """

    def first(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            shard = leaf.addressable_shards[0].data
            if leaf.ndim and shard.shape[0] == 1 and len(leaf) == len(leaf.sharding.device_set):
                return shard[0]
        if np.shape(leaf)[:1] == (jax.local_device_count(),):
            return leaf[0]
        raise ValueError(
            f"{jax.tree_util.keystr(path) or 'The array'} has shape {np.shape(leaf)} and no device "
            "axis. `unreplicate` takes the result of `replicate` or `pmap`, once."
        )

    return jax.tree.map_with_path(first, tree)


def _automatic(mesh: Mesh) -> Mesh:
    """Haiku's modules raise under explicit axes, which `jax.make_mesh` gives by default."""
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def _mesh_axes(mesh: Mesh, axes: MeshAxes, users: list[str]) -> tuple[str, ...]:
    names = () if axes is None else (axes,) if isinstance(axes, str) else tuple(axes)
    for name in names:
        if name not in mesh.axis_names:
            raise ValueError(
                f"The mesh has no axis {name!r} to shard {listing(users)} over. "
                + suggestion(name, mesh.axis_names)
            )
    return names


def shardings(aux: Tree, mesh: Mesh, rules: Mapping[str, MeshAxes]) -> NewTree:
    """A `NamedSharding` for each parameter, from rules `{logical axis name: mesh axis}`.

    A rule may give several mesh axes, or None. Axes with no rule are replicated.

    >>> aux = hka.describe(hk.transform(lambda x: hk.Linear(8)(x)), jnp.ones(3))
    >>> mesh = jax.sharding.Mesh(jax.devices()[:2], "model")
    >>> tuple(hka.distributed.shardings(aux, mesh, {"out": "model"})["linear"]["w"].spec)
    (None, 'model')
    """
    records, mesh = infos(aux, "shardings"), _automatic(mesh)
    targets: dict[str | None, tuple[str, ...]] = {}
    for name, axes in dict(rules).items():
        if not (users := [info.path for info in records if name in info.axes]) or name is None:
            known = {name for info in records for name in info.axes if name}
            raise ValueError(
                f"No parameter has an axis named {name!r}. {suggestion(name, known)} "
                "Name axes with `hka.tag` or `hka.retag`."
            )
        targets[name] = _mesh_axes(mesh, axes, users)

    def sharding(path: str, info: Info) -> NamedSharding:
        spec = [targets.get(name, ()) for name in info.axes]
        used = [axis for axes in spec for axis in axes]
        if twice := [axis for axis in used if used.count(axis) > 1]:
            raise ValueError(
                f"{path!r}, with axes {info.axes}, would use the mesh axis {twice[0]!r} twice. "
                "Drop a rule, or rename one of its axes with `hka.retag`."
            )
        for name, size, axes in zip(info.axes, info.shape, spec):
            if size % (parts := math.prod(mesh.shape[axis] for axis in axes)):
                raise ValueError(
                    f"The axis {name!r} of {path!r} has size {size}, which does not divide over "
                    f"the {parts} devices of {axes}. Change the size, or give that axis another "
                    "name or None with `hka.retag`."
                )
        return NamedSharding(mesh, PartitionSpec(*[axes or None for axes in spec]))

    return map_paths(sharding, aux)


def fsdp(aux: Tree, mesh: Mesh, axis: str | Sequence[str], *, min_size: int = 1024) -> NewTree:
    """Shards each parameter over a mesh axis, along its longest axis that divides evenly.

    Stack axes are never split. A parameter is replicated if no axis divides, or if one layer of it
    has fewer than `min_size` elements.

    >>> aux = hka.describe(hk.transform(lambda x: hk.Linear(64)(x)), jnp.ones(32))
    >>> mesh = jax.sharding.Mesh(jax.devices()[:2], "data")
    >>> tuple(hka.distributed.fsdp(aux, mesh, "data")["linear"]["w"].spec)
    (None, 'data')
    """
    mesh = _automatic(mesh)
    names = _mesh_axes(mesh, axis, [info.path for info in infos(aux, "fsdp")])
    parts = math.prod(mesh.shape[name] for name in names)

    def sharding(path: str, info: Info) -> NamedSharding:
        rank = len(info.shape)
        even = [a for a in range(len(info.stack_shape), rank) if info.shape[a] % parts == 0]
        if not even or math.prod(info.layer_shape) < min_size:
            return NamedSharding(mesh, PartitionSpec())
        longest = max(even, key=info.shape.__getitem__)
        return NamedSharding(
            mesh, PartitionSpec(*[names if a == longest else None for a in range(rank)])
        )

    return map_paths(sharding, aux)


def optimizer_shardings(tx: optax.GradientTransformation, aux: Tree, shardings: Tree) -> Any:
    """Shardings for the state of `tx`, in which each moment follows its parameter.

    Use it as `jax.jit(tx.init, out_shardings=...)`. Factored moments keep the sharding of the
    axes that they have, and state that belongs to no parameter is replicated.

    >>> aux = hka.describe(hk.transform(lambda x: hk.Linear(64)(x)), jnp.ones(32))
    >>> placed = hka.distributed.fsdp(aux, jax.sharding.Mesh(jax.devices()[:2], "data"), "data")
    >>> hka.distributed.optimizer_shardings(optax.adam(0.1), aux, placed)[0].mu == placed
    True
    """
    infos(aux, "optimizer_shardings")
    check_same_paths(aux=aux, shardings=shardings)
    params = map_paths(lambda _, info: jax.ShapeDtypeStruct(info.shape, info.dtype), aux)
    meshes: list[Any] = [getattr(sharding, "mesh", None) for sharding in jax.tree.leaves(shardings)]
    if not meshes or None in meshes:
        raise TypeError(
            "`shardings` must hold a NamedSharding for each parameter, as `fsdp` gives."
        )

    def sharding(path: Any, leaf: Any) -> NamedSharding:
        keys = [getattr(key, "key", None) for key in path]
        for module, name in reversed(list(itertools.pairwise(keys))):
            if name in aux.get(module, ()):
                owner, shape = shardings[module][name], aux[module][name].shape
                if leaf.shape == shape:
                    return owner
                by_column = any(getattr(key, "name", None) == "v_col" for key in path)
                return owner.update(spec=_follow(leaf.shape, shape, owner.spec, by_column))
        return NamedSharding(meshes[0], PartitionSpec())

    return jax.tree.map_with_path(sharding, jax.eval_shape(tx.init, params))


def _follow(
    shape: tuple[int, ...], owner: tuple[int, ...], spec: Any, by_column: bool
) -> PartitionSpec:
    """The spec of state that has one axis less than its parameter, or more at the front."""
    parts = [*spec, *[None] * (len(owner) - len(spec))]
    if len(shape) > len(owner) and shape[len(shape) - len(owner) :] == owner:
        return PartitionSpec(*[None] * (len(shape) - len(owner)), *parts)
    fits = [axis for axis in range(len(owner)) if owner[:axis] + owner[axis + 1 :] == shape]
    if not fits:
        return PartitionSpec()
    # Of two equal axes, Adafactor's row moment drops the last and its column moment the other.
    del parts[fits[-2:][0] if by_column else fits[-1]]
    return PartitionSpec(*parts)

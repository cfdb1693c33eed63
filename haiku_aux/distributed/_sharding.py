"""Shardings for parameters and for optimizer state, read from aux."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import optax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jax.tree_util import KeyPath

from haiku_aux._errors import listing, suggestion
from haiku_aux._info.lookup import in_creation_order, require_infos, shapes_and_dtypes
from haiku_aux._info.record import Info
from haiku_aux._tree.paths import DictTreeOf, Tree, TreeOf, check_same_paths, map_paths
from haiku_aux.optim._optax_internals import is_column_moment

AnyMesh = Mesh | AbstractMesh
MeshAxes = str | Sequence[str] | None


def _with_automatic_axes(mesh: AnyMesh) -> AnyMesh:
    """Haiku's modules raise under explicit axes, which `jax.make_mesh` gives by default."""
    return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def _mesh_axes(mesh: AnyMesh, axes: MeshAxes, users: list[str]) -> tuple[str, ...]:
    names = () if axes is None else (axes,) if isinstance(axes, str) else tuple(axes)
    for name in names:
        if name not in mesh.axis_names:
            raise ValueError(
                f"The mesh has no axis {name!r} to shard {listing(users)} over. "
                + suggestion(name, mesh.axis_names)
            )
    return names


def shardings(aux: Tree, mesh: AnyMesh, rules: Mapping[str, MeshAxes]) -> DictTreeOf[NamedSharding]:
    """A `NamedSharding` for each parameter, from rules `{logical axis name: mesh axis}`.

    A rule may give several mesh axes, or None. Axes with no rule are replicated.

    >>> aux = hka.describe(hk.transform(lambda x: hk.Linear(8)(x)), jnp.ones(3))
    >>> mesh = jax.sharding.Mesh(jax.devices()[:2], "model")
    >>> tuple(hka.distributed.shardings(aux, mesh, {"out": "model"})["linear"]["w"].spec)
    (None, 'model')
    """
    infos = require_infos(aux, "shardings")
    records = in_creation_order(infos)
    mesh = _with_automatic_axes(mesh)
    targets: dict[str | None, tuple[str, ...]] = {}
    for name, axes in dict(rules).items():
        users = [info.path for info in records if name in info.axes]
        if not users or name is None:
            known = {name for info in records for name in info.axes if name}
            raise ValueError(
                f"No parameter has an axis named {name!r}. {suggestion(name, known)} "
                "Name axes with `hka.tag` or `hka.retag`."
            )
        targets[name] = _mesh_axes(mesh, axes, users)

    def sharding(path: str, info: Info) -> NamedSharding:
        spec = [targets.get(name, ()) for name in info.axes]
        used = [axis for axes in spec for axis in axes]
        twice = [axis for axis in used if used.count(axis) > 1]
        if twice:
            raise ValueError(
                f"{path!r}, with axes {info.axes}, would use the mesh axis {twice[0]!r} twice. "
                "Drop a rule, or rename one of its axes with `hka.retag`."
            )
        for name, size, axes in zip(info.axes, info.shape, spec):
            parts = math.prod(mesh.shape[axis] for axis in axes)
            if size % parts:
                raise ValueError(
                    f"The axis {name!r} of {path!r} has size {size}, which does not divide over "
                    f"the {parts} devices of {axes}. Change the size, or give that axis another "
                    "name or None with `hka.retag`."
                )
        return NamedSharding(mesh, PartitionSpec(*[axes or None for axes in spec]))

    return map_paths(sharding, infos)


def fsdp(
    aux: Tree, mesh: AnyMesh, axis: str | Sequence[str], *, min_size: int = 1024
) -> DictTreeOf[NamedSharding]:
    """Shards each parameter over a mesh axis, along its longest axis that divides evenly.

    Stack axes are never split. A parameter is replicated if no axis divides, or if one layer of it
    has fewer than `min_size` elements.

    >>> aux = hka.describe(hk.transform(lambda x: hk.Linear(64)(x)), jnp.ones(32))
    >>> mesh = jax.sharding.Mesh(jax.devices()[:2], "data")
    >>> tuple(hka.distributed.fsdp(aux, mesh, "data")["linear"]["w"].spec)
    (None, 'data')
    """
    infos = require_infos(aux, "fsdp")
    mesh = _with_automatic_axes(mesh)
    names = _mesh_axes(mesh, axis, [info.path for info in in_creation_order(infos)])
    parts = math.prod(mesh.shape[name] for name in names)

    def sharding(path: str, info: Info) -> NamedSharding:
        layer_axes = range(len(info.stack_shape), len(info.shape))
        divisible = [axis for axis in layer_axes if info.shape[axis] % parts == 0]
        if not divisible or math.prod(info.layer_shape) < min_size:
            return NamedSharding(mesh, PartitionSpec())
        longest = max(divisible, key=lambda axis: info.shape[axis])
        spec = [names if axis == longest else None for axis in range(len(info.shape))]
        return NamedSharding(mesh, PartitionSpec(*spec))

    return map_paths(sharding, infos)


def optimizer_shardings(
    tx: optax.GradientTransformation, aux: Tree, shardings: TreeOf[NamedSharding]
) -> optax.OptState:
    """Shardings for the state of `tx`, in which each moment follows its parameter.

    Use it as `jax.jit(tx.init, out_shardings=...)`. Factored moments keep the sharding of the
    axes that they have, and state that belongs to no parameter is replicated.

    >>> aux = hka.describe(hk.transform(lambda x: hk.Linear(64)(x)), jnp.ones(32))
    >>> placed = hka.distributed.fsdp(aux, jax.sharding.Mesh(jax.devices()[:2], "data"), "data")
    >>> hka.distributed.optimizer_shardings(optax.adam(0.1), aux, placed)[0].mu == placed
    True
    """
    infos = require_infos(aux, "optimizer_shardings")
    check_same_paths(aux=aux, shardings=shardings)
    given = jax.tree.leaves(shardings)
    if not given or not all(isinstance(sharding, NamedSharding) for sharding in given):
        raise TypeError(
            "`shardings` must hold a NamedSharding for each parameter, as `fsdp` gives."
        )

    def sharding(path: KeyPath, leaf: jax.ShapeDtypeStruct) -> NamedSharding:
        keys: list[Any] = [getattr(key, "key", None) for key in path]
        for module, name in reversed(list(itertools.pairwise(keys))):
            if name in infos.get(module, ()):
                of_param, param_shape = shardings[module][name], infos[module][name].shape
                if leaf.shape == param_shape:
                    return of_param
                spec = _spec_of_moment(leaf.shape, param_shape, of_param.spec, path)
                return of_param.update(spec=spec)
        return NamedSharding(given[0].mesh, PartitionSpec())

    return jax.tree.map_with_path(sharding, jax.eval_shape(tx.init, shapes_and_dtypes(infos)))


def _spec_of_moment(
    shape: tuple[int, ...], param_shape: tuple[int, ...], param_spec: PartitionSpec, path: KeyPath
) -> PartitionSpec:
    """The spec of state that has one axis less than its parameter, or more at the front."""
    rank = len(param_shape)
    spec = [*param_spec, *[None] * (rank - len(param_spec))]
    added = len(shape) - rank
    if added > 0 and shape[added:] == param_shape:
        return PartitionSpec(*[None] * added, *spec)
    candidates = [a for a in range(rank) if param_shape[:a] + param_shape[a + 1 :] == shape]
    if not candidates:
        return PartitionSpec()
    # Of two equal axes, Adafactor's row moment drops the last and its column moment the other.
    dropped = candidates[-2:][0] if is_column_moment(path) else candidates[-1]
    del spec[dropped]
    return PartitionSpec(*spec)

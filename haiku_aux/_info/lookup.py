"""Finds the `Info` in an aux value, which is either one itself or holds one beside other data."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from haiku_aux._errors import listing
from haiku_aux._info.record import Info, replace
from haiku_aux._tree.paths import DictTreeOf, Tree, TreeOf, items, map_paths, too_deep


def _is_dataclass_instance(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _is_opened_by_hand(value: object) -> bool:
    """JAX would hide the static fields of a dataclass, and would sort the keys of a dict."""
    return type(value) is dict or _is_dataclass_instance(value)


def _fields(instance: Any) -> dict[str, object]:
    return {
        field.name: getattr(instance, field.name, None) for field in dataclasses.fields(instance)
    }


def infos_in(value: object) -> Iterator[Info]:
    """Each `Info` in an aux value."""
    if isinstance(value, Info):
        yield value
    elif _is_opened_by_hand(value):
        parts = value if type(value) is dict else _fields(value)
        for part in parts.values():
            yield from infos_in(part)
    else:
        for leaf in jax.tree.leaves(value, is_leaf=_is_opened_by_hand):
            if _is_opened_by_hand(leaf):
                yield from infos_in(leaf)


def map_infos(function: Callable[[Info], object], value: object) -> Any:
    """The aux value with `function(info)` in place of each `Info`. The rest stays as it is."""
    if isinstance(value, Info):
        return function(value)
    if not any(infos_in(value)):
        return value
    if type(value) is dict:
        return {key: map_infos(function, part) for key, part in value.items()}
    if _is_dataclass_instance(value):
        changed = copy.copy(value)
        for name, part in _fields(value).items():
            object.__setattr__(changed, name, map_infos(function, part))
        return changed
    return jax.tree.map(lambda leaf: map_infos(function, leaf), value, is_leaf=_is_opened_by_hand)


def with_info(value: object, info: Info) -> Any:
    """The aux value with this `Info` in place of its own."""
    return map_infos(lambda _: info, value)


def with_dtype(value: object, dtype: np.dtype) -> Any:
    """The aux value for a parameter that now has this dtype."""

    def recast(info: Info) -> Info:
        return info if info.dtype == dtype else replace(info, dtype=dtype)

    return map_infos(recast, value)


def find_info(path: str, value: object) -> Info | None:
    """The one `Info` in the aux value at `path`, or None if it has none."""
    if isinstance(value, Info):
        return value
    found = list(infos_in(value))
    if isinstance(value, Mapping) and not all(path.endswith(info.path) for info in found):
        raise too_deep(path)
    if len(found) > 1:
        raise TypeError(
            f"The aux of {path!r} holds {len(found)} Infos, so it is not clear which to use. "
            "Keep one, and put whatever else you need beside it."
        )
    return found[0] if found else None


def require_infos(aux: Tree, job: str) -> DictTreeOf[Info]:
    """The `Info` of each parameter, for a job that needs one everywhere."""
    found = map_paths(find_info, aux)
    missing = [
        f"{path} ({type(value).__name__})"
        for (path, value), (_, info) in zip(items(aux), items(found))
        if info is None
    ]
    if missing:
        raise TypeError(
            f"{job} needs an Info for each parameter, but got {listing(missing)}. Take the aux "
            "from `hka.describe` or `hka.wrap(model)`. To keep your own value as well, use "
            "`hka.wrap(model, lambda ctx: (hka.infer(ctx), value))`."
        )
    return found  # type: ignore[return-value]


def with_infos(aux: Tree, infos: TreeOf[Info]) -> DictTreeOf[Any]:
    """The inverse of `require_infos`: each aux value with a new `Info` in place of its own."""
    return map_paths(lambda _, value, info: with_info(value, info), aux, infos)


def in_creation_order(infos: TreeOf[Info]) -> list[Info]:
    """The records as a list."""
    return sorted((info for _, info in items(infos)), key=lambda info: info.order)


def shapes_and_dtypes(infos: TreeOf[Info]) -> DictTreeOf[jax.ShapeDtypeStruct]:
    """A stand-in for the params that these records describe."""
    return map_paths(lambda _, info: jax.ShapeDtypeStruct(info.shape, info.dtype), infos)

"""Checks and sets the fields of an `Info`, for rules, `tag` and `retag` alike."""

import operator
import pickle
from collections.abc import Mapping
from typing import Any

from haiku_aux._core.errors import suggestion
from haiku_aux._core.static import fingerprint
from haiku_aux._info.record import ROLES, Info, Tags, evolve

_FANS = ("fan_in_axes", "fan_out_axes")
_FANLESS = ("bias", "norm")


def with_fields(info: Info, fields: Mapping[str, Any], source: str) -> Info:
    """A record with these fields set. Axes are given for one layer, and are shifted here."""
    changes: dict[str, Any] = {}
    tags = {}
    for key, value in fields.items():
        if key == "role":
            changes.update(role=check_role(value, f" for {info.path!r}"), source=source)
        elif key in _FANS:
            changes[key] = _fan_axes(info, key, value)
        elif key == "axes":
            changes[key] = (None,) * len(info.stack_shape) + _axis_names(info, value)
        else:
            tags[key] = _storable(info, key, freeze(value))
    if tags:
        changes["tags"] = Tags({**info.tags, **tags})
    if changes.get("role") in _FANLESS:
        changes = {"fan_in_axes": (), "fan_out_axes": (), **changes}
    info = evolve(info, **changes)

    if info.role in _FANLESS and (info.fan_in_axes or info.fan_out_axes):
        raise ValueError(
            f"{info.path!r} is a {info.role}, which has no fan axes. Drop them, or limit them to "
            "the weight by name, as in `tag('w', ...)` or `where(name='w')`."
        )
    if set(info.fan_in_axes) & set(info.fan_out_axes):
        raise ValueError(
            f"The fan axes of {info.path!r} overlap: fan_in_axes={info.fan_in_axes} and "
            f"fan_out_axes={info.fan_out_axes}. Give both, with no axis in common."
        )
    return info


def check_role(role: Any, about: str = "") -> str:
    """The role, if it is one."""
    if not (isinstance(role, str) and role in ROLES):
        raise ValueError(f"There is no role {role!r}{about}. {suggestion(role, ROLES)}")
    return str(role)


def _fan_axes(info: Info, key: str, value: Any) -> tuple[int, ...]:
    rank = len(info.layer_shape)
    try:
        axes = list(map(operator.index, value if isinstance(value, tuple | list) else [value]))
    except TypeError:
        raise TypeError(f"{key} of {info.path!r} must be whole numbers, not {value!r}.") from None
    if not all(-rank <= axis < rank for axis in axes):
        raise ValueError(
            f"{key}={value!r} is out of range for {info.path!r}. Give axes of one layer, "
            f"whose shape is {info.layer_shape}."
        )
    shifted = sorted({axis % rank + len(info.stack_shape) for axis in axes})
    if len(shifted) < len(axes):
        raise ValueError(f"{key}={value!r} names an axis of {info.path!r} twice. Name it once.")
    return tuple(shifted)


def _axis_names(info: Info, value: Any) -> tuple[str | None, ...]:
    if not isinstance(value, tuple | list) or not all(isinstance(n, str | None) for n in value):
        raise TypeError(f"axes of {info.path!r} must be a tuple of names or None, not {value!r}.")
    if len(value) != len(info.layer_shape):
        raise ValueError(
            f"axes={value!r} has {len(value)} names, but one layer of {info.path!r} has shape "
            f"{info.layer_shape}. Give one name or None for each of those axes, or limit the "
            "names to one parameter, as in `tag('w', ...)` or `where(name='w')`."
        )
    return tuple(value)


def freeze(value: Any) -> Any:
    """The immutable twin of a list, set or dict, all the way down."""
    if type(value) in (list, tuple):
        return tuple(map(freeze, value))
    if type(value) in (set, frozenset):
        return frozenset(map(freeze, value))
    if isinstance(value, dict):
        return Tags({key: freeze(item) for key, item in value.items()})
    return value


def _storable(info: Info, key: str, value: Any) -> Any:
    def mutable(item: Any) -> bool:
        if isinstance(item, Tags | tuple):
            return any(map(mutable, item.values() if isinstance(item, Tags) else item))
        hazards: dict[int, Any] = {}
        fingerprint(item, hazards)
        return bool(hazards)

    refusal = TypeError(
        f"The tag {key!r} of {info.path!r} cannot hold this {type(value).__name__}: tags must be "
        "immutable plain data. To carry arrays, closures or objects, use `hka.attach`."
    )
    if mutable(value):
        raise refusal
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise refusal from error
    return value

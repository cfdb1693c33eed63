"""Checks and sets the fields that users give, for rules, `tag` and `retag` alike."""

import operator
from collections.abc import Mapping
from typing import Any

from haiku_aux._info.record import STACK_KINDS, Info, check_role, replace
from haiku_aux._info.tags import Tags, checked_tags

_ROLES_WITHOUT_FANS = ("bias", "norm")


def with_fields(
    info: Info, fields: Mapping[str, Any], source: str, new_tags: dict[int, Tags] | None = None
) -> Info:
    """A record with these fields set. Axes are given for one layer, and are shifted here.

    To set the same fields on many records, pass one `new_tags` for them all. It keeps the new tags
    by the id of the old ones, so that records which share their tags go on doing so.
    """
    changes: dict[str, object] = {}
    tags = {}
    for key, value in fields.items():
        if key == "role":
            changes.update(role=check_role(value, f" for {info.path!r}"), source=source)
            changes.update(ruled_out=())
        elif key in ("fan_in_axes", "fan_out_axes"):
            changes[key] = _fan_axes(info, key, value)
        elif key == "axes":
            changes[key] = (None,) * len(info.stack_shape) + _axis_names(info, value)
        elif key == "stack_kinds":
            changes[key] = _stack_kinds(info, value)
        else:
            tags[key] = value
    if tags:
        new_tags = {} if new_tags is None else new_tags
        if id(info.tags) not in new_tags:
            new_tags[id(info.tags)] = Tags({**info.tags, **checked_tags(tags, info.path)})
        changes["tags"] = new_tags[id(info.tags)]
    if changes.get("role") in _ROLES_WITHOUT_FANS:
        changes = {"fan_in_axes": (), "fan_out_axes": (), **changes}
    info = replace(info, **changes)
    _check_fans(info)
    return info


def _check_fans(info: Info) -> None:
    if info.role in _ROLES_WITHOUT_FANS and (info.fan_in_axes or info.fan_out_axes):
        raise ValueError(
            f"{info.path!r} is a {info.role}, which has no fan axes. Drop them, or limit them to "
            "the weight by name, as in `tag('w', ...)` or `where(name='w')`."
        )
    if set(info.fan_in_axes) & set(info.fan_out_axes):
        raise ValueError(
            f"The fan axes of {info.path!r} overlap: fan_in_axes={info.fan_in_axes} and "
            f"fan_out_axes={info.fan_out_axes}. Give both, with no axis in common."
        )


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
    stored_axes = sorted({axis % rank + len(info.stack_shape) for axis in axes})
    if len(stored_axes) < len(axes):
        raise ValueError(f"{key}={value!r} names an axis of {info.path!r} twice. Name it once.")
    return tuple(stored_axes)


def _axis_names(info: Info, value: object) -> tuple[str | None, ...]:
    if not isinstance(value, tuple | list) or not all(isinstance(n, str | None) for n in value):
        raise TypeError(f"axes of {info.path!r} must be a tuple of names or None, not {value!r}.")
    if len(value) != len(info.layer_shape):
        raise ValueError(
            f"axes={value!r} has {len(value)} names, but one layer of {info.path!r} has shape "
            f"{info.layer_shape}. Give one name or None for each of those axes, or limit the "
            "names to one parameter, as in `tag('w', ...)` or `where(name='w')`."
        )
    return tuple(value)


def _stack_kinds(info: Info, value: object) -> tuple[str, ...]:
    kinds = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(kinds) != len(info.stack_shape) or not all(kind in STACK_KINDS for kind in kinds):
        raise ValueError(
            f"stack_kinds={value!r} does not fit {info.path!r}, whose stack axes have the shape "
            f"{info.stack_shape}. Give 'sequential', 'reversed' or 'parallel' for each of them, "
            "with `hka.retag` after `init`."
        )
    return kinds

"""Snapshots of Python values that JAX's caches can compare safely.

Plain `==` is not enough for a cache: `1 == True`, and an object that was changed in place still
equals itself.
"""

import dataclasses
import enum
import functools
import types
from collections.abc import Hashable, Iterable
from typing import Any

import haiku as hk
import jax
import numpy as np

_ATOMS = frozenset({type(None), bool, int, str, bytes})

# The objects within a value that could change later, and arrays that JAX cannot see, by their id.
MutableParts = dict[int, object]


class StaticValue:
    """The base of our own classes that are immutable and hold no array."""

    __slots__ = ()

    def cache_key(self) -> Hashable:
        """Equal for two values only if one can stand for the other."""
        return self


class ByIdentity:
    """Compares by identity, and keeps the object alive so that its id is not reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def fingerprint(value: Any, mutable_parts: MutableParts) -> Hashable:
    """A snapshot that equals another only if the values agree in type and content throughout.

    The mutable objects that it meets are added to `mutable_parts`.
    """
    kind: type = type(value)
    if isinstance(value, StaticValue):
        return kind, value.cache_key()
    if kind in _ATOMS or isinstance(value, enum.Enum | type | types.ModuleType):
        return kind, value
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    if isinstance(value, float | complex):
        return kind, repr(value)  # NaN equals itself, and -0.0 differs from 0.0.
    if isinstance(value, tuple):
        return kind, _each(value, mutable_parts)
    if isinstance(value, frozenset):
        return kind, frozenset(_each(value, mutable_parts))
    if isinstance(value, functools.partial):
        parts = [value.func, value.args, *sorted(value.keywords.items())]
        return kind, _each(parts, mutable_parts)
    if isinstance(value, types.MethodType):
        return value.__func__, fingerprint(value.__self__, mutable_parts)
    if callable(value) and hasattr(value, "__name__"):
        return ByIdentity(value)
    if _is_frozen_dataclass(value):
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
        return kind, _each(fields, mutable_parts)
    if _is_immutable(value):
        return kind, value
    return _fingerprint_of_mutable(value, mutable_parts)


def _each(values: Iterable[object], mutable_parts: MutableParts) -> tuple[Hashable, ...]:
    return tuple(fingerprint(value, mutable_parts) for value in values)


def _fingerprint_of_mutable(value: object, mutable_parts: MutableParts) -> Hashable:
    kind: Any = type(value)
    already_seen = id(value) in mutable_parts  # The value may refer to itself.
    mutable_parts[id(value)] = value
    if already_seen or isinstance(value, (jax.Array, hk.Module)):
        return ByIdentity(value)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, list):
        return kind, _each(value, mutable_parts)
    if isinstance(value, set):
        return kind, frozenset(_each(value, mutable_parts))
    if isinstance(value, dict):
        return kind, frozenset(_each(value.items(), mutable_parts))

    attributes = attributes_of(value)
    compares_by_value = bool(attributes) and kind.__eq__ is not object.__eq__
    identity = kind if compares_by_value else ByIdentity(value)
    return identity, _each(attributes.items(), mutable_parts)


def attributes_of(value: object) -> dict[str, object]:
    """The attributes of an instance, whether they are in its `__dict__` or in slots."""
    attributes = dict(getattr(value, "__dict__", {}))
    if hasattr(value, "__slots__"):
        state = object.__getstate__(value)
        if isinstance(state, tuple):
            _, slots = state
            attributes.update(slots)
    return attributes


def _is_frozen_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and bool(value.__dataclass_params__.frozen)  # type: ignore[union-attr]


def _is_immutable(value: object) -> bool:
    """Whether this is a hashable object of some other class, with no attribute to assign to."""
    kind = type(value)
    if kind.__hash__ is None or isinstance(value, jax.Array) or dataclasses.is_dataclass(value):
        return False
    guards_its_attributes = kind.__setattr__ is not object.__setattr__
    if guards_its_attributes:
        return True
    if kind.__hash__ is object.__hash__:
        return not hasattr(value, "__dict__") and not hasattr(value, "__slots__")
    return not getattr(value, "__dict__", None)

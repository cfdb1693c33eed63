"""Parts a value into its arrays and a static rest that JAX's caches can compare safely."""

import dataclasses
import enum
import functools
import types
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import haiku as hk
import jax
import numpy as np

_ATOMS = frozenset({type(None), bool, int, str, bytes})
_LEAF = jax.tree.structure(0)  # Marks the commonest aux, a lone `Exact`, for the short way.


class Exact:
    """Base of our classes that are immutable, hold no array, and tell 1 from True themselves."""

    __slots__ = ()


class _Hole(enum.Enum):
    ARRAY = enum.auto()


class Same:
    """Compares by identity, and keeps the object alive so that its id is not reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def is_array(value: object) -> bool:
    """Whether JAX should trace this. NumPy scalars count as numbers, and stay static."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "OSUTMm"
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct)


def fingerprint(value: Any, hazards: dict[int, Any]) -> Hashable:
    """A snapshot that equals another only if the values agree in type and content throughout.

    Whatever could change later, or is an array that JAX cannot see, is added to `hazards`.
    """
    kind: Any = type(value)
    if kind in _ATOMS or isinstance(value, (Exact, enum.Enum, type, types.ModuleType)):
        return kind, value
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    if isinstance(value, float | complex):
        return kind, repr(value)  # NaN equals itself, and -0.0 is not 0.0.

    def each(items: Iterable[Any]) -> tuple[Hashable, ...]:
        return tuple(fingerprint(item, hazards) for item in items)

    if isinstance(value, tuple):
        return kind, each(value)
    if isinstance(value, frozenset):
        return kind, frozenset(each(value))
    if isinstance(value, functools.partial):
        return kind, each([value.func, value.args, *sorted(value.keywords.items())])
    if isinstance(value, types.MethodType):
        return value.__func__, fingerprint(value.__self__, hazards)
    if callable(value) and hasattr(value, "__name__"):
        return Same(value)
    record = dataclasses.is_dataclass(value)
    if record and value.__dataclass_params__.frozen:
        return kind, each(getattr(value, field.name) for field in dataclasses.fields(value))
    if _is_constant(value):
        return kind, value

    if isinstance(value, jax.Array | hk.Module) or id(value) in hazards:
        hazards[id(value)] = value
        return Same(value)
    hazards[id(value)] = value
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, list):
        return kind, each(value)
    if isinstance(value, set | dict):
        return kind, frozenset(each(value.items() if isinstance(value, dict) else value))
    state = _attributes(value)
    by_value = state and kind.__eq__ is not object.__eq__
    return kind if by_value else Same(value), each(state.items())


def _attributes(value: Any) -> dict[str, Any]:
    state = object.__getstate__(value) if hasattr(value, "__slots__") else None
    return {**getattr(value, "__dict__", {}), **(state[1] if isinstance(state, tuple) else {})}


def _is_constant(value: Any) -> bool:
    kind = type(value)
    if kind.__hash__ is None or isinstance(value, jax.Array) or dataclasses.is_dataclass(value):
        return False
    if kind.__setattr__ is not object.__setattr__:
        return True
    if kind.__hash__ is object.__hash__:
        return not hasattr(value, "__dict__") and not hasattr(value, "__slots__")
    return not getattr(value, "__dict__", None)


class Skeleton:
    """A pytree without its arrays. `name` is for error messages and is not compared."""

    __slots__ = ("__weakref__", "hazards", "key", "leaves", "name", "treedef")

    def __init__(self, treedef: Any, leaves: Sequence[Any], name: str) -> None:
        self.treedef, self.leaves, self.name = treedef, leaves, name
        hazards: dict[int, Any] = {}
        if treedef is _LEAF:
            self.key = fingerprint(leaves[0], hazards)
        else:  # A treedef compares its nodes' data with plain ==, so they need fingerprints too.
            self.key = _nodes(treedef, hazards), *[fingerprint(x, hazards) for x in leaves]
        self.hazards = tuple(hazards.values())

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Skeleton) and self.key == other.key)

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"aux of {self.name!r}: {self.leaves!r}"

    def fill(self, arrays: Iterable[Any]) -> Any:
        """The value, with these arrays put back."""
        if self.treedef is _LEAF:
            return self.leaves[0]
        rest = iter(arrays)
        return self.treedef.unflatten([next(rest) if x is _Hole.ARRAY else x for x in self.leaves])


def _nodes(treedef: Any, hazards: dict[int, Any]) -> Hashable:
    if (node := treedef.node_data()) is None:
        return None
    kind, data = node
    # A flatten function builds its own list or dict, which nobody else can change.
    if isinstance(data, list | dict):
        data = tuple(data.items() if isinstance(data, dict) else data)
    children = tuple([_nodes(child, hazards) for child in treedef.children()])
    return kind, fingerprint(data, hazards), children


def strip(value: Any, name: str) -> tuple[tuple[Any, ...], Skeleton]:
    """The arrays of a value, and the rest of it."""
    if isinstance(value, Exact):
        return (), Skeleton(_LEAF, (value,), name)
    leaves, treedef = jax.tree_util.tree_flatten(value)
    arrays = []
    for index, leaf in enumerate(leaves):
        if is_array(leaf):
            arrays.append(leaf)
            leaves[index] = _Hole.ARRAY
    return tuple(arrays), Skeleton(treedef, leaves, name)

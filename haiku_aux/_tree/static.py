"""Parts a value into its arrays, which JAX traces, and its skeleton, which is static."""

import enum
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import chex
import jax
import numpy as np
from jax.tree_util import PyTreeDef

from haiku_aux._tree.fingerprint import MutableParts, StaticValue, fingerprint

# The commonest aux is a single `StaticValue`. Its skeleton has this very object, and skips JAX.
_SINGLE_LEAF = jax.tree.structure(0)


class _Placeholder(enum.Enum):
    ARRAY = enum.auto()


def is_array(value: object) -> bool:
    """Whether JAX should trace this. NumPy scalars count as numbers, and stay static."""
    if isinstance(value, np.ndarray):
        holds_objects_text_or_dates = value.dtype.kind in "OSUTMm"
        return not holds_objects_text_or_dates
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct)


class Skeleton:
    """A pytree without its arrays. `path` is for error messages and is not compared."""

    __slots__ = ("__weakref__", "key", "leaves", "mutable_parts", "path", "treedef")

    def __init__(self, treedef: PyTreeDef, leaves: Sequence[object], path: str) -> None:
        self.treedef = treedef
        self.leaves = leaves
        self.path = path
        mutable_parts: MutableParts = {}
        if treedef is _SINGLE_LEAF:
            self.key = fingerprint(leaves[0], mutable_parts)
        else:
            leaf_keys = [fingerprint(leaf, mutable_parts) for leaf in leaves]
            self.key = _fingerprint_of_nodes(treedef, mutable_parts), *leaf_keys
        self.mutable_parts = tuple(mutable_parts.values())

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Skeleton) and self.key == other.key)

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"aux of {self.path!r}: {self.leaves!r}"

    def with_arrays(self, arrays: Iterable[chex.Array]) -> Any:
        """The whole value, with these arrays put back."""
        if self.treedef is _SINGLE_LEAF:
            return self.leaves[0]
        remaining = iter(arrays)
        leaves = [next(remaining) if leaf is _Placeholder.ARRAY else leaf for leaf in self.leaves]
        return self.treedef.unflatten(leaves)


def _fingerprint_of_nodes(treedef: PyTreeDef, mutable_parts: MutableParts) -> Hashable:
    """A treedef compares the data of its nodes with plain `==`, so that needs fingerprints too."""
    node = treedef.node_data()
    if node is None:
        return None
    kind, data = node
    # A flatten function builds its own list or dict, which nobody else can change.
    if isinstance(data, list | dict):
        data = tuple(data.items() if isinstance(data, dict) else data)
    children = tuple([_fingerprint_of_nodes(child, mutable_parts) for child in treedef.children()])
    return kind, fingerprint(data, mutable_parts), children


def separate_arrays(value: object, path: str) -> tuple[tuple[chex.Array, ...], Skeleton]:
    """The arrays of a value, and the rest of it."""
    if isinstance(value, StaticValue):
        return (), Skeleton(_SINGLE_LEAF, (value,), path)
    leaves, treedef = jax.tree.flatten(value)
    arrays = tuple(leaf for leaf in leaves if is_array(leaf))
    static_leaves = [_Placeholder.ARRAY if is_array(leaf) else leaf for leaf in leaves]
    return arrays, Skeleton(treedef, static_leaves, path)

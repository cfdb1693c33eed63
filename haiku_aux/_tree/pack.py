"""A whole aux tree as one valid JAX type."""

import copy
import dataclasses
import weakref
from collections.abc import Callable

import chex
import jax

from haiku_aux._tree.paths import DictTree, Tree, items, map_paths
from haiku_aux._tree.static import Skeleton, is_array, separate_arrays


class _Layout:
    """The static part of a packed tree. Equal trees share one, so `jit` compares by identity."""

    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton = skeleton

    def __repr__(self) -> str:
        return "<static aux>"


_layouts: weakref.WeakValueDictionary[Skeleton, _Layout] = weakref.WeakValueDictionary()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """What `pack` returns. Its leaves are the arrays of the aux, if there are any."""

    arrays: tuple[chex.Array, ...]
    layout: _Layout = dataclasses.field(metadata={"static": True})

    def __reduce__(self) -> tuple[Callable[[Tree], "Packed"], tuple[Tree]]:
        return pack, (unpack(self),)


def pack(aux: Tree) -> Packed:
    """Makes an aux tree a valid argument of `jit` or `pmap`, or a field of a train state.

    Arrays in it are traced, and the rest is static: equal aux never traces again, and different
    aux always does. A mutable object that JAX does not know would go stale, and is refused.

    >>> packed = hka.pack({"layer": {"w": "head"}})
    >>> hka.unpack(jax.jit(lambda p: p)(packed))
    {'layer': {'w': 'head'}}
    """
    arrays, skeleton = separate_arrays(map_paths(_copy_sets, aux), "aux")
    if _parts_that_can_go_stale(skeleton):
        for path, value in items(aux):
            _, own_skeleton = separate_arrays(value, path)
            stale = _parts_that_can_go_stale(own_skeleton)
            if stale:
                raise TypeError(_why_refused(path, stale[0]))
    return Packed(arrays, _layouts.setdefault(skeleton, _Layout(skeleton)))


def unpack(packed: Packed) -> DictTree:
    """The aux tree that `pack` was given, inside or outside `jit`."""
    if not isinstance(packed, Packed):
        raise TypeError(f"`unpack` takes the result of `hka.pack`, not a {type(packed).__name__}.")
    skeleton = packed.layout.skeleton
    aux = skeleton.with_arrays(packed.arrays)
    return map_paths(_copy_sets, aux) if skeleton.mutable_parts else aux


def _copy_sets(path: str, value: object) -> object:
    """JAX rebuilds lists and dicts, but not sets. Copies keep those from going stale too."""
    return jax.tree.map(lambda leaf: copy.copy(leaf) if type(leaf) is set else leaf, value)


def _parts_that_can_go_stale(skeleton: Skeleton) -> list[object]:
    copied = {id(leaf) for leaf in skeleton.leaves if type(leaf) is set}
    return [part for part in skeleton.mutable_parts if id(part) not in copied]


def _why_refused(path: str, value: object) -> str:
    kind = type(value).__name__
    if is_array(value):
        fix = "Make it a data field of a class marked `@jax.tree_util.register_dataclass`."
        return f"The aux of {path!r} hides an array where JAX cannot see it. {fix}"
    if isinstance(value, list | dict | set):
        fix = "Use a tuple or a frozenset there."
    elif dataclasses.is_dataclass(value):
        fix = f"Call `jax.tree_util.register_dataclass({kind})`, or give it `frozen=True`."
    else:
        fix = "Make it a `@dataclass(frozen=True)`, or register it with `@chex.dataclass`."
    return f"The aux of {path!r} holds a mutable {kind}, which would go stale under `jit`. {fix}"

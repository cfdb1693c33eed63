"""Packs what each device has in a round into flat buffers.

Under `pmap` every device holds arrays of the same shapes. Flat buffers, one for each dtype, let
them hold different parameters all the same.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import chex
import jax
import numpy as np
from jax.tree_util import PyTreeDef

from haiku_aux.optim._division import Param, Round, divide

Buffers = dict[str, Any]  # By the name of their dtype.


class Form(NamedTuple):
    """The structure, shapes and dtypes of what one layer has: its state, or its update."""

    treedef: PyTreeDef
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...]

    @classmethod
    def of(cls, tree: chex.ArrayTree, stack_rank: int) -> "Form":
        leaves, treedef = jax.tree.flatten(tree)
        return cls(treedef, tuple((leaf.shape[stack_rank:], leaf.dtype) for leaf in leaves))

    @property
    def nbytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.leaves)


class Packing(NamedTuple):
    """Where each piece of a round lies in its buffers. `xp` is NumPy or `jax.numpy`."""

    pieces: Round
    forms: tuple[tuple[Form, ...], ...]  # One for each piece.

    @classmethod
    def of(cls, pieces: Round, trees: Sequence[Sequence[chex.ArrayTree]]) -> "Packing":
        """The packing of these trees, of which each device has one for each of its pieces."""
        forms = [
            tuple(Form.of(tree, len(piece.stack_shape)) for piece, tree in zip(*own))
            for own in zip(pieces, trees)
        ]
        return cls(pieces, tuple(forms))

    def buffer_lengths(self) -> dict[np.dtype, int]:
        """They suit the fullest device."""
        lengths: dict[np.dtype, int] = {}
        for pieces, forms in zip(self.pieces, self.forms):
            used: collections.Counter[np.dtype] = collections.Counter()
            for piece, form in zip(pieces, forms):
                for shape, dtype in form.leaves:
                    used[dtype] += math.prod(piece.stack_shape + shape)
            for dtype, length in used.items():
                lengths[dtype] = max(lengths.get(dtype, 0), length)
        return lengths

    def pack(self, trees: Sequence[chex.ArrayTree], xp: ModuleType) -> Buffers:
        """One device's buffers, from a tree for each of its pieces."""
        leaves = jax.tree.leaves(trees)
        buffers = {}
        for dtype, length in self.buffer_lengths().items():
            parts = [leaf.reshape(-1) for leaf in leaves if leaf.dtype == dtype]
            rest = xp.zeros(length - sum(map(len, parts)), dtype)
            buffers[dtype.name] = xp.concatenate([*parts, rest])
        return buffers

    def unpack(self, buffers: Buffers, device: int) -> list[Any]:
        """The inverse of `pack`."""
        offsets: collections.Counter[str] = collections.Counter()

        def next_leaf(shape: tuple[int, ...], dtype: np.dtype) -> Any:
            start = offsets[dtype.name]
            offsets[dtype.name] += math.prod(shape)
            return buffers[dtype.name][start : offsets[dtype.name]].reshape(shape)

        return [
            form.treedef.unflatten([next_leaf(piece.stack_shape + s, t) for s, t in form.leaves])
            for piece, form in zip(self.pieces[device], self.forms[device])
        ]


def plan_rounds(states: Mapping[Param, chex.ArrayTree], devices: int) -> tuple[Packing, ...]:
    """How these states are divided among so many devices."""
    forms = {param: Form.of(state, len(param.stack_shape)) for param, state in states.items()}
    # A parameter without state still costs work.
    costs = {param: max(form.nbytes, param.layer_bytes, 1) for param, form in forms.items()}
    kinds = {param: (form, param.layer_bytes) for param, form in forms.items()}
    return tuple(
        Packing(pieces, tuple(tuple(forms[piece.param] for piece in own) for own in pieces))
        for pieces in divide(costs, kinds, devices)
    )


def join(
    packings: Sequence[Packing], gathered: Sequence[Buffers], xp: ModuleType
) -> dict[Param, Any]:
    """A whole tree for each parameter, from each round's buffers with a row for each device."""
    found: dict[Param, dict[int, Any]] = collections.defaultdict(dict)
    for packing, buffers in zip(packings, gathered):
        for device, pieces in enumerate(packing.pieces):
            rows = {name: buffer[device] for name, buffer in buffers.items()}
            for piece, tree in zip(pieces, packing.unpack(rows, device)):
                found[piece.param][piece.start] = tree

    def joined(param: Param, by_start: dict[int, Any]) -> Any:
        def stack(*parts: Any) -> Any:
            return xp.concatenate(parts).reshape(param.stack_shape + parts[0].shape[1:])

        trees = [by_start[start] for start in sorted(by_start)]
        return jax.tree.map(stack, *trees) if param.stack_shape else trees[0]

    return {param: joined(param, by_start) for param, by_start in found.items()}

"""Deals the layers of all parameters out to devices, and packs each device's into flat buffers.

Under `pmap` every device holds arrays of the same shapes. Flat buffers, one for each dtype, let
them hold different parameters all the same.
"""

import collections
import heapq
import math
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import chex
import jax
import numpy as np
from jax.tree_util import PyTreeDef

from haiku_aux._tree.paths import Key

Buffers = dict[str, Any]  # By the name of their dtype.


class Param(NamedTuple):
    """What it takes to divide one parameter."""

    key: Key
    stack_shape: tuple[int, ...]
    layer_bytes: int

    @property
    def layers(self) -> int:
        return math.prod(self.stack_shape)


class Piece(NamedTuple):
    """Some layers of one parameter, counted through all its stack axes. An unstacked one has 1."""

    param: Param
    start: int
    stop: int

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return (self.stop - self.start,) if self.param.stack_shape else ()

    def take_from(self, tree: chex.ArrayTree) -> Any:
        """These layers of a parameter, or of its state."""
        rank = len(self.param.stack_shape)

        def take(leaf: Any) -> Any:
            return leaf.reshape(self.param.layers, *leaf.shape[rank:])[self.start : self.stop]

        return jax.tree.map(take, tree) if rank else tree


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


Division = tuple[tuple[Piece, ...], ...]  # The pieces of each device.


def divide(params: Sequence[Param], state_forms: Mapping[Key, Form], devices: int) -> Division:
    """Gives the largest layers out first, each time to the device that has least.

    A stack stays together while it fits, because each piece is compiled on its own.
    """
    # A parameter without state still costs work.
    cost = {param: max(state_forms[param.key].nbytes, param.layer_bytes, 1) for param in params}
    fair_share = sum(cost[param] * param.layers for param in params) / devices
    loads = [(0, device) for device in range(devices)]
    pieces: list[list[Piece]] = [[] for _ in range(devices)]
    for param in sorted(params, key=lambda param: -cost[param]):
        start = 0
        while start < param.layers:
            load, device = heapq.heappop(loads)
            count = min(max(int((fair_share - load) // cost[param]), 1), param.layers - start)
            pieces[device].append(Piece(param, start, start + count))
            heapq.heappush(loads, (load + count * cost[param], device))
            start += count
    return tuple(map(tuple, pieces))


class Packing(NamedTuple):
    """Where each piece lies in the buffers. `xp` is NumPy on the host, and else `jax.numpy`."""

    division: Division
    forms: tuple[tuple[Form, ...], ...]  # One for each piece.

    def buffer_lengths(self) -> dict[np.dtype, int]:
        """They suit the fullest device, and leave room for at least one filler."""
        lengths: dict[np.dtype, int] = {}
        for pieces, forms in zip(self.division, self.forms):
            used: collections.Counter[np.dtype] = collections.Counter()
            for piece, form in zip(pieces, forms):
                for shape, dtype in form.leaves:
                    used[dtype] += math.prod(piece.stack_shape + shape)
            for dtype, length in used.items():
                lengths[dtype] = max(lengths.get(dtype, 0), length + 1)
        return lengths

    def pack(
        self, trees: Sequence[chex.ArrayTree], filler: chex.Numeric, xp: ModuleType
    ) -> Buffers:
        """One device's buffers, from a tree for each of its pieces."""
        leaves = jax.tree.leaves(trees)
        buffers = {}
        for dtype, length in self.buffer_lengths().items():
            parts = [leaf.reshape(-1) for leaf in leaves if leaf.dtype == dtype]
            rest = xp.full(length - sum(map(len, parts)), filler, dtype)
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
            for piece, form in zip(self.division[device], self.forms[device])
        ]

    def join(self, all_buffers: Buffers, xp: ModuleType) -> dict[Param, Any]:
        """A whole tree for each parameter, from buffers that have a row for each device."""
        found: dict[Param, dict[int, Any]] = collections.defaultdict(dict)
        for device, pieces in enumerate(self.division):
            rows = {name: buffer[device] for name, buffer in all_buffers.items()}
            for piece, tree in zip(pieces, self.unpack(rows, device)):
                found[piece.param][piece.start] = tree

        def joined(param: Param, by_start: dict[int, Any]) -> Any:
            def stack(*parts: Any) -> Any:
                return xp.concatenate(parts).reshape(param.stack_shape + parts[0].shape[1:])

            trees = [by_start[start] for start in sorted(by_start)]
            return jax.tree.map(stack, *trees) if param.stack_shape else trees[0]

        return {param: joined(param, by_start) for param, by_start in found.items()}

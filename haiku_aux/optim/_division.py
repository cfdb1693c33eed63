"""Deals the layers of all the parameters out to devices, in rounds.

The devices work on a round together, and then exchange its updates. So the temporary memory of one
round serves the next, and like pieces compile to the same code.
"""

import collections
import heapq
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import chex
import jax

from haiku_aux._tree.paths import Key

_SMALLEST_ROUND = 2**16  # In bytes for each device. Smaller ones are not worth an exchange.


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


Round = tuple[tuple[Piece, ...], ...]  # The pieces of each device.


def divide(
    costs: Mapping[Param, int], kinds: Mapping[Param, Hashable], devices: int
) -> list[Round]:
    """Rounds of like pieces, and a last one with the rest. `costs` are those of one layer."""

    def cost(pieces: Sequence[Piece]) -> int:
        return sum(costs[piece.param] * (piece.stop - piece.start) for piece in pieces)

    like_pieces: dict[Hashable, list[Piece]] = collections.defaultdict(list)
    rest = []
    for param in costs:
        each, left_over = divmod(param.layers, devices)
        if each:
            like_pieces[param] = [Piece(param, i * each, (i + 1) * each) for i in range(devices)]
        if left_over and param.stack_shape:
            rest.append(Piece(param, param.layers - left_over, param.layers))
        elif left_over:
            like_pieces[kinds[param]].append(Piece(param, 0, 1))

    even_rounds = []
    for pieces in like_pieces.values():
        while len(pieces) >= devices and cost(pieces[:1]) >= _SMALLEST_ROUND:
            even_rounds.append([pieces.pop() for _ in range(devices)][::-1])
        rest += pieces

    # The other devices need as much as the one that gets the largest layer of the last round.
    even_rounds.sort(key=cost, reverse=True)
    lacking = devices * max((costs[piece.param] for piece in rest), default=0) - cost(rest)
    while even_rounds and lacking > 0:
        lacking -= cost(even_rounds[-1])
        rest += even_rounds.pop()

    rounds: list[Round] = [tuple((piece,) for piece in pieces) for pieces in even_rounds]
    if rest:
        rounds.append(_balanced(_joined(rest), costs, cost(rest) / devices, devices))
    return rounds


def _joined(pieces: list[Piece]) -> list[Piece]:
    """Neighbouring pieces of a stack as one."""
    joined: list[Piece] = []
    for piece in sorted(pieces):
        if joined and joined[-1].param == piece.param and joined[-1].stop == piece.start:
            piece = piece._replace(start=joined.pop().start)
        joined.append(piece)
    return joined


def _balanced(
    pieces: list[Piece], costs: Mapping[Param, int], fair_share: float, devices: int
) -> Round:
    """Gives the largest layers out first, each time to the device that has least.

    A piece stays together while it fits, because each is compiled on its own.
    """
    loads = [(0, device) for device in range(devices)]
    given: list[list[Piece]] = [[] for _ in range(devices)]
    for param, start, stop in sorted(pieces, key=lambda piece: -costs[piece.param]):
        while start < stop:
            load, device = heapq.heappop(loads)
            count = min(max(int((fair_share - load) // costs[param]), 1), stop - start)
            given[device].append(Piece(param, start, start + count))
            heapq.heappush(loads, (load + count * costs[param], device))
            start += count
    return tuple(map(tuple, given))

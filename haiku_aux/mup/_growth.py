"""How much wider than in the base model each parameter is, and how its `Info` records that."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import haiku as hk
import numpy as np

from haiku_aux._capture.annotate import Context
from haiku_aux._errors import listing
from haiku_aux._info.lookup import in_creation_order, require_infos
from haiku_aux._info.marks import DERIVED_FROM, mark_data, record_at_creation, with_mark
from haiku_aux._info.record import Info, Mark, replace
from haiku_aux._info.tags import Tags
from haiku_aux._tree.paths import DictTreeOf, Tree

_ROW_COUNTS = "lstm_rows"  # How many rows of a matrix read the input, and how many the state.
_ROW_GROWTH = "mup_rows"  # For each of those blocks, its number of rows and their growth.


class Growth(NamedTuple):
    """How many times as wide as in the base model a parameter's input and output are."""

    fan_in: float
    fan_out: float

    @property
    def is_hidden(self) -> bool:
        """Whether both grow."""
        return self.fan_in != 1 and self.fan_out != 1

    @property
    def is_narrowing(self) -> bool:
        """Whether it maps the width to a fixed size, as a readout does."""
        return self.fan_in != 1 and self.fan_out == 1


class Pair(NamedTuple):
    """One parameter in the base model and in the wide one."""

    base: Info
    wide: Info

    @property
    def grows(self) -> bool:
        return self.base.shape != self.wide.shape

    def ratio(self, axes: Iterable[int]) -> float:
        """The growth of these axes together."""
        ratios = [self.wide.shape[axis] / self.base.shape[axis] for axis in axes]
        return math.prod(ratios, start=1.0)

    @property
    def growth(self) -> Growth:
        return growth_to(self.base, self.wide.shape)

    @property
    def row_blocks(self) -> list[tuple[int, float]]:
        """For an LSTM's matrix, each block's number of rows and their growth."""
        counts = [mark_data(info, _ROW_COUNTS) or () for info in self]
        return [(wide, wide / base) for base, wide in zip(*counts)]


def growth_to(base: Info, shape: tuple[int, ...]) -> Growth:
    """Every axis that is not an input counts as an output: a bias has only those."""

    def ratio(of_inputs: bool) -> float:
        axes = [axis for axis in range(len(shape)) if (axis in base.fan_in_axes) == of_inputs]
        wide_size = math.prod(shape[axis] for axis in axes)
        base_size = math.prod(base.shape[axis] for axis in axes)
        return 1.0 if wide_size == base_size else wide_size / base_size

    return Growth(ratio(of_inputs=True), ratio(of_inputs=False))


@record_at_creation
def _mark_lstm_rows(ctx: Context) -> Iterator[Mark]:
    """`hk.LSTM` multiplies its input and its state, joined, by one matrix."""
    if ctx.name == "w" and isinstance(ctx.module, hk.Linear) and ctx.parents:
        core = ctx.parents[-1]
        if isinstance(core, hk.LSTM) and type(core).__call__ is hk.LSTM.__call__:
            state_rows = int(core.hidden_size)
            yield Mark(_ROW_COUNTS, (ctx.shape[0] - state_rows, state_rows))


def with_growth(info: Info, pair: Pair) -> Info:
    """The record, with the growth of this pair."""
    growth = pair.growth
    info = replace(
        info, tags=Tags({**info.tags, "mup_in": growth.fan_in, "mup_out": growth.fan_out})
    )
    if len({ratio for _, ratio in pair.row_blocks}) > 1:
        info = with_mark(info, _ROW_GROWTH, *pair.row_blocks)
    return info


def is_under_mup(info: Info) -> bool:
    """Whether the record comes from a model that `mup.wrap` returned."""
    return "mup_in" in info.tags and mark_data(info, DERIVED_FROM) is None


def require_mup_infos(aux: Tree) -> DictTreeOf[Info]:
    """The records, which must all be under muP."""
    infos = require_infos(aux, "muP")
    plain = [info.path for info in in_creation_order(infos) if not is_under_mup(info)]
    if plain:
        raise ValueError(
            f"There are no muP multipliers for {listing(plain)}. Take the aux from the model that "
            "`hka.mup.wrap` returns, at the base width too. muP has no rule for LoRA's factors."
        )
    return infos


def recorded_growth(info: Info) -> Growth:
    """The growth of the whole parameter."""
    return Growth(info.tags["mup_in"], info.tags["mup_out"])


def by_growth(info: Info, function: Callable[[Growth], float]) -> float | np.ndarray:
    """`function(its growth)`, or an array with that for each row if the rows grow differently."""
    growth = recorded_growth(info)
    blocks = mark_data(info, _ROW_GROWTH)
    if blocks is None:
        return function(growth)
    values = [function(growth._replace(fan_in=ratio)) for _, ratio in blocks]
    by_row = np.repeat(values, [rows for rows, _ in blocks])
    return by_row.reshape((1,) * len(info.stack_shape) + (-1, 1))

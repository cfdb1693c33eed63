"""`Info.marks`: the one slot in which any use records what it needs, at creation or in a file."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from haiku_aux._capture.annotate import Context
from haiku_aux._info.record import Info, Mark, replace

Recorder = Callable[[Context], Iterable[Mark]]
Converter = Callable[[Info | None, Info | None], float]

RETAGGED = "retagged"  # A mark that lists the fields which `retag` has set.
# The mark of an array that is no parameter of the model, but goes into one, whose path is its data.
DERIVED_FROM = "derived_from"

_recorders: list[Recorder] = []
_converters: list[Converter] = []


def record_at_creation(recorder: Recorder) -> Recorder:
    """Has `infer` ask `recorder` for the marks of each new parameter."""
    _recorders.append(recorder)
    return recorder


def marks_at_creation(context: Context) -> list[Mark]:
    """What all the recorders say of a new parameter."""
    return [mark for recorder in _recorders for mark in recorder(context)]


def convert_between_models(converter: Converter) -> Converter:
    """For a use under which a parameter's values mean something else than in the plain model.

    `converter(source, target)` gives the factor by which values must be multiplied to do in the
    target what they did in the source, or raises a ValueError. A side without aux is None.
    """
    _converters.append(converter)
    return converter


def conversion_factor(source: Info | None, target: Info | None) -> float:
    """What all the converters say of values that move from one model to another."""
    return math.prod(converter(source, target) for converter in _converters)


def mark_data(info: Info, kind: str) -> tuple[Any, ...] | None:
    """The data of the parameter's mark of this kind, if it has one."""
    return next((mark.data for mark in info.marks if mark.kind == kind), None)


def with_mark(info: Info, kind: str, *data: object) -> Info:
    """The record with this mark, in place of any other of its kind."""
    others = [mark for mark in info.marks if mark.kind != kind]
    return replace(info, marks=(*others, Mark(kind, data)))

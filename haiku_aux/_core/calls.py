"""Calls a transformed model of any kind, with some of its arguments abstract."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax

from haiku_aux._core import collector
from haiku_aux._core.wrap import has_state

_UNTRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


@contextlib.contextmanager
def tracing(instead: str) -> Iterator[None]:
    """Surrounds the tracing of a whole model, and explains the errors of one that cannot be."""
    try:
        with collector.paused():
            yield
    except _UNTRACEABLE as error:
        raise ValueError(
            "This model reads the values of arrays in Python (see the error above), so it cannot "
            f"be traced. Keep sizes and flags as Python or NumPy values, or use {instead}."
        ) from error


def is_abstract(leaf: Any) -> bool:
    """Whether this stands for an array and has no values."""
    return isinstance(leaf, jax.ShapeDtypeStruct)


def partition(
    args: Any, kwargs: Any, traced: Callable[[Any], bool]
) -> tuple[list[Any], Callable[[Any], tuple[Any, Any]]]:
    """The leaves to trace, and a function that puts their tracers back among the rest."""
    leaves, treedef = jax.tree.flatten((args, kwargs))
    chosen = [leaf for leaf in leaves if traced(leaf)]

    def combine(tracers: Any) -> tuple[Any, Any]:
        if not chosen:
            return args, kwargs
        rest = iter(tracers)
        return jax.tree.unflatten(
            treedef, [next(rest) if traced(leaf) else leaf for leaf in leaves]
        )

    return chosen, combine


def params_and_state(model: Any, result: Any) -> tuple[Any, Any]:
    """The result of `init` as a pair, whether or not the model has state."""
    return result if has_state(model) else (result, {})


def output_and_state(model: Any, params: Any, state: Any, rng: Any, args: Any, kwargs: Any) -> Any:
    """Calls `apply`, with state and an rng if it takes them."""
    if not callable(model.apply):
        raise TypeError(
            "This model has several apply functions. Pass the one to use, as in "
            f"`hk.Transformed{'WithState' * has_state(model)}(model.init, model.apply[0])`."
        )
    first = (params, state) if has_state(model) else (params,)
    if list(inspect.signature(model.apply).parameters)[len(first) :][:1] == ["rng"]:
        first = (*first, rng)
    result = model.apply(*first, *args, **kwargs)
    return result if has_state(model) else (result, {})

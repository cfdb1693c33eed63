"""Scales what no parameter's shape shows: attention's queries, and a tied readout's input."""

import contextlib
from collections.abc import Iterator
from typing import Any

import haiku as hk
import jax

from haiku_aux._core.site import current
from haiku_aux._info.record import Mark
from haiku_aux._info.wrap import query_mark

# The base model's marks, under a muP `apply`. A jitted helper must not reuse a plain trace.
_base_marks = jax.make_user_context(default_value=None)
_POWERS = {"query": 0.5, "readout": 1.0}


def readout(x: jax.Array, *, name: str = "") -> jax.Array:
    """Marks the input of a tied readout: `logits = hka.mup.readout(h) @ embeddings.T`.

    Under `mup.wrap` it divides by the growth of the last axis; elsewhere it does nothing. `name`
    tells apart two markers of different sizes in one module.
    """
    return _marked("readout", x, name)


def query(q: jax.Array, *, name: str = "") -> jax.Array:
    """Marks the queries of hand-written attention, whose last axis is the size of one head.

    Keep the model's own `1 / sqrt(d)`. Under `mup.wrap` this turns it into `sqrt(base d) / d`;
    elsewhere it does nothing. `name` tells apart two markers of different sizes in one module.
    """
    return _marked("query", q, name)


def _marked(kind: str, x: jax.Array, name: str) -> jax.Array:
    site = current()
    if not site and _base_marks.value is None:
        return x
    mark = Mark(kind, f"{hk.current_name()}:{name}".removesuffix(":"), x.shape[-1])
    if site and hk.running_init():
        site.ledger.mark(mark)
    return x if _base_marks.value is None else _scaled(x, mark)


def base_size(mark: Mark, base: tuple[Mark, ...]) -> int:
    """The size at the same place in the base model."""
    found = [other for other in base if other[:2] == mark[:2]]
    if not found:
        raise ValueError(
            f"The base model has no {mark.kind} marked in {mark.scope!r}. `init` must reach the "
            "marker after some parameter, outside `jax.jit`, and `base` must come from this code."
        )
    if len({other.size for other in found}) > 1 and mark.heads:
        # Two stacks name their modules alike. A wider model keeps the head size or the count.
        found = [other for other in found if other.size == mark.size or other.heads == mark.heads]
    if len(sizes := {other.size for other in found}) != 1:
        raise ambiguous(mark)
    return sizes.pop()


def ambiguous(mark: Mark) -> ValueError:
    """The error for two places that `apply` cannot tell apart."""
    return ValueError(
        f"Several places named {mark.scope!r} have a {mark.kind} of different sizes, and `apply` "
        "cannot tell them apart. Give each attention module or marker its own `name=`."
    )


def _scaled(x: jax.Array, mark: Mark) -> jax.Array:
    base = base_size(mark, _base_marks.value)
    return x if base == mark.size else x * (base / mark.size) ** _POWERS[mark.kind]


@contextlib.contextmanager
def scaling(base: tuple[Mark, ...]) -> Iterator[None]:
    """Makes the markers, and Haiku's own attention, scale by their growth since `base`."""
    callers: list[Any] = [None]

    def intercept(next_method: Any, args: Any, kwargs: Any, context: hk.MethodContext) -> Any:
        mark = context.method_name == "__call__" and query_mark(context.module, callers[-1])
        callers.append(context.module)
        try:
            result = next_method(*args, **kwargs)
        finally:
            callers.pop()
        return _scaled(result, mark) if mark else result

    with _base_marks(base), hk.intercept_methods(intercept):
        yield

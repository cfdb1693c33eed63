"""Scales what no parameter's shape shows: attention's queries, and a tied readout's input."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import haiku as hk
import jax
from jax.ad_checkpoint import checkpoint_name

from haiku_aux._capture.annotate import Context
from haiku_aux._capture.state import current_state
from haiku_aux._info.marks import record_at_creation
from haiku_aux._info.record import Info, Mark

# Each kind of marker divides by its growth to this power.
_POWERS = {"query": 0.5, "readout": 1.0}
_NAME_PREFIX = "haiku_aux.mup"


class Marker(NamedTuple):
    """A place in the model whose scale depends on the size of an activation."""

    kind: str
    scope: str  # The module's name as `apply` sees it, without the prefix of any lift.
    size: int
    heads: int = 0

    @property
    def place(self) -> tuple[str, str]:
        return self.kind, self.scope

    def as_mark(self) -> Mark:
        return Mark(self.kind, (self.scope, self.size, self.heads))


class Scaling(NamedTuple):
    """What one marker does to its argument."""

    kind: str
    factor: float
    scope: str


class _Setting(NamedTuple):
    base_markers: tuple[Marker, ...]
    only_names: bool


# Set under a muP `apply`. It is JAX's kind of context, so a jitted helper reuses no plain trace.
_setting = jax.make_user_context(default_value=None)


def readout(x: jax.Array, *, name: str = "") -> jax.Array:
    """Marks the input of a tied readout: `logits = hka.mup.readout(h) @ embeddings.T`.

    Under `mup.wrap` it divides by the growth of the last axis; elsewhere it does nothing. `name`
    tells apart two markers of different sizes in one module.
    """
    return _pass_marker("readout", x, name)


def query(q: jax.Array, *, name: str = "") -> jax.Array:
    """Marks the queries of hand-written attention, whose last axis is the size of one head.

    Keep the model's own `1 / sqrt(d)`. Under `mup.wrap` this turns it into `sqrt(base d) / d`;
    elsewhere it does nothing. `name` tells apart two markers of different sizes in one module.
    """
    return _pass_marker("query", q, name)


def _pass_marker(kind: str, x: jax.Array, name: str) -> jax.Array:
    state = current_state()
    if not state and _setting.value is None:
        return x
    marker = Marker(kind, f"{hk.current_name()}:{name}".removesuffix(":"), x.shape[-1])
    if state and hk.running_init():
        state.log.record_mark(marker.as_mark())
    return x if _setting.value is None else _scaled(x, marker)


def _attention_marker(module: object, caller: object) -> Marker | None:
    """Haiku's own attention needs no call of `query`: its query projection counts as one."""
    if isinstance(caller, hk.MultiHeadAttention) and getattr(module, "name", None) == "query":
        return Marker("query", caller.module_name, int(caller.key_size), int(caller.num_heads))
    return None


@record_at_creation
def _mark_attention(ctx: Context) -> Iterator[Mark]:
    if ctx.name == "w" and ctx.parents:
        marker = _attention_marker(ctx.module, ctx.parents[-1])
        if marker:
            yield marker.as_mark()


def markers_of(infos: Iterable[Info]) -> tuple[Marker, ...]:
    """The distinct markers that `init` passed at or after these parameters."""
    marks = dict.fromkeys(mark for info in infos for mark in info.marks if mark.kind in _POWERS)
    return tuple(Marker(mark.kind, *mark.data) for mark in marks)


def base_size(marker: Marker, base_markers: tuple[Marker, ...]) -> int:
    """The size at the same place in the base model."""
    found = [other for other in base_markers if other.place == marker.place]
    if not found:
        raise ValueError(
            f"The base model has no {marker.kind} marked in {marker.scope!r}. `init` must reach "
            "the marker after some parameter, outside `jax.jit`, and `base` must come from this "
            "code."
        )
    if len({other.size for other in found}) > 1 and marker.heads:
        # Two stacks name their modules alike. A wider model keeps the head size or the count.
        found = [
            other for other in found if other.size == marker.size or other.heads == marker.heads
        ]
    sizes = {other.size for other in found}
    if len(sizes) != 1:
        raise ambiguous(marker)
    return sizes.pop()


def ambiguous(marker: Marker) -> ValueError:
    """The error for two places that `apply` cannot tell apart."""
    return ValueError(
        f"Several places named {marker.scope!r} have a {marker.kind} of different sizes, and "
        "`apply` cannot tell them apart. Give each attention module or marker its own `name=`."
    )


def _scaled(x: jax.Array, marker: Marker) -> jax.Array:
    setting = _setting.value
    factor = (base_size(marker, setting.base_markers) / marker.size) ** _POWERS[marker.kind]
    if setting.only_names:
        return checkpoint_name(x, f"{_NAME_PREFIX} {marker.kind} {factor!r} {marker.scope}")
    return x if factor == 1 else x * factor


def scaling_named(name: object) -> Scaling | None:
    """What a marker does, given the name that it left on a value under `only_names`."""
    if not (isinstance(name, str) and name.startswith(_NAME_PREFIX)):
        return None
    _, kind, factor, scope = name.split(" ", 3)
    return Scaling(kind, float(factor), scope)


@contextlib.contextmanager
def markers_scaling(base_markers: tuple[Marker, ...], only_names: bool = False) -> Iterator[None]:
    """Makes the markers scale by their growth, or else name their values for a trace to show."""
    callers: list[hk.Module | None] = [None]

    def intercept(
        next_method: Callable[..., Any],
        args: tuple[object, ...],
        kwargs: dict[str, object],
        context: hk.MethodContext,
    ) -> Any:
        marker = _attention_marker(context.module, callers[-1])
        callers.append(context.module)
        try:
            result = next_method(*args, **kwargs)
        finally:
            callers.pop()
        return _scaled(result, marker) if marker and context.method_name == "__call__" else result

    with _setting(_Setting(base_markers, only_names)), hk.intercept_methods(intercept):
        yield

"""The contexts that a model opens: `attach`, and notes for annotators to read."""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from haiku_aux._core import hooks, internals
from haiku_aux._core.box import unbox
from haiku_aux._core.ledger import Ledger
from haiku_aux._core.site import Context, Layer, Memory, Site, at, current, thread
from haiku_aux._core.static import Same, fingerprint

Annotator = Callable[[Context], Any]

# Blocks that follow one another in one `init`, as in the branches of `hk.cond`, share a memory.
_memories: weakref.WeakKeyDictionary[object, Memory] = weakref.WeakKeyDictionary()


def annotating(annotator: Annotator) -> Layer:
    """A context for this annotator."""
    if not callable(annotator):
        raise TypeError(
            f"An annotator is a function of a Context, not a {type(annotator).__name__}. "
            "For a constant, pass `lambda ctx: value`."
        )
    return Layer(annotator, None, _behaviour(annotator))


def _behaviour(function: Any) -> Hashable:
    """Equal for two closures that one line made from the same values, as in two branches."""
    if not inspect.isfunction(function):
        return Same(function)
    captured = list(function.__defaults__ or ())
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Not bound yet.
            captured.append(cell.cell_contents)
    captured.extend((function.__kwdefaults__ or {}).values())
    small = str | int | float | tuple
    return function.__code__, *[
        fingerprint(value, {}) if isinstance(value, small) else Same(value) for value in captured
    ]


@contextlib.contextmanager
def entered(*layers: Layer) -> Iterator[Site]:
    """Opens contexts inside the current ones, installing the hooks if these are the first."""
    site = current() or Site(
        internals.transform_depth(), _memories.setdefault(internals.anchor(), Memory()), Ledger()
    )
    site = site._replace(layers=(*site.layers, *layers))
    with contextlib.nullcontext() if thread.site else hooks.installed(), at(site):
        try:
            yield site
        finally:
            for layer in layers:
                layer.open = False


@contextlib.contextmanager
def attach(annotator: Annotator) -> Iterator[None]:
    """Gives each parameter created in this block the aux `annotator(ctx)`.

    `init` then returns a `ParamAndAux` at that leaf. Blocks nest: `ctx.aux` is what the enclosing
    ones gave. The annotator never runs under `apply`.

    Raises:
        OrderingError: if a creator or getter is installed outside the block, and `wrap` is not.

    >>> def forward(x):
    ...     with hka.attach(lambda ctx: 1 / ctx.shape[0]):
    ...         return hk.Linear(2)(x)
    >>> hka.split(hk.transform(forward).init(jax.random.key(0), jnp.ones(4)))[1]
    {'linear': {'w': 0.25, 'b': 0.5}}
    """
    if not internals.transform_depth():
        raise ValueError(
            "`hka.attach` must be used inside a function given to `hk.transform`. To annotate "
            "from outside, use `hka.wrap(hk.transform(f), annotator)`."
        )
    if internals.initializing():
        with entered(annotating(annotator)):
            yield
        return
    # A plain `apply` gets no hooks. If it is given boxes, they raise, and say to split.
    if internals.tabulating():
        internals.map_stored(unbox)
    yield


@contextlib.contextmanager
def note(value: Any) -> Iterator[None]:
    """Shows `value` to the annotators of this block's parameters. Alone, it does nothing."""
    layer = Layer(None, value, fingerprint(value, {})) if current() else None
    with entered(layer) if layer else contextlib.nullcontext():
        yield

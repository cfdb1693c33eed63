"""The scopes that a model opens: `attach`, and notes for annotators to read."""

import contextlib
import inspect
import weakref
from collections.abc import Hashable, Iterator

import haiku as hk

from haiku_aux._capture import haiku_internals, hooks
from haiku_aux._capture.annotate import Annotator
from haiku_aux._capture.creation_log import CreationLog
from haiku_aux._capture.state import (
    AnnotationScope,
    HookState,
    InitCache,
    Note,
    current_state,
    thread,
    using_state,
)
from haiku_aux._tree.fingerprint import ByIdentity, fingerprint

# Blocks that follow one another in one `init`, as in the branches of `hk.cond`, share a cache.
_caches: weakref.WeakKeyDictionary[object, InitCache] = weakref.WeakKeyDictionary()


def scope_for(annotator: Annotator) -> AnnotationScope:
    """A new scope with this annotator."""
    if not callable(annotator):
        raise TypeError(
            f"An annotator is a function of a Context, not a {type(annotator).__name__}. "
            "For a constant, pass `lambda ctx: value`."
        )
    return AnnotationScope(_function_key(annotator), annotator=annotator)


def _function_key(function: Annotator) -> Hashable:
    """Equal for two closures that one line made from the same values, as in two branches."""
    if not inspect.isfunction(function):
        return ByIdentity(function)
    captured = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable is not bound yet.
            captured.append(cell.cell_contents)
    plain_data = str | int | float | tuple
    keys = [
        fingerprint(value, {}) if isinstance(value, plain_data) else ByIdentity(value)
        for value in captured
    ]
    return function.__code__, *keys


@contextlib.contextmanager
def entering(*scopes: AnnotationScope) -> Iterator[HookState]:
    """Opens scopes inside the current ones, and installs the hooks if these are the first."""
    outer = current_state()
    state = outer or _new_state()
    state = state._replace(scopes=(*state.scopes, *scopes))
    with contextlib.nullcontext() if thread.state else hooks.installed(), using_state(state):
        try:
            yield state
        finally:
            for scope in scopes:
                scope.is_open = False
    if not outer:
        for note, names in state.cache.notes.values():
            note.check_used(names)


def _new_state() -> HookState:
    cache = _caches.setdefault(haiku_internals.transform_token(), InitCache())
    return HookState(haiku_internals.transform_depth(), cache, CreationLog())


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
    if not haiku_internals.transform_depth():
        raise ValueError(
            "`hka.attach` must be used inside a function given to `hk.transform`. To annotate "
            "from outside, use `hka.wrap(hk.transform(f), annotator)`."
        )
    if haiku_internals.inside_any_init():
        with entering(scope_for(annotator)):
            yield
        return
    # A plain `apply` gets no hooks. If it is given boxes, they raise, and say to split.
    if haiku_internals.inside_tabulate():
        haiku_internals.unbox_stored_params()
    yield


@contextlib.contextmanager
def noting(note: Note) -> Iterator[None]:
    """Shows `note` to the annotators of this block's parameters. Alone, it does nothing."""
    state = current_state()
    if not state:
        yield
        return
    scope = AnnotationScope(fingerprint(note, {}), note=note)
    if hk.running_init():
        state.cache.notes.setdefault(scope.key, (note, set()))
    with entering(scope):
        yield

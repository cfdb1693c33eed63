"""Annotates a transformed model from outside, with our hooks outermost."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import haiku as hk
import jax

from haiku_aux._core import hooks, internals
from haiku_aux._core.attach import Annotator, annotating, entered
from haiku_aux._core.box import ParamAndAux, unbox
from haiku_aux._core.ledger import Entry, Key, Ledger
from haiku_aux._core.site import at, current, thread
from haiku_aux._core.tree import NewTree

Model = TypeVar(
    "Model",
    hk.Transformed,
    hk.TransformedWithState,
    hk.MultiTransformed,
    hk.MultiTransformedWithState,
)
Finish = Callable[[NewTree, dict[Key, Entry]], NewTree]

# Haiku lets hooks be installed only inside a transform, but they reach into nested ones.
_shell = hk.transform(lambda body: body())


def in_shell(body: Callable[[], Any]) -> Any:
    """Runs `body` inside an empty transform."""
    return _shell.apply({}, None, body)


def check_model(model: Any) -> None:
    """Raises unless this is the result of one of Haiku's transforms."""
    if not isinstance(model, hk.Transformed | hk.MultiTransformed) and not has_state(model):
        raise TypeError(
            f"Expected a transformed model, not a {type(model).__name__}. Pass `hk.transform(f)`, "
            "or the result of `hk.transform_with_state` or `hk.multi_transform`."
        )


def has_state(model: Any) -> bool:
    """Whether `init` returns `(params, state)`."""
    return isinstance(model, hk.TransformedWithState | hk.MultiTransformedWithState)


def is_wrapped(model: Any) -> bool:
    """Whether `init` annotates every parameter."""
    return hasattr(model.init, "_haiku_aux_wrapped")


def wrap(model: Model, annotator: Annotator, finish: Finish) -> Model:
    """A model whose `init` boxes every parameter, and then passes them all through `finish`."""
    check_model(model)
    annotating(annotator)  # Refuses a bad one now, not at the first `init`.

    @functools.wraps(model.init)
    def init(*args: Any, **kwargs: Any) -> Any:
        def body() -> Any:
            outer = current()
            with entered(annotating(annotator)) as site:
                site = site._replace(
                    depth=internals.transform_depth() + 1,
                    ledger=Ledger(),
                    wrapped=True,
                    final=site.final or not internals.lifting(),
                )
                with at(site), hooks.uncached(model.init):
                    result: Any = model.init(*args, **kwargs)
                params = result[0] if has_state(model) else result
                entries = site.ledger.settle(params, site)
                params = finish(_box_the_rest(params, entries), entries)
            if outer:
                outer.ledger.entries.update(entries)
            if not has_state(model):
                return params
            return params, {m: {n: _bare(v) for n, v in b.items()} for m, b in result[1].items()}

        return in_shell(body)

    init._haiku_aux_wrapped = True  # type: ignore[attr-defined]
    return type(model)(init, jax.tree.map(_liftable, model.apply))


def _bare(state: Any) -> Any:
    """A model may have stored the result of `hk.get_params()` as state."""
    return jax.tree.map(unbox, state, is_leaf=lambda x: isinstance(x, ParamAndAux))


def _box_the_rest(params: NewTree, entries: dict[Key, Entry]) -> NewTree:
    """Annotates the parameters that bypassed the creators, as those of a lifted Flax module do."""
    params = {bundle: dict(leaves) for bundle, leaves in params.items()}
    for (bundle, name), entry in entries.items():
        if not isinstance(leaf := params[bundle][name], ParamAndAux):
            path, dtype = f"{bundle}/{name}", getattr(leaf, "dtype", None)
            params[bundle][name] = hooks.annotate(entry, path, name, dtype, leaf)
    return params


def _liftable(apply: Callable[..., Any]) -> Callable[..., Any]:
    """Lets `apply` take the boxes that `hk.lift` returns during the `init` of a plain model."""

    @functools.wraps(apply)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if thread.site or not internals.initializing():
            return apply(*args, **kwargs)
        with entered():
            return apply(*args, **kwargs)

    return wrapper

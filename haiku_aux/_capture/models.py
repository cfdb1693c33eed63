"""Calls and rebuilds a transformed model, whichever of Haiku's four kinds it is."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import chex
import haiku as hk
import jax

from haiku_aux._tree.paths import DictTree, Tree

Model = TypeVar(
    "Model",
    hk.Transformed,
    hk.TransformedWithState,
    hk.MultiTransformed,
    hk.MultiTransformedWithState,
)
AnyModel = (
    hk.Transformed | hk.TransformedWithState | hk.MultiTransformed | hk.MultiTransformedWithState
)
Function = Callable[..., Any]
Result = TypeVar("Result")

UNTRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def check_model(model: object) -> None:
    """Raises unless this is the result of one of Haiku's transforms."""
    if not isinstance(model, AnyModel):
        raise TypeError(
            f"Expected a transformed model, not a {type(model).__name__}. Pass `hk.transform(f)`, "
            "or the result of `hk.transform_with_state` or `hk.multi_transform`."
        )


def has_state(model: AnyModel) -> bool:
    """Whether `init` returns `(params, state)`."""
    return isinstance(model, hk.TransformedWithState | hk.MultiTransformedWithState)


def rebuild(
    model: Model, *, around_init: Function | None = None, around_apply: Function | None = None
) -> Model:
    """A model of the same kind, whose functions call `around_...(original, *args, **kwargs)`."""

    def surround(around: Function | None, original: Function) -> Function:
        if around is None:
            return original

        @functools.wraps(original)
        def surrounded(*args: object, **kwargs: object) -> object:
            return around(original, *args, **kwargs)

        return surrounded

    applies = jax.tree.map(functools.partial(surround, around_apply), model.apply)
    return type(model)(surround(around_init, model.init), applies)


def params_and_state(model: AnyModel, init_result: Any) -> tuple[DictTree, DictTree]:
    """The result of `init` as a pair, whether or not the model has state."""
    return init_result if has_state(model) else (init_result, {})


def as_init_result(model: AnyModel, params: Tree, state: Tree) -> Any:
    """The inverse of `params_and_state`."""
    return (params, state) if has_state(model) else params


class Arguments(NamedTuple):
    """The arguments of a model's own function, without params, state and rng."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def leaves(self, is_wanted: Callable[[object], bool]) -> list[Any]:
        """The leaves that are wanted, such as those to trace."""
        return [leaf for leaf in jax.tree.leaves(self) if is_wanted(leaf)]

    def replace_leaves(
        self, is_wanted: Callable[[object], bool], new: Sequence[object]
    ) -> "Arguments":
        """The same arguments, with `new` in place of those leaves."""
        if not new:
            return self
        remaining = iter(new)
        return jax.tree.map(lambda leaf: next(remaining) if is_wanted(leaf) else leaf, self)


def leading_arguments(model: AnyModel, apply: Function) -> list[str]:
    """Which of params, state and rng `apply` takes before the model's own arguments."""
    names = ["params", "state"] if has_state(model) else ["params"]
    following = list(inspect.signature(apply).parameters)[len(names) :]
    return [*names, "rng"] if following[:1] == ["rng"] else names


def call_apply(
    model: AnyModel, params: Tree, state: Tree, rng: chex.PRNGKey, arguments: Arguments
) -> tuple[Any, DictTree]:
    """The output and the new state, whether or not `apply` takes state and an rng."""
    if not callable(model.apply):
        kind = "TransformedWithState" if has_state(model) else "Transformed"
        raise TypeError(
            "This model has several apply functions. Pass the one to use, as in "
            f"`hk.{kind}(model.init, model.apply[0])`."
        )
    known: dict[str, Any] = {"params": params, "state": state, "rng": rng}
    leading = [known[name] for name in leading_arguments(model, model.apply)]
    result = model.apply(*leading, *arguments.args, **arguments.kwargs)
    return result if has_state(model) else (result, {})


_empty_transform = hk.transform(lambda body: body())


def in_empty_transform(body: Callable[[], Result]) -> Result:
    """Haiku lets hooks be installed only inside a transform, but they reach into nested ones."""
    return _empty_transform.apply({}, None, body)


def is_abstract(leaf: object) -> bool:
    """Whether this stands for an array and has no values."""
    return isinstance(leaf, jax.ShapeDtypeStruct)


@contextlib.contextmanager
def explaining_untraceable(alternative: str) -> Iterator[None]:
    """Surrounds the tracing of a whole model, and explains the errors of one that cannot be."""
    try:
        yield
    except UNTRACEABLE as error:
        raise ValueError(
            "This model reads the values of arrays in Python (see the error above), so it cannot "
            f"be traced. Keep sizes and flags as Python or NumPy values, or use {alternative}."
        ) from error

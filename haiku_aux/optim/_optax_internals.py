"""What we know of the undocumented side of Optax. `tests/test_internals.py` pins it."""

import inspect
from collections.abc import Callable
from typing import TypeVar

import jax

Factory = TypeVar("Factory", bound=Callable[..., object])


def is_params_placeholder(tree: object) -> bool:
    """Whether this is what `optax.tree_map_params` gives to `init` in place of the params."""
    return type(tree).__name__ == "_ParamsPlaceholder"


def is_column_moment(path: jax.tree_util.KeyPath) -> bool:
    """Whether this leaf of a state is the second of Adafactor's two factored moments."""
    return any(getattr(key, "name", None) == "v_col" for key in path)


def takes_options_of(
    optax_factory: Callable[..., object], *, except_for: tuple[str, ...] = ()
) -> Callable[[Factory], Factory]:
    """Spells out a function's `**options` in its signature, as those of an Optax optimizer.

    `optax.inject_hyperparams` reads the signature, and cannot pass `**options` on.
    """

    def decorate(factory: Factory) -> Factory:
        signature = inspect.signature(factory)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        borrowed = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for name, parameter in inspect.signature(optax_factory).parameters.items()
            if name not in signature.parameters and name not in except_for
        ]
        factory.__signature__ = signature.replace(parameters=own + borrowed)  # type: ignore[attr-defined]
        return factory

    return decorate

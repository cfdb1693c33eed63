"""What all our transformations promise: the right tree in, and the same dtypes out."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax

from haiku_aux._core.tree import Tree
from haiku_aux._info.compatible import assert_compatible


def is_absent(value: Any) -> bool:
    """Whether an enclosing `freeze`, `optax.masked` or `optax.partition` took this out."""
    return value is None or isinstance(value, optax.MaskedNode)


def map_present(fn: Callable[..., Any], tree: Tree, *rest: Tree) -> dict[str, Any]:
    """`fn(value, *values of rest)` at each parameter that `tree` still has."""
    return {
        m: bundle
        if is_absent(bundle)
        else {n: v if is_absent(v) else fn(v, *[r[m][n] for r in rest]) for n, v in bundle.items()}
        for m, bundle in tree.items()
    }


def guarded(
    aux: Tree, tx: optax.GradientTransformationExtraArgs
) -> optax.GradientTransformationExtraArgs:
    """`tx`, rejecting any tree but that of `aux`, and keeping the dtype of each update."""

    def check(tree: Any) -> None:
        if isinstance(tree, Mapping):
            tree = {
                m: dict.fromkeys(aux.get(m, ())) if is_absent(b) else b for m, b in tree.items()
            }
        elif not jax.tree.leaves(tree):  # The placeholder of `optax.tree_map_params`.
            return
        assert_compatible(tree, aux, dtypes=False)

    def init(params: Any) -> Any:
        check(params)
        return tx.init(params)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        check(updates)
        if params is not None:
            check(params)
        new, state = tx.update(updates, state, params, **extra)
        return jax.tree.map(_cast_like, new, updates), state

    return optax.GradientTransformationExtraArgs(init, update)


def _cast_like(new: Any, old: Any) -> Any:
    return new.astype(old.dtype) if hasattr(old, "dtype") and new.dtype != old.dtype else new


def as_transformation(tx: Any, what: str) -> optax.GradientTransformationExtraArgs:
    """`tx` as a transformation that takes extra arguments."""
    if isinstance(tx, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(tx.init, tx.update)
    if not isinstance(tx, optax.GradientTransformation):
        raise TypeError(
            f"{what} must be an Optax transformation such as `optax.adam(1e-3)`, not {tx!r}. "
            "To leave a parameter as it is, use `optax.set_to_zero()`."
        )
    return optax.with_extra_args_support(tx)

"""The aux of a model, without creating its parameters."""

from typing import Any

import haiku as hk
import jax

from haiku_aux._core import calls
from haiku_aux._core.tracing import shapes_only
from haiku_aux._core.tree import NewTree, split
from haiku_aux._core.wrap import check_model, in_shell, is_wrapped
from haiku_aux._info import initializers
from haiku_aux._info.wrap import wrap


def describe(model: Any, /, *args: Any, **kwargs: Any) -> NewTree:
    """The aux of a wrapped or plain transformed model, with no parameter allocated.

    It takes the arguments of `init`, less the rng. Arrays may be `jax.ShapeDtypeStruct`; other
    arguments pass through untraced. A JAX array within an aux comes back as its shape and dtype.

    >>> model = hk.transform(lambda x: hk.Linear(10**6)(x))
    >>> hka.describe(model, jax.ShapeDtypeStruct((1, 10**6), "float32"))["linear"]["w"].size
    1000000000000
    """
    check_model(model)
    boxed, _ = abstract_init(model if is_wrapped(model) else wrap(model), args, kwargs)
    return split(boxed)[1]


def abstract_init(model: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The params and state of `init`, with a `jax.ShapeDtypeStruct` for each JAX array."""
    abstract, combine = calls.partition(args, kwargs, calls.is_abstract)
    results: list[NewTree] = []

    def shape(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array):
            return leaf
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=jax.typeof(leaf).weak_type)

    def shapes(tree: Any) -> NewTree:
        return {m: {n: jax.tree.map(shape, v) for n, v in b.items()} for m, b in tree.items()}

    def run(tracers: Any) -> None:
        args, kwargs = combine(tracers)
        with shapes_only() as blank, hk.custom_creator(_skipping_initializers(blank)):
            result = model.init(jax.random.key(0), *args, **kwargs)
        results.extend(map(shapes, calls.params_and_state(model, result)))

    with calls.tracing("`hka.split(hka.wrap(model).init(...))`"):
        jax.eval_shape(lambda tracers: in_shell(lambda: run(tracers)), abstract)
    return results[0], results[1]


def _skipping_initializers(blank: Any) -> Any:
    """Tracing random numbers is much of an abstract `init`, and tells us nothing."""

    def creator(next_creator: Any, shape: Any, dtype: Any, init: Any, context: Any) -> Any:
        return next_creator(shape, dtype, blank if initializers.is_haikus(init) else init)

    return creator

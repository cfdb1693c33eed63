"""`fast_init`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import partial_eval

from haiku_aux._core import calls
from haiku_aux._core.wrap import check_model, has_state
from haiku_aux._fast.run import run
from haiku_aux._fast.trace import eager_jaxpr, is_eager


def fast_init(model: Any, rng: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What `model.init(rng, *args, **kwargs)` returns, bit for bit, sooner.

    It traces `init` once, drops the part of the forward pass that no parameter or state needs, and
    compiles each distinct operation once. An array whose values nothing needs may be given as a
    `jax.ShapeDtypeStruct`.

    Raises:
        ValueError: if `init` needs the values of arrays to decide what to do.

    >>> model = hka.wrap(hk.transform(lambda x: hk.Linear(2)(x)))
    >>> params, aux = hka.split(hka.fast_init(model, jax.random.key(0), jnp.ones(3)))
    """
    check_model(model)
    if not is_eager():  # The enclosing `jit` or `vmap` decides how things run.
        return model.init(rng, *args, **kwargs)
    abstract, combine = calls.partition(args, kwargs, calls.is_abstract)
    traced: dict[str, Any] = {}

    def init(tracers: Any) -> list[Any]:
        args, kwargs = combine(tracers)
        trees = calls.params_and_state(model, model.init(rng, *args, **kwargs))
        # Lists keep Haiku's order of keys, which flattening a dict would sort.
        traced["names"] = [{module: list(bundle) for module, bundle in t.items()} for t in trees]
        values = [value for tree in trees for bundle in tree.values() for value in bundle.values()]
        outputs, traced["combine"] = calls.partition(values, {}, _is_tracer)
        return outputs

    with calls.tracing("`model.init`"):
        closed = eager_jaxpr(init, abstract)
    arguments = [*closed.consts, *abstract]
    whole = closed.jaxpr.replace(
        constvars=[], invars=[*closed.jaxpr.constvars, *closed.jaxpr.invars]
    )
    jaxpr, used = partial_eval.dce_jaxpr(whole, [True] * len(whole.outvars))
    arguments = [argument for argument, needed in zip(arguments, used) if needed]
    if any(map(calls.is_abstract, arguments)):
        raise ValueError(
            "Some parameter or state of this model depends on the values of its input, as the "
            "state of BatchNorm does. Pass real arrays, not `jax.ShapeDtypeStruct`."
        )
    values = iter(traced["combine"](map(jnp.asarray, run(jaxpr, arguments)))[0])
    params, state = (
        {module: {name: next(values) for name in names} for module, names in tree.items()}
        for tree in traced["names"]
    )
    return (params, state) if has_state(model) else params


def _is_tracer(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)

"""`fast_init`."""

import concurrent.futures
import os
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var
from jax.interpreters import partial_eval

from haiku_aux._core import calls
from haiku_aux._core.tracing import eager_calls, is_eager
from haiku_aux._core.wrap import check_model, has_state
from haiku_aux._fast.run import Runner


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
    threads = min(os.cpu_count() or 1, 16)
    with calls.tracing("`model.init`"), concurrent.futures.ThreadPoolExecutor(threads) as pool:
        params, state = _init(Runner(pool), model, rng, args, kwargs)
    return (params, state) if has_state(model) else params


def _init(runner: Runner, model: Any, rng: Any, args: Any, kwargs: Any) -> list[Any]:
    abstract, combine = calls.partition(args, kwargs, calls.is_abstract)
    traced: dict[str, Any] = {}

    def init(tracers: Any) -> list[Any]:
        args, kwargs = combine(tracers)
        with eager_calls(runner.foresee):
            trees = calls.params_and_state(model, model.init(rng, *args, **kwargs))
        # Lists keep Haiku's order of keys, which flattening a dict would sort.
        traced["names"] = [{module: list(bundle) for module, bundle in t.items()} for t in trees]
        values = [value for tree in trees for bundle in tree.values() for value in bundle.values()]
        outputs, traced["combine"] = calls.partition(values, {}, _is_tracer)
        return outputs

    closed = jax.make_jaxpr(init)(abstract)
    jaxpr = closed.jaxpr
    eqns, needed = _live(jaxpr)
    given = zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *abstract], strict=True)
    known = {var: value for var, value in given if var in needed}
    if any(map(calls.is_abstract, known.values())):
        raise ValueError(
            "Some parameter or state of this model depends on the values of its input, as the "
            "state of BatchNorm does. Pass real arrays, not `jax.ShapeDtypeStruct`."
        )
    values = iter(traced["combine"](map(jnp.asarray, runner.run(eqns, known, jaxpr.outvars)))[0])
    return [
        {module: {name: next(values) for name in names} for module, names in tree.items()}
        for tree in traced["names"]
    ]


def _live(jaxpr: Any) -> tuple[list[Any], set[Var]]:
    """The equations that the outputs need, and the variables that those read."""
    eqns, needed = [], {var for var in jaxpr.outvars if isinstance(var, Var)}
    for eqn in reversed(jaxpr.eqns):
        used = [var for var in eqn.outvars if var in needed]
        if not (used or eqn.effects):
            continue
        kept = [eqn]
        # A loop loses its dead parts. A jitted call stays whole, to compile just as it would have.
        if eqn.primitive.name != "jit" and len(used) < len(eqn.outvars):
            inputs = list({var: None for var in eqn.invars if isinstance(var, Var)})
            alone = jaxpr.replace(constvars=[], invars=inputs, outvars=used, eqns=kept)
            kept = partial_eval.dce_jaxpr(alone, [True] * len(used))[0].eqns
        eqns.extend(kept)
        needed.update(var for each in kept for var in each.invars if isinstance(var, Var))
    return eqns[::-1], needed


def _is_tracer(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)

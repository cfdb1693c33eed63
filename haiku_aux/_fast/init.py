"""`fast_init`."""

import concurrent.futures
import os
from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import partial_eval

from haiku_aux._capture import jax_internals, models
from haiku_aux._capture.models import AnyModel, Arguments
from haiku_aux._fast.runner import Runner
from haiku_aux._tree.paths import DictTree, by_key, from_keys

# With one of these on, eager JAX does more than compute values, or tracing is an error.
_DEBUG_SETTINGS = (
    "jax_check_tracer_leaks",
    "jax_debug_infs",
    "jax_debug_nans",
    "jax_disable_jit",
)
# A traced operation does not remember these, so the model must not change them as it runs.
_UNTRACED_SETTINGS = ("jax_default_device", "jax_enable_x64", *_DEBUG_SETTINGS)


class _NeedsEagerInit(BaseException):
    """Tracing would lose something. It is no `Exception`, so that a model does not catch it."""


def fast_init(model: AnyModel, rng: chex.PRNGKey | None, /, *args: object, **kwargs: object) -> Any:
    """What `model.init(rng, *args, **kwargs)` returns, bit for bit, sooner.

    It traces `init` once, drops the part of the forward pass that no parameter or state needs, and
    compiles each distinct operation once. An array whose values nothing needs may be given as a
    `jax.ShapeDtypeStruct`. If the model chooses devices or changes JAX's settings, or if one of
    JAX's debugging modes is on, it calls `model.init` instead.

    Raises:
        ValueError: if `init` needs the values of arrays to decide what to do.

    >>> model = hka.wrap(hk.transform(lambda x: hk.Linear(2)(x)))
    >>> params, aux = hka.split(hka.fast_init(model, jax.random.key(0), jnp.ones(3)))
    """
    models.check_model(model)
    arguments = Arguments(args, kwargs)
    if _can_trace():
        threads = min(os.cpu_count() or 1, 16)
        try:
            with concurrent.futures.ThreadPoolExecutor(threads) as pool:
                params, state = _trace_and_run(Runner(pool), model, rng, arguments)
            return models.as_init_result(model, params, state)
        except _NeedsEagerInit:
            pass
    if arguments.leaves(models.is_abstract):
        raise ValueError(
            "`fast_init` must call `model.init` here, because of the devices, settings or JAX "
            "transformation in use. Pass real arrays, not `jax.ShapeDtypeStruct`."
        )
    return model.init(rng, *args, **kwargs)


def _can_trace() -> bool:
    debugging = any(getattr(jax.config, name) for name in _DEBUG_SETTINGS)
    return jax_internals.is_eager() and not debugging and jax.sharding.get_abstract_mesh().empty


def _settings() -> list[object]:
    return [jax.sharding.get_abstract_mesh(), *[getattr(jax.config, n) for n in _UNTRACED_SETTINGS]]


def _trace_and_run(
    runner: Runner, model: AnyModel, rng: chex.PRNGKey | None, arguments: Arguments
) -> list[DictTree]:
    """The params and the state."""
    settings = _settings()
    traced_trees: list[DictTree] = []

    def check_operation(primitive: core.Primitive, args: Sequence[Any], params: Any) -> None:
        if _settings() != settings or jax_internals.chooses_devices(primitive, args, params):
            raise _NeedsEagerInit

    def init(tracers: Sequence[jax.Array]) -> list[jax.Array]:
        args, kwargs = arguments.replace_leaves(models.is_abstract, tracers)
        with jax_internals.tracing_like_eager(check_operation, runner.start_on_sampler):
            traced_trees.extend(models.params_and_state(model, model.init(rng, *args, **kwargs)))
        return [leaf for leaf in jax.tree.leaves(_values(traced_trees)) if _is_tracer(leaf)]

    abstract = arguments.leaves(models.is_abstract)
    with models.explaining_untraceable("`model.init`"):
        traced = jax.make_jaxpr(init)(abstract)
    jaxpr = traced.jaxpr
    if any(
        jax.dtypes.canonicalize_dtype(var.aval.dtype, True) != var.aval.dtype
        for var in jaxpr.outvars
    ):
        raise _NeedsEagerInit  # A constant that was made under an inner `jax.enable_x64`.

    eqns, needed = _live_equations(jaxpr)
    inputs = zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *abstract], strict=True)
    known = {var: value for var, value in inputs if var in needed}
    if any(map(models.is_abstract, known.values())):
        raise ValueError(
            "This `init` needs the values of its input: for state, as BatchNorm does, for a "
            "parameter, or for a side effect such as `jax.debug.print`. Pass real arrays, not "
            "`jax.ShapeDtypeStruct`."
        )
    results = map(jnp.asarray, runner.run(eqns, known, jaxpr.outvars))
    values = jax.tree.map(lambda x: next(results) if _is_tracer(x) else x, _values(traced_trees))
    return [from_keys(dict(zip(by_key(tree), own))) for tree, own in zip(traced_trees, values)]


def _values(trees: list[DictTree]) -> list[list[object]]:
    """Lists keep Haiku's order of keys, which flattening a dict would sort."""
    return [list(by_key(tree).values()) for tree in trees]


def _live_equations(jaxpr: core.Jaxpr) -> tuple[list[core.JaxprEqn], set[core.Var]]:
    """The equations that the outputs need, and the variables that those read."""
    live = []
    needed = {var for var in jaxpr.outvars if isinstance(var, core.Var)}
    for eqn in reversed(jaxpr.eqns):
        used = [var for var in eqn.outvars if var in needed]
        if not (used or eqn.effects):
            continue
        kept = [eqn]
        # A loop loses its dead parts. A jitted call stays whole, to compile just as it would have.
        if eqn.primitive is not core.primitives.jit_p and len(used) < len(eqn.outvars):
            inputs = list({var: None for var in eqn.invars if isinstance(var, core.Var)})
            alone = jaxpr.replace(constvars=[], invars=inputs, outvars=used, eqns=kept)
            trimmed, _ = partial_eval.dce_jaxpr(alone, [True] * len(used))
            kept = trimmed.eqns
        live.extend(kept)
        needed.update(var for each in kept for var in each.invars if isinstance(var, core.Var))
    return live[::-1], needed


def _is_tracer(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer)

"""`fast_init`."""

import concurrent.futures
import os
from typing import Any

import chex
import jax
from jax.extend import core

from haiku_aux._capture import hooks, jax_internals, models
from haiku_aux._capture.models import AnyModel, Arguments
from haiku_aux._fast import settings
from haiku_aux._fast.recorder import Recorder
from haiku_aux._fast.runner import Runner
from haiku_aux._tree.paths import DictTree, by_key, from_keys


def fast_init(model: AnyModel, rng: chex.PRNGKey | None, /, *args: object, **kwargs: object) -> Any:
    """What `model.init(rng, *args, **kwargs)` returns, bit for bit, sooner.

    It runs the model's Python code once, skips the part of the forward pass that no parameter or
    state needs, and compiles the rest in parallel. An array whose values nothing needs may be given
    as a `jax.ShapeDtypeStruct`. Under a JAX transformation, a mesh or one of JAX's debugging modes,
    it calls `model.init` instead.

    >>> model = hka.wrap(hk.transform(lambda x: hk.Linear(2)(x)))
    >>> params, aux = hka.split(hka.fast_init(model, jax.random.key(0), jnp.ones(3)))
    """
    models.check_model(model)
    arguments = Arguments(args, kwargs)
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    if jax_internals.is_eager() and not has_mesh and not settings.is_debugging():
        with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
            params, state = _init_lazily(Runner(pool), model, rng, arguments)
        return models.as_init_result(model, params, state)
    if arguments.leaves(models.is_abstract):
        raise ValueError(
            "`fast_init` must call `model.init` here, because of the mesh, debugging mode or JAX "
            "transformation in use. Pass real arrays, not `jax.ShapeDtypeStruct`."
        )
    return model.init(rng, *args, **kwargs)


def _init_lazily(
    runner: Runner, model: AnyModel, rng: chex.PRNGKey | None, arguments: Arguments
) -> list[DictTree]:
    """The params and the state."""
    recorder = Recorder(runner)
    inputs = list(map(recorder.input_without_values, arguments.leaves(models.is_abstract)))
    args, kwargs = arguments.replace_leaves(models.is_abstract, inputs)

    def init() -> Any:
        with hooks.watching_new_params(runner.work_ahead_on):
            return model.init(rng, *args, **kwargs)

    alternative = "real arrays, not `jax.ShapeDtypeStruct`" if inputs else "`model.init`"
    try:
        with models.explaining_untraceable(alternative), core.set_current_trace(recorder):
            result = models.in_empty_transform(init)
    finally:
        recorder.invalidate()  # JAX then explains any lazy array that the model has kept.

    # Flattening lists keeps Haiku's order of keys, which flattening the dicts would sort.
    trees = [by_key(tree) for tree in models.params_and_state(model, result)]
    leaves, structure = jax.tree.flatten([list(tree.values()) for tree in trees])
    values = jax.tree.unflatten(structure, recorder.compute(leaves))
    return [from_keys(dict(zip(tree, own))) for tree, own in zip(trees, values)]

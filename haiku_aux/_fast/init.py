"""`fast_init`."""

from typing import Any

import chex
import jax

from haiku_aux._capture import models
from haiku_aux._capture.models import AnyModel, Arguments
from haiku_aux._fast.lazily import run_lazily
from haiku_aux._tree.paths import Key, by_key, from_keys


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
    keys: list[list[Key]] = []

    def init(*inputs: jax.Array) -> list[list[object]]:
        """Lists keep Haiku's order of parameters, where JAX would sort the keys of a dict."""
        args, kwargs = arguments.replace_leaves(models.is_abstract, inputs)
        result = model.init(rng, *args, **kwargs)
        trees = [by_key(tree) for tree in models.params_and_state(model, result)]
        keys.extend(map(list, trees))
        return [list(tree.values()) for tree in trees]

    values = run_lazily(init, arguments.leaves(models.is_abstract), returns_every_parameter=True)
    params, state = (from_keys(dict(zip(*pair))) for pair in zip(keys, values))
    return models.as_init_result(model, params, state)

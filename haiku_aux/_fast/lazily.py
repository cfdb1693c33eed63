"""Runs a function of Haiku models, and computes only what its result needs."""

import concurrent.futures
import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from haiku_aux._capture import hooks, jax_internals, models
from haiku_aux._fast import settings
from haiku_aux._fast.recorder import Recorder
from haiku_aux._fast.runner import Runner

_MOST_THREADS = 16


def run_lazily(
    function: Callable[..., Any],
    abstract_inputs: Sequence[jax.ShapeDtypeStruct] = (),
    *,
    returns_every_parameter: bool,
) -> Any:
    """What `function(*abstract_inputs)` would return, bit for bit, if those had values.

    If it returns every parameter that it creates, their values are computed while it still runs.
    """
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    if has_mesh or settings.is_debugging() or not jax_internals.is_eager():
        if abstract_inputs:
            raise ValueError(
                "`fast_init` must call `model.init` here, because of the mesh, debugging mode or "
                "JAX transformation in use. Pass real arrays, not `jax.ShapeDtypeStruct`."
            )
        return function()

    alternative = "real arrays, not `jax.ShapeDtypeStruct`" if abstract_inputs else "`model.init`"
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        runner = Runner(pool)
        recorder = Recorder(runner)

        def record() -> Any:
            with contextlib.ExitStack() as stack:
                if returns_every_parameter:
                    stack.enter_context(hooks.watching_new_params(runner.work_ahead_on))
                return function(*map(recorder.input_without_values, abstract_inputs))

        try:
            with models.explaining_untraceable(alternative), core.set_current_trace(recorder):
                result = models.in_empty_transform(record)
        finally:
            recorder.invalidate()  # JAX then explains any lazy array that the model has kept.
        leaves, structure = jax.tree.flatten(result)
        return jax.tree.unflatten(structure, recorder.compute(leaves))

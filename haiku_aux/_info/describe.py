"""The aux of a model, without creating its parameters."""

import functools
from collections.abc import Sequence
from typing import Any

import haiku as hk
import jax
from jax.typing import DTypeLike

from haiku_aux._capture import models
from haiku_aux._capture.initializer_runs import (
    Initializer,
    InitializerRun,
    InitializerRunner,
    NextCreator,
)
from haiku_aux._capture.jax_internals import ShapesOnly, stand_in_for
from haiku_aux._capture.models import Arguments, Model
from haiku_aux._info import initializers
from haiku_aux._info.complete import ensure_wrapped
from haiku_aux._info.initializer_programs import InitializerProgram
from haiku_aux._tree.paths import DictTree, Tree, map_paths
from haiku_aux._tree.split import split


def describe(model: Model, /, *args: object, **kwargs: object) -> DictTree:
    """The aux of a wrapped or plain transformed model, with no parameter allocated.

    It takes the arguments of `init`, less the rng. Arrays may be `jax.ShapeDtypeStruct`; other
    arguments pass through untraced. A JAX array within an aux comes back as its shape and dtype.

    >>> model = hk.transform(lambda x: hk.Linear(10**6)(x))
    >>> hka.describe(model, jax.ShapeDtypeStruct((1, 10**6), "float32"))["linear"]["w"].size
    1000000000000
    """
    boxed, _ = abstract_init(model, Arguments(args, kwargs))
    _, aux = split(boxed)
    return aux


def abstract_init(model: Model, arguments: Arguments) -> tuple[DictTree, DictTree]:
    """The boxes and state of `init`, with a `jax.ShapeDtypeStruct` for each JAX array."""
    results: list[DictTree] = []

    def run(tracers: Sequence[jax.Array]) -> None:
        args, kwargs = arguments.replace_leaves(models.is_abstract, tracers)
        shapes_only = ShapesOnly()
        runner = _AbstractRunner(shapes_only)
        wrapped = ensure_wrapped(model, runner)

        def init() -> Any:
            with hk.custom_creator(runner.create_state, params=False, state=True):
                return wrapped.init(jax.random.key(0), *args, **kwargs)

        with shapes_only.active():
            result = models.in_empty_transform(init)
        results.extend(map(_without_tracers, models.params_and_state(model, result)))

    with models.explaining_untraceable("`hka.split(hka.wrap(model).init(...))`"):
        jax.eval_shape(run, arguments.leaves(models.is_abstract))
    params, state = results
    return params, state


def _without_tracers(tree: Tree) -> DictTree:
    of_type = functools.cache(stand_in_for)

    def stand_in(leaf: object) -> object:
        return of_type(jax.typeof(leaf)) if isinstance(leaf, jax.Array) else leaf

    return map_paths(lambda _, value: jax.tree.map(stand_in, value), tree)


class _AbstractRunner(InitializerRunner):
    """Skips Haiku's initializers, whose tracing is much of an abstract `init`, and reads others."""

    def __init__(self, shapes_only: ShapesOnly) -> None:
        self.shapes_only = shapes_only

    def call(self, run: InitializerRun) -> Any:
        if initializers.is_haikus(run.function):
            return self.shapes_only.blank(run.shape, run.dtype)
        program = InitializerProgram(run.function, run.shape, run.dtype)
        run.summary = program.mark()
        return jax.tree.map(self._as_tracer, program.result)

    def create_state(
        self,
        next_creator: NextCreator,
        shape: Sequence[int],
        dtype: DTypeLike,
        init: Initializer,
        context: hk.GetterContext,
    ) -> Any:
        """A creator that skips Haiku's initializers for state too."""
        is_skipped = initializers.is_haikus(init)
        return next_creator(shape, dtype, self.shapes_only.blank if is_skipped else init)

    def _as_tracer(self, leaf: Any) -> object:
        return self.shapes_only.blank(leaf.shape, leaf.dtype) if models.is_abstract(leaf) else leaf

    def before_casts(self, stored: object) -> object:
        return self.shapes_only.before_casts(stored)

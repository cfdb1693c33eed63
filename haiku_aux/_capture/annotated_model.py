"""Annotates a transformed model from outside, with our hooks outermost."""

from collections.abc import Callable
from typing import Any

from haiku_aux._capture import haiku_internals, hooks, models
from haiku_aux._capture.annotate import Annotator, Context, annotate
from haiku_aux._capture.attach import entering, scope_for
from haiku_aux._capture.creation_log import CreatedParam, CreationLog
from haiku_aux._capture.initializer_runs import PLAIN_RUNNER, InitializerRunner
from haiku_aux._capture.models import AnyModel, Arguments, Function, Model
from haiku_aux._capture.state import current_state, thread, using_state
from haiku_aux._tree.box import ParamAndAux
from haiku_aux._tree.paths import DictTree, Key, Tree

# The last pass of a wrapped `init`, over its boxes. It also gets the log and the arguments.
Finish = Callable[[DictTree, dict[Key, CreatedParam], Arguments], DictTree]


def is_wrapped(model: AnyModel) -> bool:
    """Whether `init` is known to annotate every parameter."""
    return hasattr(model.init, "_haiku_aux_wrapped")


def no_aux(context: Context) -> None:
    """An annotator for a wrap that has nothing to add."""


def annotated_model(
    model: Model,
    annotator: Annotator,
    finish: Finish | None = None,
    *,
    overrides: bool = False,
    runner: InitializerRunner = PLAIN_RUNNER,
) -> Model:
    """A model whose `init` boxes every parameter, and then passes them all through `finish`.

    Args:
        model: a transformed model.
        annotator: gives each parameter its aux.
        finish: the last pass.
        overrides: if the model is wrapped already, whether this annotator runs after the earlier
            ones, and not before them.
        runner: calls the initializers, unless an enclosing wrap has a runner of its own.
    """
    models.check_model(model)
    scope_for(annotator)  # This refuses a bad one now, and not at the first `init`.

    def annotated_init(init: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer = current_state()
        if outer and outer.rewrapping_scope:
            outer.rewrapping_scope.applies_last = True
        scope = scope_for(annotator)
        with entering(scope) as state:
            state = state._replace(
                depth=haiku_internals.transform_depth() + 1,
                log=CreationLog(),
                under_wrap=True,
                sees_final_path=state.sees_final_path or not haiku_internals.inside_lifted_init(),
                rewrapping_scope=scope if overrides else None,
                runner=runner if state.runner is PLAIN_RUNNER else state.runner,
            )
            with using_state(state), hooks.bypassing_jax_caches(init):
                params, model_state = models.params_and_state(model, init(*args, **kwargs))
            log = state.log.settle(params, state)
            boxed = _box_the_rest(params, log)
        if outer:
            outer.log.params.update(log)
        if finish:
            without_rng = Arguments(args[1:], {k: v for k, v in kwargs.items() if k != "rng"})
            boxed = finish(boxed, log, without_rng)
        return models.as_init_result(model, boxed, model_state)

    def around_init(init: Function, /, *args: object, **kwargs: object) -> Any:
        return models.in_empty_transform(lambda: annotated_init(init, args, kwargs))

    wrapped = models.rebuild(model, around_init=around_init, around_apply=_accepting_boxes)
    wrapped.init._haiku_aux_wrapped = True  # type: ignore[attr-defined]
    return wrapped


def _box_the_rest(params: Tree, log: dict[Key, CreatedParam]) -> DictTree:
    """Annotates the parameters that bypassed the creators, as those of a lifted Flax module do."""
    boxed = {module: dict(bundle) for module, bundle in params.items()}
    for (module, name), created in log.items():
        leaf = boxed[module][name]
        if not isinstance(leaf, ParamAndAux):
            dtype = getattr(leaf, "dtype", None)
            boxed[module][name] = annotate(created, f"{module}/{name}", name, dtype, leaf)
    return boxed


def _accepting_boxes(apply: Function, /, *args: object, **kwargs: object) -> Any:
    """Lets `apply` take the boxes that `hk.lift` returns during the `init` of a plain model."""
    if thread.state or not haiku_internals.inside_any_init():
        return apply(*args, **kwargs)
    with entering():
        return apply(*args, **kwargs)

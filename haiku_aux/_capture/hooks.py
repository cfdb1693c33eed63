"""Our creator, getter and method interceptor. One set serves all the nested scopes."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import haiku as hk
import jax
from jax.typing import DTypeLike

from haiku_aux._capture import haiku_internals, jax_internals
from haiku_aux._capture.annotate import annotate
from haiku_aux._capture.creation_log import CreatedParam, CreationLog
from haiku_aux._capture.initializer_runs import Initializer, NextCreator, create_and_observe
from haiku_aux._capture.state import (
    AnnotationScope,
    Caller,
    HookState,
    current_state,
    thread,
    using_state,
)
from haiku_aux._errors import OrderingError
from haiku_aux._tree.box import ParamAndAux, refuse_use_as_array, unbox
from haiku_aux._tree.paths import Tree, map_paths

# JAX's caches ignore Haiku's hooks, but respect this.
_jax_cache_key = jax.make_user_context(default_value=None)
_NOTHING = contextlib.nullcontext()


def bypassing_jax_caches(function: Any) -> contextlib.AbstractContextManager[object]:
    """Makes a jitted `init` or `apply` run our hooks, and keeps that trace from other callers."""
    return _NOTHING if haiku_internals.always_runs_python(function) else _jax_cache_key(object())


def _using_jax_caches() -> contextlib.AbstractContextManager[object]:
    """Ends the bypass once the model is really running, or each operation would compile anew."""
    return _NOTHING if _jax_cache_key.value is None else _jax_cache_key(None)


@dataclasses.dataclass
class _Watcher:
    """A creator that changes nothing and knows boxes, so that it may stand outside our hooks."""

    notify: Callable[[object], None]

    def __call__(self, next_creator: NextCreator, *arguments: Any) -> Any:
        shape, dtype, init, _ = arguments
        stored = next_creator(shape, dtype, init)
        self.notify(unbox(stored))
        return stored


def watching_new_params(notify: Callable[[object], None]) -> contextlib.AbstractContextManager[Any]:
    """Shows `notify` the value of each parameter that is created in this block."""
    return hk.custom_creator(_Watcher(notify))


@contextlib.contextmanager
def installed() -> Iterator[None]:
    """Installs the hooks, which must be outermost to decide what is stored."""
    outer_hooks = [hook for hook in haiku_internals.parameter_hooks() if type(hook) is not _Watcher]
    if outer_hooks:
        name = getattr(outer_hooks[0], "__qualname__", outer_hooks[0])
        raise OrderingError(
            f"The hook {name!r} is installed outside haiku_aux's, so it would see ParamAndAux "
            "boxes in place of arrays. Reorder them, with `hka.attach` outside "
            "`hk.custom_creator` and `hk.custom_getter`, or use `hka.wrap` on the outermost "
            "transform, which works with hooks in any order."
        )
    try:
        with hk.custom_creator(_create), hk.custom_getter(_get), hk.intercept_methods(_intercept):
            yield
    except (TypeError, ValueError) as error:
        # JAX's primitives reject a box without touching it, so it had no chance to explain.
        for value in jax_internals.rejected_arguments(error):
            if isinstance(value, ParamAndAux):
                refuse_use_as_array(value)
        raise


def _create(
    next_creator: NextCreator,
    shape: Sequence[int],
    dtype: DTypeLike,
    init: Initializer,
    context: hk.GetterContext,
) -> Any:
    state = current_state()
    if not (state and hk.running_init()):
        return next_creator(shape, dtype, init)
    with _using_jax_caches():
        param, initializer_run = create_and_observe(state.runner, next_creator, shape, dtype, init)
        param = unbox(param)
        if param is hk.DO_NOT_STORE or param is None:
            return param

        module_name = hk.current_name()
        name = context.full_name.removeprefix(f"{module_name}/")
        created = CreatedParam(
            state=state,
            layer_shape=tuple(map(int, context.original_shape)),
            requested_initializer=context.original_init,
            initializer_run=initializer_run,
            module=context.module,
        )
        state.log.record_creation((module_name, name), created, param)
        if not any(scope.annotator for scope in state.scopes):
            return param

        haiku_internals.hide_boxes_from_get_params()
        full_name = (context.lifted_prefix_name or "") + context.full_name
        return annotate(created, full_name, name, context.original_dtype, param)


def _get(next_getter: Callable[[Any], Any], value: object, context: hk.GetterContext) -> Any:
    param = unbox(value)
    state = current_state()
    if state:
        state.log.record_read(context.full_name)
    _notice_parallel_stacks(param)
    return next_getter(param)


def _notice_parallel_stacks(param: object) -> None:
    """The layers of a lifted stack run side by side if `vmap` hands them to the inner `apply`."""
    state = thread.state
    if not (state and state.cache.lifted_stacks):
        return
    whole, mapped_axes = jax_internals.before_vmap(param)
    _, stacks = state.cache.lifted_stacks.get(id(whole), (None, ()))
    for stack in stacks[:mapped_axes]:
        stack.kind = "parallel"
        stack.is_leading = True


def _intercept(
    next_method: Callable[..., Any],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    context: hk.MethodContext,
) -> Any:
    if context.method_name == "params_dict":  # It bypasses getters.
        return {path: unbox(leaf) for path, leaf in next_method(*args, **kwargs).items()}
    state, module = current_state(), context.module
    is_lift = haiku_internals.is_lift(module) and context.method_name == "__call__"
    if not (state and hk.running_init()):
        result = next_method(*args, **kwargs)
        if is_lift:  # An inner `layer_stack` gets its parameters here, before any getter does.
            for param in jax.tree.leaves(result):
                _notice_parallel_stacks(param)
        return result
    if is_lift:
        return _run_lift(state, module, functools.partial(next_method, *args, **kwargs))

    if state.under_wrap and context.method_name == "__init__":
        state.cache.constructed_in[id(module)] = module, state.scopes
    callers = state.callers
    if not any(caller.module is module for caller in callers):
        callers = (*callers, Caller(state.prefix, module))

    # This runs for every method of every module, so it spares itself `using_state`.
    thread.state = state._replace(
        scopes=_scopes_within(module, state), callers=callers, method_class=context.orig_class
    )
    try:
        with _using_jax_caches():
            return next_method(*args, **kwargs)
    finally:
        thread.state = state


def _scopes_within(module: hk.Module, state: HookState) -> tuple[AnnotationScope, ...]:
    """A module stays under the scopes that it was constructed in, even once they have closed."""
    _, own_scopes = state.cache.constructed_in.get(id(module), (None, ()))
    if own_scopes == state.scopes:
        return own_scopes
    kept = [scope for scope in state.scopes if scope.is_open or scope in own_scopes]
    return (*kept, *[scope for scope in own_scopes if scope not in kept])


def _run_lift(
    state: HookState, lifter: hk.Module, call: Callable[[], tuple[Tree, Tree]]
) -> tuple[Tree, Tree]:
    """Runs a lifted `init` with a log of its own, and then adds that to the enclosing log."""
    prefix = haiku_internals.lift_prefix(lifter)
    log = CreationLog()
    inner_state = state._replace(
        depth=haiku_internals.transform_depth() + 1,
        log=log,
        lifts=(*state.lifts, lifter.module_name),
        prefix=state.prefix + prefix,
        rewrapping_scope=None,
    )
    with using_state(inner_state), bypassing_jax_caches(haiku_internals.lifted_function(lifter)):
        boxed, model_state = call()

    # The lift has stored the boxes. The model itself gets plain arrays, as it does in `apply`.
    params = map_paths(lambda _, leaf: unbox(leaf), boxed)
    log.follow_transparent_renaming(lifter, params, callers=len(state.callers))
    settled = log.settle(params, state, haiku_internals.kind_of_lifted_stack(lifter))
    for (module, name), created in settled.items():
        earlier = state.log.params.get((prefix + module, name))
        if earlier and len(earlier.stacks) == len(created.stacks):
            created = created._replace(stacks=earlier.stacks)  # The stack is called again.
        state.log.params[prefix + module, name] = created
        if any(stack.kind == "unknown" for stack in created.stacks):
            param = params[module][name]
            state.cache.lifted_stacks[id(param)] = param, created.stacks
    return params, model_state

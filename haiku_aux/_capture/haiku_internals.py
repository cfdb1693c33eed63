"""Everything that we take from Haiku's private modules. `tests/test_internals.py` pins it."""

import contextlib
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import haiku as hk
import jax
from haiku._src import base, layer_stack, lift, mixed_precision, module, summarise

from haiku_aux._tree.box import unbox

_HARMLESS_HOOKS = (
    mixed_precision._mixed_precision_creator,
    mixed_precision._mixed_precision_getter,
)


def transform_depth() -> int:
    """How many calls of an `init` or `apply` enclose the caller."""
    return len(base.context_stack)


def inside_any_init() -> bool:
    """Whether any enclosing call is an `init`; `hk.running_init` sees only the innermost."""
    return any(not frame.params_frozen for frame in base.frame_stack)


def inside_tabulate() -> bool:
    """Whether `hk.experimental.tabulate` is applying the result of an `init` that it ran."""
    hooks = module.interceptor_stack
    return any(getattr(hook, "func", None) is summarise.log_used_modules for hook in hooks)


def unbox_stored_params() -> None:
    """Unboxes each parameter that the enclosing transforms hold."""
    for frame in base.frame_stack:
        for bundle in frame.params.values():
            bundle.update({name: unbox(value) for name, value in bundle.items()})


class _ContextThatHidesBoxes(base.HaikuContext):
    """Gives `hk.get_params()` plain arrays. `init` collects its result once the context ended."""

    __slots__ = ()

    def collect_params(self) -> Any:
        params = super().collect_params()
        if self in base.context_stack:
            for bundle in params.values():
                bundle.update({name: unbox(value) for name, value in bundle.items()})
        return params


def hide_boxes_from_get_params() -> None:
    """Makes `hk.get_params()` unbox, for the rest of the enclosing `init` and `apply` calls."""
    for context in base.context_stack:
        context.__class__ = _ContextThatHidesBoxes


def transform_token() -> object:
    """An object that can be weakly referenced, and lives as long as this `init` or `apply`."""
    return base.current_context()._HaikuContext__expected_stack  # type: ignore[attr-defined]


def parameter_hooks() -> list[Callable[..., object]]:
    """The installed creators and getters, less those of Haiku's mixed precision."""
    hooks = [*base.param_creator_stack, *base.param_getter_stack]
    return [hook for hook in hooks if hook not in _HARMLESS_HOOKS]


def add_innermost_creator(next_creator: Any, creator: Callable[..., object]) -> None:
    """Puts `creator` after all the others, for the one parameter that is being created."""
    position = next_creator.__code__.co_freevars.index("stack")
    next_creator.__closure__[position].cell_contents.push(creator)


def allowing_jax_transform() -> contextlib.AbstractContextManager[object]:
    """Tells Haiku's optional check that the enclosing JAX transformation is deliberate."""
    return base.push_jax_trace_level()


def _running_calls(code: types.CodeType) -> Iterator[Mapping[str, Any]]:
    """The local variables of each enclosing call of a function, innermost first."""
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if frame.f_code is code:
            yield frame.f_locals
        frame = frame.f_back


def kind_of_enclosing_scan(length: int) -> str:
    """The kind of stack that an `hk.scan` of this length runs, if it passes arrays along."""
    for scan in _running_calls(hk.scan.__code__):
        if scan["length"] == length and jax.tree.leaves(scan["init"]):
            return "reversed" if scan["reverse"] else "sequential"
    return "unknown"


def kind_of_lifted_stack(lifter: hk.Module) -> str:
    """The kind of stack that a running lift makes, if it makes one."""
    if not _is_layer_stack(lifter):
        return "unknown"
    call = next(_running_calls(layer_stack._LayerStack.__call__.__code__))
    return "reversed" if call["reverse"] else "sequential"


def is_lift(instance: object) -> bool:
    """Whether this is the hidden module behind `hk.lift` and `hk.layer_stack`."""
    return type(instance) is lift.LiftingModule


def inside_lifted_init() -> bool:
    """Whether a lift is running its `init`, so that names and shapes may yet change."""
    stacks = (frame.module_stack for frame in base.frame_stack)
    return any(stack and is_lift(stack.peek().module) for stack in stacks)


def lift_prefix(lifter: Any) -> str:
    """What a lift puts before the names of the modules inside it."""
    return f"{lifter.prefix_name}/" if lifter.prefix_name else ""


def lifted_function(lifter: Any) -> Callable[..., object]:
    """The `init` function that was given to a lift."""
    function = lifter._init_fn
    if getattr(function, "__code__", None) in lift.add_state_to_init_fn.__code__.co_consts:
        return inspect.getclosurevars(function).nonlocals["init_fn"]
    return function


def always_runs_python(init: Callable[..., object]) -> bool:
    """Whether `init` is made of Haiku's and our own functions alone, so that no cache skips it."""
    if not inspect.isfunction(init):
        return False
    home = init.__globals__.get("__name__", "")
    if not home.startswith("haiku."):
        return home.startswith("haiku_aux.")
    # `hk.with_empty_state` and the like close over another model, which may be jitted.
    captured = [cell.cell_contents for cell in init.__closure__ or ()]
    inner_models = [value for value in captured if isinstance(value, tuple)]
    return all(always_runs_python(model.init) for model in inner_models if hasattr(model, "init"))


def _is_layer_stack(lifter: Any) -> bool:
    """Whether this lift is that of `hk.layer_stack`."""
    name = getattr(lifter._init_fn, "__qualname__", "")
    return name == "_LayerStack.__call__.<locals>.scanned_init_fn"


def unstacked_names(
    lifter: Any, stacked: Iterable[str], flat: Iterable[str]
) -> list[dict[str, str]] | None:
    """For each layer of a transparent `layer_stack`, the new name of each module; else None."""
    if not _is_layer_stack(lifter):
        return None
    stack = inspect.getclosurevars(lifter._init_fn).nonlocals["self"]
    if stack._transparency_map is None:
        return None
    # Haiku lists every layer of one module, then of the next, in sorted order.
    old, new = sorted(set(stacked)), list(flat)
    return [dict(zip(old, new[layer :: stack._count])) for layer in range(stack._count)]

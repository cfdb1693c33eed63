"""Everything that we take from Haiku's private modules. `tests/test_internals.py` pins it."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from haiku._src import base, lift, mixed_precision, module, summarise

_HARMLESS_HOOKS = (
    mixed_precision._mixed_precision_creator,
    mixed_precision._mixed_precision_getter,
)


def transform_depth() -> int:
    """How many calls of an `init` or `apply` enclose the caller."""
    return len(base.context_stack)


def initializing() -> bool:
    """Whether any enclosing call is an `init`; `hk.running_init` sees only the innermost."""
    return any(not frame.params_frozen for frame in base.frame_stack)


def tabulating() -> bool:
    """Whether `hk.experimental.tabulate` is applying the result of an `init` that it ran."""
    hooks = module.interceptor_stack
    return any(getattr(hook, "func", None) is summarise.log_used_modules for hook in hooks)


def map_stored(function: Callable[[Any], Any]) -> None:
    """Replaces each parameter that the enclosing transforms hold."""
    for frame in base.frame_stack:
        for bundle in frame.params.values():
            bundle.update({name: function(value) for name, value in bundle.items()})


def anchor() -> object:
    """An object that can be weakly referenced, and lives as long as this `init` or `apply`."""
    return base.current_context()._HaikuContext__expected_stack  # type: ignore[attr-defined]


def parameter_hooks() -> list[Callable[..., Any]]:
    """The installed creators and getters, less those of Haiku's mixed precision."""
    hooks = [*base.param_creator_stack, *base.param_getter_stack]
    return [hook for hook in hooks if hook not in _HARMLESS_HOOKS]


def is_lift(instance: object) -> bool:
    """Whether this is the hidden module behind `hk.lift` and `hk.layer_stack`."""
    return type(instance) is lift.LiftingModule


def lifting() -> bool:
    """Whether a lift is running its `init`, so that names and shapes may yet change."""
    stacks = (frame.module_stack for frame in base.frame_stack)
    return any(stack and is_lift(stack.peek().module) for stack in stacks)


def lift_prefix(lifter: Any) -> str:
    """What a lift puts before the names of the modules inside it."""
    return f"{lifter.prefix_name}/" if lifter.prefix_name else ""


def lifted_function(lifter: Any) -> Callable[..., Any]:
    """The `init` function that was given to a lift."""
    function = lifter._init_fn
    if getattr(function, "__code__", None) in lift.add_state_to_init_fn.__code__.co_consts:
        return inspect.getclosurevars(function).nonlocals["init_fn"]
    return function


def unstacked_names(
    lifter: Any, stacked: Iterable[str], flat: Iterable[str]
) -> list[dict[str, str]] | None:
    """For each layer of a transparent `layer_stack`, the new name of each module; else None."""
    function = lifter._init_fn
    if getattr(function, "__qualname__", "") != "_LayerStack.__call__.<locals>.scanned_init_fn":
        return None
    stack = inspect.getclosurevars(function).nonlocals["self"]
    if stack._transparency_map is None:
        return None
    # Haiku lists every layer of one module, then of the next, in sorted order.
    old, new = sorted(set(stacked)), list(flat)
    return [dict(zip(old, new[layer :: stack._count])) for layer in range(stack._count)]

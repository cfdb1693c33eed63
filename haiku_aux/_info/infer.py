"""The default annotator, and the two ways to teach it: `register` and `tag`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import haiku as hk

from haiku_aux._core import internals
from haiku_aux._core.attach import note
from haiku_aux._core.site import Context, Site
from haiku_aux._info import initializers
from haiku_aux._info.fields import with_fields
from haiku_aux._info.record import Info, ModuleInfo, evolve, module_info

Rule = Callable[[Context], Mapping[str, Any] | None]

rules: dict[type, Rule] = {}


def register(module_class: type[hk.Module], rule: Rule) -> None:
    """Teaches `infer` the parameters of a module class and of its subclasses.

    `rule(ctx)` returns the fields that `tag` takes, or None to leave a parameter to the rules of
    the base classes. Registering a class again replaces its rule.

    >>> class Gain(hk.Module):
    ...     def __call__(self, x):
    ...         return x * hk.get_parameter("g", x.shape[-1:], init=jnp.ones)
    >>> hka.register(Gain, lambda ctx: {"role": "other"} if ctx.name == "g" else None)
    >>> hka.describe(hk.transform(lambda x: Gain()(x)), jnp.ones(3))
    {'gain': {'g': Info('gain/g', role='other', shape=(3,))}}
    """
    if not (isinstance(module_class, type) and issubclass(module_class, hk.Module)):
        raise TypeError(f"`register` takes a subclass of hk.Module, not {module_class!r}.")
    if not callable(rule):
        raise TypeError(
            f"The rule for {module_class.__name__} must be a function of a Context, such as "
            "`lambda ctx: {'role': 'bias'} if ctx.name == 'b' else None`."
        )
    rules[module_class] = rule


@dataclasses.dataclass(frozen=True)
class _Tag:
    names: tuple[str, ...]
    fields: dict[str, Any]


@contextlib.contextmanager
def tag(*names: str, **fields: Any) -> Iterator[None]:
    """Sets fields on the `Info` of each parameter created in this block, or just those so named.

    `role`, `fan_in_axes`, `fan_out_axes` and `axes` set those fields, and count the axes of one
    layer. Any other keyword goes to `tags`. The inner block wins. Without `wrap` it does nothing.

    >>> def forward(x):
    ...     with hka.tag("w", group="head"):
    ...         return hk.Linear(2)(x)
    >>> hka.describe(hk.transform(forward), jnp.ones(3))["linear"]["w"].tags
    {'group': 'head'}
    """
    if not all(isinstance(name, str) for name in names) or not fields:
        raise TypeError(
            "`tag` takes parameter names, then at least one field: `tag('w', group='head')`."
        )
    with note(_Tag(names, fields)):
        yield


def infer(ctx: Context) -> Info:
    """The annotator that `wrap` uses by default: an `Info`, from class rules and open tags."""
    site = ctx._site
    if not site.final and internals.lifting():
        raise ValueError(
            f"{ctx.full_name!r} is created inside a lift or a layer_stack, where only `wrap` can "
            "see its final path and stack axes. Use `hka.wrap` on the outermost transform."
        )
    bundle = ctx.full_name[: -len(ctx.name) - 1]
    info = evolve(
        path=ctx.full_name,
        shape=ctx.shape,
        axes=(None,) * len(ctx.shape),
        order=ctx._rank,
        module=None if ctx.module is None else module_info(bundle, type(ctx.module)),
        parents=ancestry(site, ctx.module),
        init=initializers.digest(ctx.init, ctx.shape),
    )
    for cls in type(ctx.module).__mro__:
        if cls in rules and (fields := rules[cls](ctx)) is not None:
            if not isinstance(fields, dict | Mapping):
                raise TypeError(
                    f"The rule for {cls.__name__} gave {fields!r} for {ctx.full_name!r}. "
                    "Return a dict of fields, such as {'role': 'bias'}, or None."
                )
            info = with_fields(info, fields, "rule")
            break
    for layer in site.layers:
        if isinstance(said := layer.note, _Tag) and (not said.names or ctx.name in said.names):
            info = with_fields(info, said.fields, "tag")
    return place(info, bundle, ctx.name, ctx.param)


def ancestry(
    site: Site, owner: Any, copies: tuple[tuple[int, int], ...] = ()
) -> tuple[ModuleInfo, ...]:
    """The callers as plain data. In a transparent stack, `[layer]` tells their copies apart."""
    parents = []
    for index, (prefix, caller) in enumerate(site.callers):
        if caller is not owner:
            name = prefix + getattr(caller, "module_name", "")
            for outside, layer in copies:
                name += f"[{layer}]" if index >= outside else ""
            parents.append(module_info(name, type(caller)))
    return tuple(parents)


def place(info: Info, bundle: str, name: str, param: Any, **changes: Any) -> Info:
    """Fits a record to the array that is stored. Doing so twice changes nothing."""
    shape = getattr(param, "shape", None)
    if shape != info.shape:
        info = _reshaped(info, shape)
    rank = len(info.stack_shape)
    changes["stacks"] = (changes.get("stacks", ()) + (0,) * rank)[:rank]
    if bundle != "~" and not (info.module and info.module.name == bundle):
        changes["module"] = ModuleInfo(bundle, info.module.classes if info.module else ())
    return evolve(
        info, path=f"{bundle}/{name}", dtype=getattr(param, "dtype", info.dtype), **changes
    )


def _reshaped(info: Info, shape: tuple[int, ...] | None) -> Info:
    layer = info.layer_shape
    if shape is None or (extra := len(shape) - len(layer)) < 0 or shape[extra:] != layer:
        # We cannot tell which stored axis is which, so only a role that the user gave still holds.
        shape = info.shape if shape is None else shape
        info = info if info.source == "tag" else evolve(info, role="unknown", source=None)
        return evolve(
            info,
            shape=shape,
            stack_shape=(),
            axes=(None,) * len(shape),
            fan_in_axes=(),
            fan_out_axes=(),
        )
    shift = extra - len(info.stack_shape)
    return evolve(
        info,
        shape=shape,
        stack_shape=shape[:extra],
        axes=(None,) * extra + info.axes[len(info.stack_shape) :],
        fan_in_axes=tuple(axis + shift for axis in info.fan_in_axes),
        fan_out_axes=tuple(axis + shift for axis in info.fan_out_axes),
    )

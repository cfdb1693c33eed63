"""The default annotator, and the two ways to teach it: `register` and `tag`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping

import haiku as hk

from haiku_aux._capture import haiku_internals
from haiku_aux._capture.annotate import Context
from haiku_aux._capture.attach import noting
from haiku_aux._capture.creation_log import CreatedParam
from haiku_aux._capture.state import Note
from haiku_aux._errors import suggestion
from haiku_aux._info.axes import fit_to_array
from haiku_aux._info.fields import with_fields
from haiku_aux._info.initializers import describe_initializer
from haiku_aux._info.marks import marks_at_creation
from haiku_aux._info.record import BLANK_INFO, Info, ModuleInfo, module_info, replace

Rule = Callable[[Context], Mapping[str, object] | None]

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
class _TagNote(Note):
    names: tuple[str, ...]
    fields: dict[str, object]

    def check_used(self, names: set[str]) -> None:
        unused = [name for name in self.names if name not in names]
        if unused:
            raise ValueError(
                f"No parameter named {unused[0]!r} is created in the block of "
                f"`tag({unused[0]!r}, {', '.join(self.fields)}=...)`. "
                + suggestion(unused[0], names)
            )


@contextlib.contextmanager
def tag(*names: str, **fields: object) -> Iterator[None]:
    """Sets fields on the `Info` of each parameter created in this block, or just those so named.

    `role`, `fan_in_axes`, `fan_out_axes` and `axes` set those fields, and count the axes of one
    layer. Any other keyword goes to `tags`. The inner block wins. Without `wrap` it does nothing.

    Raises:
        ValueError: when `init` ends, if no parameter of the block had one of the names.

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
    with noting(_TagNote(names, fields)):
        yield


def infer(ctx: Context) -> Info:
    """The annotator that `wrap` uses by default: an `Info`, from class rules and open tags.

    To keep a value of your own as well, return both: `lambda ctx: (hka.infer(ctx), value)`.
    """
    created = ctx._created
    if not created.state.sees_final_path and haiku_internals.inside_lifted_init():
        raise ValueError(
            f"{ctx.full_name!r} is created inside a lift or a layer_stack, where only `wrap` can "
            "see its final path and stack axes. Use `hka.wrap` on the outermost transform."
        )
    module_name = ctx.full_name.removesuffix(f"/{ctx.name}")
    init, initializer_mark = describe_initializer(created.initializer_run)
    info = replace(
        BLANK_INFO,
        path=ctx.full_name,
        shape=ctx.shape,
        axes=(None,) * len(ctx.shape),
        order=ctx._rank,
        module=None if ctx.module is None else module_info(module_name, type(ctx.module)),
        parents=parents_of(created),
        init=init,
        marks=(initializer_mark, *marks_at_creation(ctx)),
    )
    info = _apply_class_rule(info, ctx)
    for scope in created.state.scopes:
        note = scope.note
        if isinstance(note, _TagNote) and (not note.names or ctx.name in note.names):
            info = with_fields(info, note.fields, "tag")
    return fit_to_array(info, module_name, ctx.name, ctx.param)


def _apply_class_rule(info: Info, ctx: Context) -> Info:
    """Applies the first rule that answers, going from the module's class to its bases."""
    for cls in type(ctx.module).__mro__:
        fields = rules[cls](ctx) if cls in rules else None
        if fields is None:
            continue
        if not isinstance(fields, dict | Mapping):
            raise TypeError(
                f"The rule for {cls.__name__} gave {fields!r} for {ctx.full_name!r}. "
                "Return a dict of fields, such as {'role': 'bias'}, or None."
            )
        return with_fields(info, fields, "rule")
    return info


def parents_of(created: CreatedParam) -> tuple[ModuleInfo, ...]:
    """The callers as plain data. In a transparent stack, `[layer]` tells their copies apart."""
    parents = []
    for depth, caller in enumerate(created.state.callers):
        if caller.module is created.module:
            continue
        name = caller.prefix + getattr(caller.module, "module_name", "")
        for place in created.transparent_layers:
            if depth >= place.callers_outside:
                name += f"[{place.layer}]"
        parents.append(module_info(name, type(caller.module)))
    return tuple(parents)

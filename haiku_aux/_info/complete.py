"""`wrap`, and its last pass, which gives each `Info` what is known only when `init` ends."""

import functools
from collections.abc import Iterator

from haiku_aux._capture.annotate import Annotator
from haiku_aux._capture.annotated_model import annotated_model, is_wrapped, no_aux
from haiku_aux._capture.creation_log import CreatedParam, Stack
from haiku_aux._capture.initializer_runs import PLAIN_RUNNER, InitializerRunner
from haiku_aux._capture.models import Arguments, Model, check_model
from haiku_aux._info.axes import fit_to_array, without_layout
from haiku_aux._info.infer import infer, parents_of
from haiku_aux._info.lookup import infos_in, map_infos
from haiku_aux._info.record import Info, replace
from haiku_aux._tree.box import ParamAndAux, box, flatten_box
from haiku_aux._tree.paths import DictTree, Key


def wrap(transformed: Model, annotator: Annotator = infer) -> Model:
    """The same kind of transformed model, whose `init` gives every parameter an aux.

    Our hooks go outermost, so the model's own creators and getters work in any order. State is
    never boxed, and `apply` computes exactly what it did. If the model is wrapped already, the new
    annotator runs last, with the earlier aux as `ctx.aux`.

    >>> model = hka.wrap(hk.transform(lambda x: hk.Linear(2)(x)))
    >>> params, aux = hka.split(model.init(jax.random.key(0), jnp.ones(3)))
    >>> aux["linear"]["w"]
    Info('linear/w', role='weight', shape=(3, 2), fan_in_axes=(0,), fan_out_axes=(1,))
    """
    return annotated_model(transformed, annotator, complete_infos, overrides=True)


def ensure_wrapped(model: Model, runner: InitializerRunner = PLAIN_RUNNER) -> Model:
    """The model with its own aux if it has any, and else with an `Info` for each parameter."""
    check_model(model)
    if not is_wrapped(model):
        return annotated_model(model, infer, complete_infos, runner=runner)
    return model if runner is PLAIN_RUNNER else annotated_model(model, no_aux, runner=runner)


def complete_infos(boxed: DictTree, log: dict[Key, CreatedParam], _: Arguments) -> DictTree:
    """Gives each `Info` its final path, its stack axes and its place in the order."""
    first_in_stack: dict[Stack, int] = {}
    for order, ((module, name), created) in enumerate(log.items()):
        leaf = boxed[module][name]
        stacks = tuple([first_in_stack.setdefault(stack, order) for stack in created.stacks])
        complete = functools.partial(_complete, (module, name), leaf.param, created, order, stacks)
        aux = leaf.aux
        if not isinstance(aux, Info):
            _refuse_hidden_infos(leaf, complete)
        boxed[module][name] = box(leaf.param, map_infos(complete, aux), f"{module}/{name}")
    return boxed


def _complete(
    key: Key, param: object, created: CreatedParam, order: int, stacks: tuple[int, ...], info: Info
) -> Info:
    info = fit_to_array(info, *key, param)
    if not all(stack.is_leading for stack in created.stacks):
        info = without_layout(info, info.shape)
    changes: dict[str, object] = {"order": order}
    if len(stacks) == len(info.stack_shape):
        changes.update(stacks=stacks, stack_kinds=tuple([stack.kind for stack in created.stacks]))
    if created.marks:
        changes["marks"] = tuple(dict.fromkeys((*info.marks, *created.marks)))
    if created.transparent_layers:
        changes["parents"] = parents_of(created)
    return replace(info, **changes)


def _refuse_hidden_infos(leaf: ParamAndAux, complete: functools.partial[Info]) -> None:
    """An `Info` that we cannot reach would keep the shape and the path of a single layer."""
    _, skeleton = flatten_box(leaf)
    reachable = {id(info) for info in infos_in(leaf.aux)}
    for info in _infos_in_fingerprint(skeleton.key):
        if id(info) not in reachable and complete(info) != info:
            raise TypeError(
                f"The aux of {info.path!r} holds an Info where haiku_aux cannot reach it to add "
                "its stack axes and final path. Keep the Info in a tuple, a dict or a dataclass."
            )


def _infos_in_fingerprint(key: object) -> Iterator[Info]:
    if isinstance(key, Info):
        yield key
    elif isinstance(key, tuple | frozenset):
        for part in key:
            yield from _infos_in_fingerprint(part)

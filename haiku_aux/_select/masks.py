"""Applies selectors to whole trees: `mask` and `retag`."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from haiku_aux._errors import naming_parameter
from haiku_aux._info.fields import with_fields
from haiku_aux._info.lookup import find_info, map_infos, require_infos
from haiku_aux._info.marks import RETAGGED, mark_data, with_mark
from haiku_aux._info.record import Info
from haiku_aux._info.tags import Tags
from haiku_aux._select.conditions import Condition
from haiku_aux._select.selectors import (
    Selector,
    as_where,
    for_whole_parameter,
    pending_conditions,
    refuse_to_guess,
)
from haiku_aux._tree.paths import DictTree, DictTreeOf, Tree, items, map_paths

LayerMask = DictTreeOf[bool | np.ndarray]  # An array where just some layers of a stack are chosen.


def _check_conditions(conditions: Iterable[Condition], aux: Tree, about: str) -> None:
    found = (find_info(path, value) for path, value in items(aux))
    infos = [info for info in found if info]
    for condition in conditions:
        mistake = condition.find_mistake(infos)
        if mistake:
            raise ValueError(
                f"Part of {about} matches no parameter, or not clearly. {mistake} If the selector "
                "serves several models, call `.optional()` on that `where`."
            )


@contextlib.contextmanager
def checking_selectors(aux: Tree) -> Iterator[None]:
    """Checks the spelling of the selectors that a user's function calls in this block."""
    called: dict[str, Condition] = {}
    token = pending_conditions.set(called)
    try:
        yield
    finally:
        pending_conditions.reset(token)
    if called:
        _check_conditions(called.values(), aux, "a selector that your function calls")


def map_user_function(function: Callable[[Any], Any], aux: Tree) -> DictTree:
    """`function(aux value)` for each parameter, with its errors and its selectors checked."""

    def call(path: str, value: object) -> object:
        find_info(path, value)  # This refuses a tree of another depth.
        with naming_parameter(path):
            return function(value)

    with checking_selectors(aux):
        return map_paths(call, aux)


def mask(aux: Tree, where: Selector) -> DictTreeOf[bool]:
    """A tree of Python bools, for `optax.adamw(mask=...)` and the like.

    Raises:
        ValueError: if a name, path or tag in `where` matches no parameter, or if the answer
            depends on a role that is unknown.

    >>> aux = hka.describe(hk.transform(lambda x: hk.Linear(2)(x)), jnp.ones(3))
    >>> hka.mask(aux, hka.where(role="weight"))
    {'linear': {'w': True, 'b': False}}
    """
    return _for_whole_parameters(where, _layer_mask(aux, where))


def _for_whole_parameters(where: Selector, chosen: LayerMask) -> DictTreeOf[bool]:
    return map_paths(functools.partial(for_whole_parameter, as_where(where)), chosen)


def _layer_mask(aux: Tree, where: Selector) -> LayerMask:
    selector = as_where(where)
    infos: Tree
    if selector.needs_info():
        infos = require_infos(aux, repr(selector))
        _check_conditions(selector.required_conditions(), infos, repr(selector))
    else:
        infos = map_paths(find_info, aux)
    undecided = []

    def answer(path: str, value: object, info: Info) -> Any:
        with naming_parameter(path):
            result = selector.answer(value, info)
        if result is None:
            undecided.append(info)
        return result

    with checking_selectors(infos):
        answers = map_paths(answer, aux, infos)
    if undecided:
        refuse_to_guess(selector, undecided)
    return answers


def select(aux: Tree, where: Selector) -> DictTreeOf[bool]:
    """A mask that must choose something, unless the selector is optional."""
    return _for_whole_parameters(where, select_layers(aux, where))


def selected_paths(aux: Tree, where: Selector | None) -> set[str]:
    """`select` as a set of paths, for an argument that may be left out."""
    if where is None:
        return set()
    return {path for path, chosen in items(select(aux, where)) if chosen}


def select_layers(aux: Tree, where: Selector) -> LayerMask:
    """`select`, for a job that can take part of a stack."""
    selector = as_where(where)
    chosen = _layer_mask(aux, selector)
    if all(value is False for _, value in items(chosen)) and not selector.may_match_nothing():
        raise ValueError(
            f"{selector!r} matches no parameter. `print(hka.summary(aux))` shows what there is."
        )
    return chosen


def retag(aux: Tree, where: Selector, **fields: object) -> DictTree:
    """A new aux tree with fields set on the selected parameters: `tag`, from outside.

    Besides the fields of `tag`, it takes `stack_kinds`.

    Raises:
        ValueError: if `where` matches nothing.

    >>> aux = hka.describe(hk.transform(lambda x: hk.Linear(2)(x)), jnp.ones(3))
    >>> hka.retag(aux, hka.where(name="w"), axes=("embed", "mlp"))["linear"]["w"].axes
    ('embed', 'mlp')
    """
    new_tags: dict[int, Tags] = {}

    def set_fields(info: Info) -> Info:
        info = with_fields(info, fields, "tag", new_tags)
        retagged = dict.fromkeys([*(mark_data(info, RETAGGED) or ()), *fields])
        return with_mark(info, RETAGGED, *retagged)

    def change(path: str, value: object, chosen: bool) -> object:
        if not chosen:
            return value
        if find_info(path, value) is None:
            raise TypeError(f"`retag` needs an Info at {path!r}, not a {type(value).__name__}.")
        return map_infos(set_fields, value)

    return map_paths(change, aux, select(aux, where))

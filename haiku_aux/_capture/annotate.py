"""Runs the annotators on one parameter."""

import dataclasses
from collections.abc import Callable
from typing import Any

import haiku as hk
from jax.typing import DTypeLike

from haiku_aux._capture.creation_log import CreatedParam
from haiku_aux._capture.state import Annotation, AnnotationScope
from haiku_aux._errors import naming_parameter
from haiku_aux._tree.box import ParamAndAux, box, flatten_box, unflatten_box


@dataclasses.dataclass(eq=False, slots=True)
class Context:
    """What an annotator knows about a parameter while Haiku creates it.

    Attributes:
        full_name: `"module/name"`, with the prefix of any enclosing lift or `layer_stack`.
        name: the name given to `hk.get_parameter`.
        module: the module that owns the parameter, or None.
        shape: the shape that the module asked for.
        dtype: the dtype that the module asked for.
        init: the module's initializer.
        param: the new value.
        aux: what the earlier annotators gave; None for the first.
    """

    full_name: str
    name: str
    module: hk.Module | None
    shape: tuple[int, ...]
    dtype: DTypeLike | None
    init: Any
    param: Any
    aux: Any
    _created: CreatedParam = dataclasses.field(repr=False)
    _rank: int = dataclasses.field(repr=False)

    @property
    def parents(self) -> tuple[hk.Module, ...]:
        """The modules whose calls led here since our outermost hook, outermost first."""
        callers = self._created.state.callers
        return tuple([caller.module for caller in callers if caller.module is not self.module])


Annotator = Callable[[Context], object]


def annotate(
    created: CreatedParam, full_name: str, name: str, dtype: DTypeLike | None, param: object
) -> ParamAndAux:
    """The parameter in a box, with the aux that the open scopes give it."""
    state, cache = created.state, created.state.cache
    for scope in state.scopes:
        if scope.note and scope.key in cache.notes:
            _, names = cache.notes[scope.key]
            names.add(name)

    place = state.lifts, full_name
    rank = cache.ranks.setdefault(place, len(cache.ranks))

    # Each branch of `hk.cond` creates the parameter again, and all must give equal static data.
    # So the first annotation is remembered, and only arrays are computed anew.
    scope_keys = [scope.key for scope in state.scopes]
    cache_key = place, type(created.module), created.layer_shape, dtype, *scope_keys
    first = cache.annotations.get(cache_key)
    if first and not first.array_count:
        return unflatten_box(first.skeleton, [param])

    context = Context(
        full_name=full_name,
        name=name,
        module=created.module,
        shape=created.layer_shape,
        dtype=dtype,
        init=created.requested_initializer,
        param=param,
        aux=None,
        _created=created,
        _rank=rank,
    )
    with naming_parameter(full_name):
        boxed = box(param, _run_annotators(state.scopes, context), full_name)

    children, skeleton = flatten_box(boxed)
    annotation = Annotation(skeleton, array_count=len(children) - 1)
    if first and _have_same_structure(first, annotation):
        return unflatten_box(first.skeleton, children)
    cache.annotations[cache_key] = annotation
    return boxed


def _run_annotators(scopes: tuple[AnnotationScope, ...], context: Context) -> object:
    """They run from outer to inner, except that wrapping a model again comes after the rest."""
    first = [scope for scope in scopes if not scope.applies_last]
    last = [scope for scope in reversed(scopes) if scope.applies_last]
    aux = None
    for scope in first + last:
        if scope.annotator:
            aux = scope.annotator(context if aux is None else dataclasses.replace(context, aux=aux))
    return aux


def _have_same_structure(one: Annotation, other: Annotation) -> bool:
    return one.array_count == other.array_count and one.skeleton.treedef == other.skeleton.treedef

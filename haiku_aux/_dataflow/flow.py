"""Traces `apply` without allocating a parameter, and finds where each parameter is used."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import haiku as hk
import jax

from haiku_aux._capture import hooks, models
from haiku_aux._capture.batch_norm import batch_norm_arguments
from haiku_aux._capture.models import AnyModel, Arguments
from haiku_aux._dataflow.graph import Node, Value, dependents, link_uses
from haiku_aux._dataflow.jaxpr_internals import GraphBuilder
from haiku_aux._dataflow.views import Axes, Form, Use, View, follow
from haiku_aux._info.describe import abstract_init
from haiku_aux._info.lookup import shapes_and_dtypes
from haiku_aux._info.record import Info
from haiku_aux._tree.paths import Key, Tree, TreeOf, by_key, from_keys
from haiku_aux._tree.static import is_array

# Stands for all the state that `apply` creates when it finds none.
_ANY_STATE = jax.ShapeDtypeStruct((), "float32")


@dataclasses.dataclass(eq=False)
class Param:
    """A parameter in the graph."""

    key: Key
    info: Info
    value: Value
    uses: list[Use]

    @property
    def stack_axes(self) -> Axes:
        return frozenset(range(len(self.info.stack_shape)))

    def long_axes(self, axes: Axes) -> Axes:
        """Those of these stored axes that are longer than 1, and no stack axes."""
        return frozenset(axis for axis in axes - self.stack_axes if self.info.shape[axis] > 1)

    def picked_axes(self, view: View) -> Axes:
        """The axes of one layer of which the view has a single index."""
        return self.long_axes(frozenset(pick.axis for pick in view.picks))


@dataclasses.dataclass
class Flow:
    """How a model uses its parameters."""

    params: dict[Key, Param]
    views: dict[Value, dict[Param, View]]  # For each value, the parameters that it is a form of.
    learned: set[Value]  # All that depends on a parameter.

    def matrix_in(self, value: Value) -> Param | None:
        """The parameter, if this value is one with at least two axes, in a linear form."""
        for param, view in self.views.get(value, {}).items():
            if view.form <= Form.RESCALED and len(view.stored_axes - param.stack_axes) > 1:
                return param
        return None

    def has_kernel_besides(self, product: Node, value: Value) -> bool:
        """Whether another operand of this product is a matrix of parameters, the same for all."""
        return any(self.matrix_in(x) and not x.is_data for x in product.inputs if x is not value)


def trace_flow(
    model: AnyModel, infos: TreeOf[Info], arguments: Arguments, alternative: str
) -> Flow:
    """Traces the model's `apply` on these arguments. `alternative` is advice for if it cannot."""
    shapes = by_key(shapes_and_dtypes(infos))

    def apply(leaves: list[jax.Array], state: Any, inputs: list[jax.Array]) -> list[jax.Array]:
        params = from_keys(dict(zip(shapes, leaves)))
        traced = arguments.replace_leaves(is_array, inputs)
        if isinstance(state, jax.Array):
            result = _apply_creating_state(model, params, traced, any_state=state)
        else:
            result = models.call_apply(model, params, state, jax.random.key(0), traced)
        return [leaf for leaf in jax.tree.leaves(result) if is_array(leaf)]

    inputs = arguments.leaves(is_array)
    with models.explaining_untraceable(alternative):
        jaxpr, state = _with_state(
            model, arguments, lambda state: jax.make_jaxpr(apply)([*shapes.values()], state, inputs)
        )
    values, output = GraphBuilder().build(jaxpr)
    link_uses(output)
    learned = dependents(values[: len(shapes)])
    for value in learned:
        value.is_learned = True
    for value in dependents(values[len(values) - len(inputs) :]):
        value.is_data = value.from_input = True
    state_values = values[len(shapes) : len(values) - len(inputs)]
    for value in dependents(state_values):
        value.is_data = True
    if state is _ANY_STATE:  # What was made from it counts as stored, and so has no source.
        for node in state_values[0].uses:
            node.outputs[0].source = None

    flow = Flow({}, {}, learned)
    for (key, info), value in zip(by_key(infos).items(), values):
        views, uses = follow(value, len(info.stack_shape))
        param = flow.params[key] = Param(key, info, value, uses)
        for each, view in views.items():
            flow.views.setdefault(each, {})[param] = view
    return flow


def _apply_creating_state(
    model: AnyModel, params: Tree, arguments: Arguments, any_state: jax.Array
) -> Any:
    """Haiku creates missing state in `apply`. It depends on `any_state`, which marks it as data."""

    def opaque(leaf: jax.Array) -> jax.Array:
        return jax.lax.optimization_barrier((jax.numpy.zeros_like(leaf), any_state))[0]

    def create(
        next_creator: Callable[..., Any], shape: Any, dtype: Any, init: Any, _: object
    ) -> Any:
        return jax.tree.map(opaque, next_creator(shape, dtype, init))

    def run() -> Any:
        creator = hk.custom_creator(create, params=False, state=True)
        with creator, hooks.bypassing_jax_caches(model.apply):
            return models.call_apply(model, params, {}, jax.random.key(0), arguments)

    return models.in_empty_transform(run)


def _with_state(
    model: AnyModel, arguments: Arguments, trace: Callable[[Any], Any]
) -> tuple[Any, object]:
    """`trace(state)`, and that state. Most models are spared an `init`, which doubles the time."""
    if not models.has_state(model):
        return trace({}), {}
    with contextlib.suppress(TypeError, ValueError):  # Some state is read but never created.
        return trace(_ANY_STATE), _ANY_STATE
    with hk.intercept_methods(_batch_norm_in_training):
        _, state = abstract_init(model, arguments)  # type: ignore[type-var]
    return trace(state), state


def _batch_norm_in_training(
    next_method: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    context: hk.MethodContext,
) -> Any:
    """`hk.BatchNorm` creates its state only in training, but we have the arguments of `apply`."""
    arguments = batch_norm_arguments(args, kwargs, context)
    if arguments is None:
        return next_method(*args, **kwargs)
    with _on_one_replica(context.module):
        return next_method(**arguments | {"is_training": True})


@contextlib.contextmanager
def _on_one_replica(batch_norm: Any) -> Iterator[None]:
    axis = batch_norm.cross_replica_axis
    batch_norm.cross_replica_axis = None
    try:
        yield
    finally:
        batch_norm.cross_replica_axis = axis

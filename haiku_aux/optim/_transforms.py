"""`per_parameter`, `scale_by` and `freeze`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax import GradientTransformationExtraArgs as Transformation

from haiku_aux._core.errors import blame
from haiku_aux._core.tree import Tree, items, map_paths
from haiku_aux._info.record import Info
from haiku_aux._info.select import Predicate, select
from haiku_aux.optim._guard import as_transformation, guarded, map_present


def _stack_shape(value: Any) -> tuple[int, ...]:
    return value.stack_shape if isinstance(value, Info) else ()


def per_parameter(aux: Tree, rule: Callable[[Any], optax.GradientTransformation]) -> Transformation:
    """Gives each parameter the transformation `rule(its aux)`, run on that parameter alone.

    Each layer of a stacked parameter is a parameter of its own. Whatever must see all the
    gradients at once, such as `clip_by_global_norm`, goes before this in an `optax.chain`.

    >>> tx = hka.optim.per_parameter({"m": {"a": 0.5, "b": 2.0}}, lambda rate: optax.sgd(rate))
    >>> ones = {"m": {"a": jnp.ones(()), "b": jnp.ones(())}}
    >>> jax.tree.map(float, tx.update(ones, tx.init(ones))[0])
    {'m': {'a': -0.5, 'b': -2.0}}
    """

    def choose(path: str, value: Any) -> Transformation:
        with blame(path):
            tx = rule(value)
        tx = as_transformation(tx, f"The rule's result for {path!r}")
        for _ in _stack_shape(value):
            tx = _over_layers(tx)
        return tx

    txs = map_paths(choose, aux)

    def init(params: Any) -> Any:
        if not isinstance(params, Mapping):
            raise TypeError(
                "`optax.tree_map_params` cannot see into `per_parameter`, whose state is "
                "{module: {name: state}}. To shard it, use `hka.distributed.optimizer_shardings`."
            )
        return map_present(lambda param, tx: tx.init(param), params, txs)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        def one(update: Any, tx: Transformation, state: Any, param: Any = None) -> Any:
            return tx.update(update, state, param, **extra)

        pairs = map_present(one, updates, txs, state, *[] if params is None else [params])
        return map_present(lambda pair: pair[0], pairs), map_present(lambda pair: pair[1], pairs)

    return guarded(aux, Transformation(init, update))


def _over_layers(tx: Transformation) -> Transformation:
    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        return jax.vmap(functools.partial(tx.update, **extra))(updates, state, params)

    return Transformation(jax.vmap(tx.init), update)


def scale_by(aux: Tree, fn: Callable[[Any], Any]) -> Transformation:
    """Multiplies each update by `fn(its aux)`: a number, an array, or a schedule of either.

    An array has either the parameter's rank or the shape of its leading stack axes. To scale a
    learning rate, chain this after the optimizer: Adam would cancel a factor that came before it.

    >>> tx = optax.chain(optax.sgd(1.0), hka.optim.scale_by({"m": {"a": 0.5}}, lambda x: x))
    >>> ones = {"m": {"a": jnp.ones(())}}
    >>> jax.tree.map(float, tx.update(ones, tx.init(ones))[0])
    {'m': {'a': -0.5}}
    """

    def choose(path: str, value: Any) -> tuple[str, Any, Any]:
        with blame(path):
            factor = fn(value)
        if not callable(factor):
            factor = _checked(path, factor)
            if isinstance(value, Info):
                _aligned(path, factor, value.stack_shape, value.shape)
        return path, _stack_shape(value), factor

    factors = map_paths(choose, aux)
    scheduled = any(callable(factor) for _, (_, _, factor) in items(factors))

    def init(params: Any) -> Any:
        return (
            optax.ScaleByScheduleState(jnp.zeros([], jnp.int32))
            if scheduled
            else optax.EmptyState()
        )

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        now: dict[int, Any] = {}  # A schedule that many parameters share runs once.

        def scale(update: Any, choice: tuple[str, Any, Any]) -> Any:
            path, stack_shape, factor = choice
            if callable(factor):
                if id(factor) not in now:
                    now[id(factor)] = _checked(path, factor(state.count))
                factor = now[id(factor)]
            if isinstance(factor, float) and factor == 1:
                return update
            return update * _aligned(path, factor, stack_shape, jnp.shape(update))

        updates = map_present(scale, updates, factors)
        if scheduled:
            return updates, optax.ScaleByScheduleState(optax.safe_increment(state.count))
        return updates, state

    return guarded(aux, Transformation(init, update))


def _checked(path: str, factor: Any) -> Any:
    if isinstance(factor, jax.Array):
        return factor
    array = np.asarray(factor)
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise ValueError(
            f"The factor for {path!r} is {factor!r}. Give a finite number, an array or a "
            "schedule; 1 leaves the update as it is."
        )
    return array if array.ndim else float(array)


def _aligned(path: str, factor: Any, stack_shape: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    given = getattr(factor, "shape", ())
    if not given:
        return factor
    if given == stack_shape[: len(given)]:
        return factor.reshape(given + (1,) * (len(shape) - len(given)))
    if len(given) == len(shape) and all(n in (1, size) for n, size in zip(given, shape)):
        return factor
    raise ValueError(
        f"The factor for {path!r} has shape {given}, but the parameter has shape {shape} and "
        f"stack axes {stack_shape}. Give one value for each layer of the stack, or an array of "
        "the parameter's full rank."
    )


def freeze(tx: optax.GradientTransformation, aux: Tree, where: Predicate) -> Transformation:
    """`tx`, with the selected parameters left exactly as they are.

    `tx` never sees them: they hold no state, do not decay, and do not count towards a norm.

    Raises:
        ValueError: if `where` matches nothing.

    >>> tx = hka.optim.freeze(optax.sgd(1.0), {"m": {"a": True, "b": False}}, lambda x: x)
    >>> ones = {"m": {"a": jnp.ones(()), "b": jnp.ones(())}}
    >>> jax.tree.map(float, optax.apply_updates(ones, tx.update(ones, tx.init(ones))[0]))
    {'m': {'a': 1.0, 'b': 0.0}}
    """
    frozen = select(aux, where)
    trained = map_paths(lambda _, yes: not yes, frozen)
    inner = optax.masked(
        as_transformation(tx, "The first argument of `freeze`"),
        lambda tree: map_present(lambda _, yes: yes, tree, trained),
    )

    def hold(update: Any, yes: bool) -> Any:
        # Adding -0.0 keeps every bit. Adding 0.0 would turn a -0.0 into 0.0.
        return jax.tree.map(lambda u: jnp.full_like(u, -0.0), update) if yes else update

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        updates, state = inner.update(updates, state, params, **extra)
        return map_present(hold, updates, frozen), state

    return guarded(aux, Transformation(inner.init, update))

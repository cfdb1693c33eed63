"""`finetune`."""

import functools
import math
import numbers
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from haiku_aux._capture import models
from haiku_aux._capture.models import AnyModel, Function
from haiku_aux._errors import listing
from haiku_aux._finetune.adapted import Adapted, merged
from haiku_aux._finetune.frozen_statistics import FrozenStatistics
from haiku_aux._finetune.jaxpr_internals import call_with_adapted
from haiku_aux._finetune.parts import LowRank, Trained
from haiku_aux._info.axes import has_fan_axes
from haiku_aux._info.compatible import assert_compatible
from haiku_aux._info.lookup import require_infos, with_dtype, with_info
from haiku_aux._info.record import Info
from haiku_aux._select.masks import LayerMask, select_layers
from haiku_aux._select.selectors import Selector
from haiku_aux._tree.box import box
from haiku_aux._tree.paths import DictTree, Key, Tree, by_key, from_keys, map_paths

Part = Trained | LowRank


def finetune(
    model: AnyModel,
    aux: Tree,
    *,
    train: Selector | None = None,
    lora: Selector | None = None,
    rank: int = 8,
    alpha: float | None = None,
) -> "Finetuned":
    """The model as a function of a small `trainable` tree, with all its other parameters frozen.

    A selector that is a function may answer with a bool array of the stack's shape, to choose some
    layers of a stack. A frozen `hk.BatchNorm` uses its stored statistics, and leaves them alone.

    Args:
        model: a transformed model, wrapped or not.
        aux: its aux, with an `Info` for each parameter.
        train: selects the parameters that are trained as they are.
        lora: selects the weights that become `W + (alpha / rank) * A @ B`, of which only the
            factors `A` and `B` are trained. They have the tag `lora`, with the value "a" or "b".
        rank: the inner size of the factors.
        alpha: defaults to `rank`.

    Returns:
        An object with `init(rng, params)`, which gives `trainable` in boxes; `aux`, the aux of
        that; `apply(trainable, params, ...)`, which goes on as the model's own `apply` does; and
        `merge(trainable, params)`, which gives params for the plain model.

    >>> model = hka.wrap(hk.transform(lambda x: hk.Linear(64)(x)))
    >>> params, aux = hka.split(model.init(jax.random.key(0), jnp.ones(32)))
    >>> tuned = hka.finetune(model, aux, lora=hka.where(role="weight"), rank=2)
    >>> trainable, _ = hka.split(tuned.init(jax.random.key(1), params))
    >>> jax.tree.map(jnp.shape, trainable)
    {'linear': {'w_lora_a': (32, 2), 'w_lora_b': (2, 64)}}
    """
    models.check_model(model)
    if isinstance(rank, bool) or not isinstance(rank, numbers.Integral) or rank < 1:
        raise ValueError(f"`rank` must be a whole number above 0, such as 8; got {rank!r}.")
    if alpha is not None and not (isinstance(alpha, numbers.Real) and 0 < alpha < math.inf):
        raise ValueError(f"`alpha` must be a number above 0, or None for `rank`; got {alpha!r}.")
    infos = by_key(require_infos(aux, "finetune"))
    trained, adapted = _selected(aux, train), _selected(aux, lora)
    _check_selections(infos, by_key(trained), by_key(adapted))

    scale = 1.0 if alpha is None else float(alpha) / int(rank)
    parts: list[tuple[Key, Part]] = []
    for (module, name), info in infos.items():
        if trained[module][name] is not False:
            parts.append(((module, name), Trained(info, trained[module][name])))
        if adapted[module][name] is not False:
            parts.append(((module, name), LowRank(info, adapted[module][name], int(rank), scale)))
    if not parts:
        raise ValueError(
            "Nothing would be trained. Select parameters with `train=`, `lora=` or both, such as "
            "`lora=hka.where(role='weight')`."
        )
    return Finetuned(model, aux, parts, FrozenStatistics.of(trained))


def _selected(aux: Tree, selector: Selector | None) -> LayerMask:
    return map_paths(lambda _, __: False, aux) if selector is None else select_layers(aux, selector)


def _check_selections(
    infos: dict[Key, Info], trained: dict[Key, Any], adapted: dict[Key, Any]
) -> None:
    def paths(keys: list[Key]) -> str:
        return listing(infos[key].path for key in keys)

    in_both = [key for key in infos if np.any(trained[key] & adapted[key])]
    if in_both:
        raise ValueError(
            f"Both `train` and `lora` select {paths(in_both)}. Leave them out of one, as in "
            "`train=head, lora=weights & ~head`."
        )
    no_fans = [key for key in infos if adapted[key] is not False and not has_fan_axes(infos[key])]
    if no_fans:
        raise ValueError(
            f"LoRA needs the fan axes of {paths(no_fans)}. Leave biases and norms out with "
            "`& hka.where(role='weight')`. For a hand-written weight, use `hka.infer_from_use`, "
            "or give `fan_in_axes` and `fan_out_axes` with `hka.retag`."
        )


class Finetuned:
    """What `finetune` returns."""

    def __init__(
        self, model: AnyModel, aux: Tree, parts: list[tuple[Key, Part]], frozen: FrozenStatistics
    ) -> None:
        self._base_aux = aux
        self._parts = parts
        self._frozen_statistics = frozen if models.has_state(model) else None
        self.aux: DictTree = {}
        for (module, name), part in parts:
            _check_can_change(part.info.path, part.info.dtype)
            bundle = self.aux.setdefault(module, {})
            for own_name, info in part.infos().items():
                if own_name != name and own_name in aux[module]:
                    raise ValueError(
                        f"The model has a parameter {info.path!r}, and LoRA needs that name. "
                        "Rename it in the model."
                    )
                bundle[own_name] = with_info(aux[module][name], info)
        self.apply = jax.tree.map(lambda apply: functools.partial(self._apply, apply), model.apply)

    def init(self, rng: chex.PRNGKey | None, params: Tree) -> DictTree:
        """`trainable` in boxes, with which the model still computes what it does on `params`."""
        self._check_base(params)
        values = {
            (module, own_name): value
            for (module, name), part in self._parts
            for own_name, value in part.init(rng, params[module][name]).items()
        }

        def boxed(path: str, aux_value: object, value: jax.Array) -> object:
            return box(value, with_dtype(aux_value, value.dtype), path)

        return map_paths(boxed, self.aux, from_keys(values))

    def merge(self, trainable: Tree, params: Tree) -> DictTree:
        """Plain params, with which the plain model computes what `apply` does."""
        return map_paths(lambda _, param: merged(param), self._combined(trainable, params))

    def _apply(
        self, apply: Function, trainable: Tree, params: Tree, /, *args: object, **kwargs: object
    ) -> Any:
        combined = by_key(self._combined(trainable, params))

        def run(weights: dict[Key, jax.Array]) -> Any:
            call = functools.partial(apply, from_keys(combined | weights), *args, **kwargs)
            return self._frozen_statistics.call(call) if self._frozen_statistics else call()

        adapted = {key: value for key, value in combined.items() if isinstance(value, Adapted)}
        if not adapted:
            return run({})
        try:
            return call_with_adapted(run, adapted)
        except models.UNTRACEABLE:  # The model reads values in Python, which works outside `jit`.
            pass
        return run({key: weight.merged() for key, weight in adapted.items()})

    def _combined(self, trainable: Tree, params: Tree) -> DictTree:
        """The model's parameters, with an `Adapted` for each that has factors."""
        try:
            assert_compatible(trainable, self.aux, dtypes=False)
        except ValueError as error:
            raise ValueError(
                "`trainable` is not what this `finetune` trains. Pass it first and `params` "
                f"second, and use the selectors, `rank` and `alpha` that made it. {error}"
            ) from None
        self._check_base(params)
        combined = {module: dict(bundle) for module, bundle in params.items()}
        for (module, name), part in self._parts:
            combined[module][name] = part.applied_to(combined[module][name], trainable[module])
        return combined

    def _check_base(self, params: Tree) -> None:
        assert_compatible(params, self._base_aux, dtypes=False)
        for (module, name), part in self._parts:
            _check_can_change(part.info.path, params[module][name].dtype)


def _check_can_change(path: str, dtype: np.dtype) -> None:
    if not jnp.issubdtype(dtype, jnp.inexact) or dtype.itemsize < 2:
        raise TypeError(
            f"{path!r} holds {dtype}, so it can be neither trained nor adapted. Leave it out of "
            "`train` and `lora`, or cast it to a wider float."
        )

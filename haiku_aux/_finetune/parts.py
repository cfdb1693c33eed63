"""The two ways in which a parameter of the model enters `trainable`."""

import dataclasses
import math
from collections.abc import Mapping

import chex
import jax
import jax.numpy as jnp
import numpy as np

from haiku_aux._finetune.adapted import Adapted
from haiku_aux._info.axes import KEPT_LAYERS, matrix_view, with_only_layers, with_own_depth_axis
from haiku_aux._info.marks import DERIVED_FROM, convert_between_models, mark_data
from haiku_aux._info.record import Info, Mark, replace
from haiku_aux._info.tags import Tags
from haiku_aux._tree.paths import seed_for

Layers = bool | np.ndarray  # True for the whole parameter, or a bool for each layer of its stack.
Bundle = Mapping[str, jax.Array]  # The trainable arrays of one module.


def _record_of_layers(info: Info, layers: Layers) -> Info:
    return with_only_layers(info, layers) if isinstance(layers, np.ndarray) else info


def _put_layers(whole: jax.Array, layers: np.ndarray, part: jax.Array) -> jax.Array:
    rows = part.reshape(-1, *whole.shape[layers.ndim :])
    return jnp.asarray(whole).at[layers].set(rows, unique_indices=True)


@dataclasses.dataclass(frozen=True)
class Trained:
    """A parameter, or some layers of it, that is trained as it is."""

    info: Info
    layers: Layers

    def infos(self) -> dict[str, Info]:
        """The records of what it adds to `trainable`, by name."""
        return {self.info.name: _record_of_layers(self.info, self.layers)}

    def init(self, rng: chex.PRNGKey | None, param: chex.Array) -> dict[str, jax.Array]:
        """The first values of those. They are copies, so that a step may donate them."""
        (info,) = self.infos().values()
        chosen = param[self.layers] if isinstance(self.layers, np.ndarray) else param
        return {info.name: jnp.array(chosen.reshape(info.shape), copy=True)}

    def applied_to(self, param: jax.Array, bundle: Bundle) -> jax.Array:
        """The parameter that the model gets."""
        trained = bundle[self.info.name]
        if not isinstance(self.layers, np.ndarray):
            return trained
        return _put_layers(param.astype(trained.dtype), self.layers, trained)


@dataclasses.dataclass(frozen=True)
class LowRank:
    """The factors A and B of a weight, with a pair for each layer and each expert."""

    info: Info
    layers: Layers
    rank: int
    scale: float

    @property
    def names(self) -> tuple[str, str]:
        """The scale is in a name, so that factors trained with another `alpha` do not fit."""
        suffix = "" if self.scale == 1 else f"_times_{self.scale:.6g}"
        return f"{self.info.name}_lora_a", f"{self.info.name}_lora_b{suffix}"

    def infos(self) -> dict[str, Info]:
        """The records of what it adds to `trainable`, by name."""
        weight = with_own_depth_axis(_record_of_layers(self.info, self.layers))
        view = matrix_view(weight, "LoRA")
        *stack_shape, fan_in, fan_out = view.shape
        stack_rank = len(stack_shape)
        expert_axes = stack_rank - len(weight.stack_shape)
        kept_layers = [mark for mark in weight.marks if mark.kind == KEPT_LAYERS]
        either = replace(
            weight,
            dtype=jnp.promote_types(weight.dtype, jnp.float32),
            stack_shape=tuple(stack_shape),
            stacks=weight.stacks + (weight.order,) * expert_axes,
            stack_kinds=weight.stack_kinds + ("parallel",) * expert_axes,
            fan_in_axes=(stack_rank,),
            fan_out_axes=(stack_rank + 1,),
            source="rule",
            ruled_out=(),
            marks=(Mark(DERIVED_FROM, (weight.path,)), *kept_layers),
        )

        def axis_name(axes: tuple[int, ...]) -> str | None:
            return weight.axes[axes[0]] if len(axes) == 1 else None

        def factor(which: str, name: str, sizes: tuple[int, int], **fields: object) -> Info:
            return replace(
                either,
                path=weight.path.removesuffix(weight.name) + name,
                shape=(*stack_shape, *sizes),
                tags=Tags({**weight.tags, "lora": which}),
                **fields,
            )

        # A lookup has one active input, so its rows need no scaling down.
        is_table = weight.role == "embedding"
        unnamed = (None,) * stack_rank
        a = factor(
            "a",
            self.names[0],
            (fan_in, self.rank),
            role="embedding" if is_table else "weight",
            axes=(*unnamed, axis_name(view.fan_in_axes), None),
            init=1.0 if is_table else 1 / math.sqrt(fan_in),
        )
        b = factor(
            "b",
            self.names[1],
            (self.rank, fan_out),
            role="weight",
            axes=(*unnamed, None, axis_name(view.fan_out_axes)),
            init=0.0,
        )
        return dict(zip(self.names, (a, b)))

    def init(self, rng: chex.PRNGKey | None, param: chex.Array) -> dict[str, jax.Array]:
        """The first values of those. B is zero, so that the model starts as it was."""
        if rng is None:
            raise ValueError(f"LoRA draws a factor for {self.info.path!r}. Pass an rng to `init`.")
        a, b = self.infos().values()
        key = jax.random.fold_in(rng, seed_for(a.path))
        drawn = jax.random.normal(key, a.shape, a.dtype) * float(a.init)
        return {a.name: drawn, b.name: jnp.zeros(b.shape, b.dtype)}

    def applied_to(self, param: jax.Array, bundle: Bundle) -> Adapted:
        """The parameter that the model gets."""
        view = matrix_view(self.info, "LoRA")

        def along_the_weights_axes(factor: jax.Array, fan_axes: tuple[int, ...]) -> jax.Array:
            if isinstance(self.layers, np.ndarray):
                shape = self.layers.shape + factor.shape[self.layers.ndim :]
                factor = _put_layers(jnp.zeros(shape, factor.dtype), self.layers, factor)
            own_axes = view.separate_axes + fan_axes
            sizes = [self.info.shape[axis] if axis in own_axes else 1 for axis in view.order]
            return factor.reshape(*sizes, self.rank).transpose(*np.argsort(view.order), -1)

        a, b = (jnp.asarray(bundle[name]) for name in self.names)
        b = b.swapaxes(-1, -2) if self.scale == 1 else b.swapaxes(-1, -2) * self.scale
        return Adapted(
            jnp.asarray(param),
            along_the_weights_axes(a, view.fan_in_axes),
            along_the_weights_axes(b, view.fan_out_axes),
        )


@convert_between_models
def _refuse_other_layers(source: Info | None, target: Info | None) -> float:
    """Two parts of a stack can have one shape, so `restore` must compare their layers."""
    layers = [info and mark_data(info, KEPT_LAYERS) for info in (source, target)]
    if all(layers) and layers[0] != layers[1]:
        raise ValueError(
            f"it holds the layers {layers[0]} of its stack, not {layers[1]}. Give `hka.finetune` "
            "the selectors that it was trained with"
        )
    return 1.0

"""Keeps a frozen `hk.BatchNorm` on its stored statistics."""

import dataclasses
from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import numpy as np

from haiku_aux._capture import haiku_internals, models
from haiku_aux._capture.batch_norm import batch_norm_arguments
from haiku_aux._select.masks import LayerMask

# JAX's caches ignore Haiku's interceptors, but respect this.
_jax_cache_key = jax.make_user_context(default_value=None)


@dataclasses.dataclass(frozen=True)
class FrozenStatistics:
    """Knows which modules are trained. An `hk.BatchNorm` is if any of its parameters is."""

    modules: frozenset[str]
    trained: frozenset[str]
    wholly_trained: frozenset[str]
    trained_in_some_layers: frozenset[str]

    @classmethod
    def of(cls, trained: LayerMask) -> "FrozenStatistics":
        """From the mask of what is trained."""

        def modules(test: Callable[[list[Any]], object]) -> frozenset[str]:
            return frozenset(name for name, bundle in trained.items() if test([*bundle.values()]))

        return cls(
            modules=modules(len),
            trained=modules(lambda chosen: any(each is True for each in chosen)),
            wholly_trained=modules(lambda chosen: all(each is True for each in chosen)),
            trained_in_some_layers=modules(lambda chosen: np.ndarray in map(type, chosen)),
        )

    def call(self, apply: Callable[[], Any]) -> Any:
        """Runs a model's `apply`."""
        model_depth = haiku_internals.transform_depth() + 2  # Inside ours, and then its own.

        def intercept(
            next_method: Callable[..., Any], args: Any, kwargs: Any, context: hk.MethodContext
        ) -> Any:
            arguments = batch_norm_arguments(args, kwargs, context)
            if arguments and arguments.get("is_training"):
                is_lifted = haiku_internals.transform_depth() > model_depth
                if self._is_frozen(context.module, is_lifted):
                    return next_method(
                        **arguments | {"is_training": False, "test_local_stats": False}
                    )
            return next_method(*args, **kwargs)

        def intercepted() -> Any:
            with _jax_cache_key(self), hk.intercept_methods(intercept):
                return apply()

        return models.in_empty_transform(intercepted)

    def _is_frozen(self, batch_norm: Any, is_lifted: bool) -> bool:
        name = batch_norm.module_name
        if not (batch_norm.create_scale or batch_norm.create_offset):
            return not self._neighbours(name, is_lifted) <= self.wholly_trained
        # Within a lift, a module does not know the prefix that its name has in the params.
        candidates = {m for m in self.modules if is_lifted and m.endswith(f"/{name}")}
        candidates |= self.modules & {name}
        if candidates <= self.trained:
            return False
        if candidates & (self.trained | self.trained_in_some_layers):
            raise ValueError(
                f"The statistics of the BatchNorm {name!r} would have to be frozen in some of its "
                f"copies in {sorted(candidates)} and not in others. Train all of them or none, or "
                "give them different names."
            )
        return True

    def _neighbours(self, name: str, is_lifted: bool) -> frozenset[str]:
        """The modules in the nearest scope around `name` that has any parameters."""
        scope = name
        while scope:
            scope = scope.rpartition("/")[0]
            prefix = f"/{scope}/"
            inside = frozenset(
                module
                for module in self.modules
                if f"/{module}/".startswith(prefix) or (is_lifted and prefix in f"/{module}/")
            )
            if inside:
                return inside
        return self.modules

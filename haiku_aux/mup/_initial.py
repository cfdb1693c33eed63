"""How much to rescale the values that a wide model's initializers give."""

from collections.abc import Hashable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from haiku_aux._info.initializers import UNKNOWN
from haiku_aux._info.record import Info
from haiku_aux.mup._growth import growth

_SAMPLES, _NOISE = 2**17, 0.02


def initial_factor(base: Info, wide: Info, init: Any, measured: dict[Hashable, float]) -> float:
    """Brings the deviation to the base model's; for a hidden matrix, over the root of its growth.

    `measured` keeps the samples' deviations from one parameter to the next.
    """
    grown = growth(base, wide.shape)
    target = grown.fan_in**-0.5 if grown.hidden else 1.0
    if isinstance(base.init, float) and isinstance(wide.init, float):
        factor = target * base.init / wide.init if base.init and wide.init else 1.0
        return 1.0 if abs(factor - 1) < 1e-9 else factor
    if base.shape == wide.shape or base.role not in ("weight", "embedding"):
        return 1.0

    # Any other initializer is sampled at both shapes. That holds if only the shape differs.
    if init is None or base.init != wide.init or UNKNOWN in str(wide.init):
        raise ValueError(
            f"muP cannot tell how the initializer of {wide.path!r} depends on the width: it is "
            f"{base.init!r} in `base` and {wide.init!r} here. Use one of `hk.initializers` with "
            "Python numbers, or a function that computes its scale from `shape` alone."
        )

    def deviation(shape: tuple[int, ...]) -> float:
        key = getattr(init, "__code__", id(init)), wide.init, shape
        if key not in measured:
            measured[key] = _sample(init, shape)
        return measured[key]

    old, new = deviation(base.layer_shape), deviation(wide.layer_shape)
    factor = target * old / new if old and new else 1.0
    return 1.0 if abs(factor - 1) < _NOISE else factor


def _sample(init: Any, shape: tuple[int, ...]) -> float:
    count = min(1 + _SAMPLES // int(np.prod(shape)), 512)
    draws = hk.transform(lambda: [init(shape, jnp.float32) for _ in range(count)])
    with jax.core.eval_context():  # Real numbers, even under `jit` or `describe`.
        return float(np.std(draws.apply({}, jax.random.key(0)), dtype=np.float64))

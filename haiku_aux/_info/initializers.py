"""What an initializer computes, as plain data. Haiku's own are known by their class."""

import math
import statistics
from collections.abc import Callable
from typing import Any

import haiku as hk
import jax.numpy as jnp
import numpy as np

from haiku_aux._capture.initializer_runs import Initializer, InitializerRun
from haiku_aux._info.record import Mark

Shape = tuple[int, ...]

# Each parameter has one mark of these kinds.
RANDOM = "random_initializer"  # Its data is the mean and the standard deviation.
FIXED = "fixed_initializer"  # The root mean square of the values.
PROGRAM = "traced_initializer"  # A `ProgramSummary`.
UNKNOWN = "unknown_initializer"  # The reason.
KINDS = (RANDOM, FIXED, PROGRAM, UNKNOWN)

READS_JAX_ARRAY = Mark(UNKNOWN, ("it reads a JAX array, which may come from activations",))
_ALTERED = Mark(UNKNOWN, ("a creator changes or replaces its result",))
_NOT_TRACED = Mark(UNKNOWN, ("only `hka.describe` traces an initializer that is not Haiku's",))


def _truncated_normal(init: Any, shape: Shape) -> tuple[float, float]:
    normal = statistics.NormalDist()
    mass = normal.cdf(init.upper) - normal.cdf(init.lower)
    mean = (normal.pdf(init.lower) - normal.pdf(init.upper)) / mass
    lower, upper = [x * normal.pdf(x) if math.isfinite(x) else 0 for x in (init.lower, init.upper)]
    variance = 1 + (lower - upper) / mass - mean**2
    return init.mean + init.stddev * mean, init.stddev * math.sqrt(variance)


def _uniform(init: Any, shape: Shape) -> tuple[float, float]:
    return (init.minval + init.maxval) / 2, (init.maxval - init.minval) / math.sqrt(12)


def _uniform_scaling(init: Any, shape: Shape) -> tuple[float, float]:
    return 0, init.scale / math.sqrt(math.prod(shape[:-1]))


def _variance_scaling(init: Any, shape: Shape) -> tuple[float, float]:
    size = math.prod(shape)
    fan_in = fan_out = size
    if len(shape) > 2 and init.fan_in_axes is not None:
        fan_in = math.prod(shape[axis] for axis in init.fan_in_axes)
        fan_out = math.prod(n for axis, n in enumerate(shape) if axis not in init.fan_in_axes)
    elif len(shape) >= 2:
        fan_in, fan_out = size // shape[-1], size // shape[-2]
    fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
    return 0, math.sqrt(init.scale / fans[init.mode])


def _orthogonal(init: Any, shape: Shape) -> tuple[float, float]:
    rows = shape[init.axis]
    return 0, init.scale / math.sqrt(max(rows, math.prod(shape) // rows))


# For each class: the attributes that hold its numbers, and its mean and deviation.
_RANDOM_CLASSES: dict[type, tuple[tuple[str, ...], Callable[[Any, Shape], tuple[float, float]]]] = {
    hk.initializers.RandomNormal: (("mean", "stddev"), lambda init, _: (init.mean, init.stddev)),
    hk.initializers.TruncatedNormal: (("mean", "stddev", "lower", "upper"), _truncated_normal),
    hk.initializers.RandomUniform: (("minval", "maxval"), _uniform),
    hk.initializers.UniformScaling: (("scale",), _uniform_scaling),
    hk.initializers.VarianceScaling: (("scale",), _variance_scaling),
    hk.initializers.Orthogonal: (("scale",), _orthogonal),
}
_FIXED_CLASSES = (hk.initializers.Constant, hk.initializers.Identity)


def is_haikus(init: Initializer) -> bool:
    """Whether this is sure to return the shape and dtype that it is asked for."""
    return (
        init is jnp.zeros or init is jnp.ones or type(init) in (*_RANDOM_CLASSES, *_FIXED_CLASSES)
    )


def fixed_values_mark(values: object, share_used: float = 1) -> Mark:
    """The mark of values that are not drawn by JAX. The rest of the array, if any, is zero."""
    if not isinstance(values, int | float | complex | np.generic | np.ndarray | list | tuple):
        return READS_JAX_ARRAY
    squares = np.abs(np.asarray(values)).astype(np.float64) ** 2
    return Mark(FIXED, (math.sqrt(share_used * squares.mean()),))


def _mark_by_class(init: Any, shape: Shape) -> Mark | None:
    if init is jnp.zeros or 0 in shape:
        return Mark(FIXED, (0.0,))
    if init is jnp.ones:
        return Mark(FIXED, (1.0,))
    if type(init) is hk.initializers.Constant:
        return fixed_values_mark(init.constant)
    if type(init) is hk.initializers.Identity:
        return fixed_values_mark(init.gain, share_used=1 / max(shape[-2:]))
    if type(init) not in _RANDOM_CLASSES:
        return None
    attributes, moments = _RANDOM_CLASSES[type(init)]
    if not all(_is_real_number(getattr(init, name)) for name in attributes):
        return READS_JAX_ARRAY
    mean, deviation = map(float, moments(init, shape))
    return Mark(RANDOM, (mean, abs(deviation))) if deviation else Mark(FIXED, (abs(mean),))


def _is_real_number(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.ndim == 0 and value.dtype.kind != "c"
    return isinstance(value, int | float)


def describe_initializer(run: InitializerRun | None) -> tuple[float | str, Mark]:
    """The value of `Info.init`, and the mark that says more."""
    if run is None:
        return "no initializer", _ALTERED
    by_class = _mark_by_class(run.function, run.shape)
    mark = (by_class or run.summary or _NOT_TRACED) if run.at_most_cast else _ALTERED
    if run.stored_as_returned and by_class and by_class.kind != UNKNOWN:
        return by_class.data[1] if by_class.kind == RANDOM else 0.0, mark
    name = getattr(run.function, "__name__", type(run.function).__name__)
    return name if run.stored_as_returned else f"{name}, changed by a creator", mark

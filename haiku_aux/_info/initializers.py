"""An initializer as plain data, so that muP can compare the wide model's with the base's."""

import functools
import inspect
import math
from collections.abc import Iterator
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

_init = hk.initializers
UNKNOWN = "?"  # In a description: a number that is a JAX array, and may have no value yet.


def digest(init: Any, shape: tuple[int, ...]) -> float | str:
    """The nominal deviation of one of Haiku's initializers, or a description of any other."""
    kind = type(init)
    if init is jnp.zeros or init is jnp.ones or kind in (_init.Constant, _init.Identity):
        return 0.0
    if kind in _DEVIATIONS and 0 not in shape:
        names, deviation = _DEVIATIONS[kind]
        if all(isinstance(getattr(init, name), int | float | np.number) for name in names):
            return float(deviation(init, shape))
    return _description(init, depth=3)


def is_haikus(init: Any) -> bool:
    """Whether this is sure to return the shape and dtype that it is asked for."""
    return init is jnp.zeros or init is jnp.ones or type(init) in _DEVIATIONS


def _variance_scaling(init: Any, shape: tuple[int, ...]) -> float:
    size = math.prod(shape)
    fan_in = fan_out = size
    if len(shape) > 2 and init.fan_in_axes is not None:
        fan_in = math.prod(shape[axis] for axis in init.fan_in_axes)
        fan_out = math.prod(n for axis, n in enumerate(shape) if axis not in init.fan_in_axes)
    elif len(shape) >= 2:
        fan_in, fan_out = size // shape[-1], size // shape[-2]
    fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
    return math.sqrt(init.scale / fans[init.mode])


def _orthogonal(init: Any, shape: tuple[int, ...]) -> float:
    rows = shape[init.axis]
    return init.scale / math.sqrt(max(rows, math.prod(shape) // rows))


_DEVIATIONS: dict[type, tuple[tuple[str, ...], Any]] = {
    _init.RandomNormal: (("stddev",), lambda init, _: init.stddev),
    _init.TruncatedNormal: (("stddev",), lambda init, _: init.stddev),
    _init.RandomUniform: (("minval", "maxval"), lambda i, _: (i.maxval - i.minval) / 12**0.5),
    _init.UniformScaling: (("scale",), lambda i, shape: i.scale / math.prod(shape[:-1]) ** 0.5),
    _init.VarianceScaling: (("scale",), _variance_scaling),
    _init.Orthogonal: (("scale",), _orthogonal),
}


def _description(value: Any, depth: int) -> str:
    """A name, with the numbers that the value holds: one of them may follow the model's width."""
    if isinstance(value, int | float | np.number):
        return str(value)
    if isinstance(value, jax.Array | np.ndarray):
        return f"array[{value.shape[-1]}]" if value.shape else UNKNOWN
    inside = [_description(part, depth - 1) for part in _parts(value)] if depth else []
    name = getattr(value, "__name__", type(value).__name__)
    return f"{name}({', '.join(part for part in inside if part)})" if any(inside) else ""


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif inspect.ismethod(value):
        yield from (value.__func__, value.__self__)
    elif inspect.isfunction(value):
        yield from value.__defaults__ or ()
        yield from (value.__kwdefaults__ or {}).values()
        for cell in value.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # Not bound yet.
                continue
    elif isinstance(value, tuple):
        yield from value
    elif not (isinstance(value, type) or inspect.ismodule(value)):
        attributes = getattr(value, "__dict__", {})
        yield from (part for name, part in attributes.items() if not name.startswith("_"))

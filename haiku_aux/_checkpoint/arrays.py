"""Moves an array to the host to be stored, and back to the kind of array that it was."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np


class Unsavable(TypeError):
    """A value that could not come back as it is. The message continues "Cannot save x: "."""


class Unreadable(ValueError):
    """A file or a text that we cannot read. The message continues "Cannot read x: "."""


def on_host(value: object) -> np.ndarray:
    """The array in C order and little-endian, as a file holds it."""
    if isinstance(value, jax.core.Tracer):
        raise Unsavable("it is traced. Save outside `jit`")
    if isinstance(value, jax.Array):
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            raise Unsavable("it is a PRNG key. Save `jax.random.key_data(key)`")
        if not (value.is_fully_addressable or value.is_fully_replicated):
            raise Unsavable("other processes hold parts of it. Use Orbax, with `hka.to_json(aux)`")
    elif type(value) is not np.ndarray and not isinstance(value, np.generic):
        raise Unsavable(f"it is a {type(value).__name__}, not an array")
    array = np.asarray(value, order="C")
    dtype_name(array.dtype)
    return array


@functools.cache
def dtype_name(dtype: np.dtype) -> str:
    """The name of a dtype that can be stored."""
    if not (dtype.isnative and (dtype.kind == "b" or jnp.issubdtype(dtype, jnp.number))):
        raise Unsavable(f"its dtype {dtype} is not a native number. Use a list, or `astype`")
    return dtype.name


@functools.lru_cache(maxsize=64)
def dtype_named(name: str) -> np.dtype:
    """The inverse of `dtype_name`."""
    dtype = np.dtype(name)
    dtype_name(dtype)
    return dtype


def kind_of(array: object) -> str:
    """Which of the three kinds of array this is."""
    if isinstance(array, jax.Array):
        return "jax"
    return "numpy" if type(array) is np.ndarray else "scalar"


def as_kind(array: np.ndarray, kind: str) -> chex.Array:
    """The inverse of `on_host`."""
    if kind != "jax":
        return {"numpy": array, "scalar": array[()]}[kind]
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise Unreadable(f"it holds {array.dtype} JAX arrays, which need `jax_enable_x64` to be on")
    return jax.device_put(array)


def slice_at(array: np.ndarray, index: tuple[int, ...]) -> np.ndarray:
    """`array[index]`, as a view even where a single element is left."""
    return array[(*index, ...)]  # type: ignore[arg-type]

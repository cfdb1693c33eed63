"""Reads the arguments of a call of `hk.BatchNorm`, for method interceptors."""

import inspect
from typing import Any

import haiku as hk

_ARGUMENT_NAMES = list(inspect.signature(hk.BatchNorm.__call__).parameters)[1:]


def batch_norm_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any], context: hk.MethodContext
) -> dict[str, Any] | None:
    """The arguments by name, if the intercepted method is `hk.BatchNorm.__call__`."""
    if context.orig_class is not hk.BatchNorm or context.method_name != "__call__":
        return None
    return dict(zip(_ARGUMENT_NAMES, args)) | kwargs

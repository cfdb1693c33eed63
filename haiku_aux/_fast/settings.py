"""The settings of JAX that act when an operation runs, and not when it is recorded."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax

# With one of these on, eager JAX does more than compute values, or tracing is an error.
_DEBUGGING: dict[str, Callable[[Any], Any]] = {
    "jax_check_tracer_leaks": jax.check_tracer_leaks,
    "jax_debug_infs": jax.debug_infs,
    "jax_debug_key_reuse": jax.debug_key_reuse,
    "jax_debug_nans": jax.debug_nans,
    "jax_disable_jit": jax.disable_jit,
}
_CONTEXT_MANAGERS: dict[str, Callable[[Any], Any]] = {
    "jax_default_device": jax.default_device,
    "jax_enable_x64": jax.enable_x64,
    "jax_threefry_partitionable": jax.threefry_partitionable,
    **_DEBUGGING,
}
_read_all = operator.attrgetter(*_CONTEXT_MANAGERS)


def is_debugging() -> bool:
    """Whether one of JAX's debugging modes is on."""
    return any(getattr(jax.config, name) for name in _DEBUGGING)


class Settings:
    """The settings as they are now. A model may change them for a part of its code."""

    def __init__(self) -> None:
        self._values = _read_all(jax.config)
        self._mesh = jax.sharding.get_abstract_mesh()

    def have_changed(self) -> bool:
        """Whether others are in force."""
        same_mesh = jax.sharding.get_abstract_mesh() is self._mesh
        return not same_mesh or _read_all(jax.config) != self._values

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Runs a block eagerly under these settings, wherever the model has got to."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(jax.core.eval_context())
            if self.have_changed():
                stack.enter_context(jax.sharding.use_abstract_mesh(self._mesh))
                for manager, value in zip(_CONTEXT_MANAGERS.values(), self._values):
                    stack.enter_context(manager(value))
            yield

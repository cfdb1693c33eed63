"""`ParamAndAux`, the leaf that an annotated `init` returns."""

from collections.abc import Iterable
from typing import Any, NoReturn

import jax
import numpy as np

from haiku_aux._core import internals
from haiku_aux._core.errors import OrderingError
from haiku_aux._core.static import Skeleton, strip

_WAYS_OUT = (
    "If it is a tied weight read outside `attach`, widen the context or use `hka.wrap` on the "
    "outermost transform. If it comes from `hk.lift` or `hk.get_params()`, take the arrays with "
    "`hka.split(tree, default=None)[0]`."
)


class ParamAndAux:
    """A parameter with its aux: an immutable pytree node.

    The parameter and any arrays in the aux are its children. The rest of the aux is static, and
    is compared by type and value. Using the box as an array raises `OrderingError`.

    >>> box = hka.ParamAndAux(jnp.ones(2), {"group": "head"})
    >>> jax.jit(lambda b: b)(box).aux
    {'group': 'head'}
    """

    __slots__ = ("_arrays", "_skeleton", "param")
    param: Any
    _arrays: tuple[Any, ...]
    _skeleton: Skeleton

    def __new__(cls, param: Any, aux: Any) -> "ParamAndAux":
        return box(param, aux, "a parameter")

    @property
    def aux(self) -> Any:
        """The value that the annotator gave."""
        return self._skeleton.fill(self._arrays)

    def __setattr__(self, name: str, value: Any = None) -> NoReturn:
        raise AttributeError("ParamAndAux is immutable. Make a new one: ParamAndAux(param, aux).")

    __delattr__ = __setattr__

    def __reduce__(self) -> tuple[Any, ...]:
        return box, (self.param, self.aux, self._skeleton.name)

    def __repr__(self) -> str:
        return f"ParamAndAux(param={self.param!r}, aux={self.aux!r})"

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and (hasattr(np.ndarray, name) or name == "at"):
            refuse(self)
        raise AttributeError(f"ParamAndAux has `param` and `aux`, but no {name!r}.")


def refuse(self: ParamAndAux, *args: Any, **kwargs: Any) -> NoReturn:
    """Raises because this box is being used as an array."""
    advice = "Split the result of `init` first: `params, aux = hka.split(model.init(...))`."
    raise OrderingError(
        f"{self._skeleton.name!r} is still a ParamAndAux, but is being used as an array. "
        + (_WAYS_OUT if internals.initializing() else advice)
    )


_BINARY = ["add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow"]
_OTHER = ["array", "jax_array", "getitem", "neg", "pos", "abs", "float", "lt", "le", "gt", "ge"]
for _operator in [*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHER]:
    setattr(ParamAndAux, f"__{_operator}__", refuse)


def assemble(skeleton: Skeleton, children: Iterable[Any]) -> ParamAndAux:
    """A box from its parts. Children may be any objects, as JAX requires."""
    param, *arrays = children
    self = object.__new__(ParamAndAux)
    object.__setattr__(self, "param", param)
    object.__setattr__(self, "_arrays", tuple(arrays))
    object.__setattr__(self, "_skeleton", skeleton)
    return self


def box(param: Any, aux: Any, name: str) -> ParamAndAux:
    """A box that can name its parameter in errors."""
    arrays, skeleton = strip(aux, name)
    if skeleton.hazards and any(isinstance(x, jax.core.Tracer) for x in skeleton.hazards):
        raise TypeError(
            f"The aux of {name!r} hides a traced array where JAX cannot see it, so it would leak. "
            "Register its class, with the array as a data field: "
            "`@jax.tree_util.register_dataclass`."
        )
    return assemble(skeleton, (param, *arrays))


def unbox(value: Any) -> Any:
    """The parameter, whether or not it is boxed."""
    return value.param if isinstance(value, ParamAndAux) else value


def disassemble(self: ParamAndAux) -> tuple[tuple[Any, ...], Skeleton]:
    """The children and the static part of a box."""
    skeleton = self._skeleton
    if skeleton.hazards:  # Something in it may have changed, and then `jit` must trace again.
        skeleton = Skeleton(skeleton.treedef, skeleton.leaves, skeleton.name)
    return (self.param, *self._arrays), skeleton


def _with_keys(self: ParamAndAux) -> tuple[list[tuple[Any, Any]], Skeleton]:
    children, skeleton = disassemble(self)
    names = ["param", *(f"aux_array_{i}" for i in range(len(children) - 1))]
    return list(zip(map(jax.tree_util.GetAttrKey, names), children)), skeleton


jax.tree_util.register_pytree_with_keys(ParamAndAux, _with_keys, assemble, disassemble)

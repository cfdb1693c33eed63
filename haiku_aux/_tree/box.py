"""`ParamAndAux`, the leaf that an annotated `init` returns. The source calls it a box."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import chex
import jax
import numpy as np
from jax.tree_util import GetAttrKey

from haiku_aux._errors import OrderingError
from haiku_aux._tree.static import Skeleton, separate_arrays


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
    _arrays: tuple[chex.Array, ...]
    _skeleton: Skeleton

    def __new__(cls, param: chex.ArrayTree, aux: object) -> "ParamAndAux":
        return box(param, aux, "a parameter")

    @property
    def aux(self) -> Any:
        """The value that the annotator gave."""
        return self._skeleton.with_arrays(self._arrays)

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError("ParamAndAux is immutable. Make a new one: ParamAndAux(param, aux).")

    __delattr__ = __setattr__

    def __reduce__(self) -> tuple[Callable[..., "ParamAndAux"], tuple[object, ...]]:
        return box, (self.param, self.aux, self._skeleton.path)

    def __repr__(self) -> str:
        return f"ParamAndAux(param={self.param!r}, aux={self.aux!r})"

    def __getattr__(self, name: str) -> NoReturn:
        is_array_attribute = hasattr(np.ndarray, name) or name == "at"
        if is_array_attribute and not name.startswith("_"):
            refuse_use_as_array(self)
        raise AttributeError(f"ParamAndAux has `param` and `aux`, but no {name!r}.")


def refuse_use_as_array(boxed: ParamAndAux, *args: object, **kwargs: object) -> NoReturn:
    """Raises because this box is being used as an array."""
    raise OrderingError(
        f"{boxed._skeleton.path!r} is still a ParamAndAux, but is being used as an array. Split "
        "the result of `init` first: `params, aux = hka.split(model.init(...))`. If this happens "
        "during `init`, the parameter is read outside its `attach` block: widen the block, or use "
        "`hka.wrap` on the outermost transform."
    )


_BINARY = ["add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow"]
_OTHER = ["array", "jax_array", "getitem", "neg", "pos", "abs", "float", "lt", "le", "gt", "ge"]
for _operator in [*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHER]:
    setattr(ParamAndAux, f"__{_operator}__", refuse_use_as_array)


def box(param: chex.ArrayTree, aux: object, path: str) -> ParamAndAux:
    """A box that can name its parameter in errors."""
    arrays, skeleton = separate_arrays(aux, path)
    for part in skeleton.mutable_parts:
        if isinstance(part, jax.core.Tracer):
            raise TypeError(
                f"The aux of {path!r} hides a traced array where JAX cannot see it, so it would "
                "leak. Register its class, with the array as a data field: "
                "`@jax.tree_util.register_dataclass`."
            )
    return unflatten_box(skeleton, (param, *arrays))


def unbox(value: object) -> Any:
    """The parameter, whether or not it is boxed."""
    return value.param if isinstance(value, ParamAndAux) else value


def flatten_box(boxed: ParamAndAux) -> tuple[tuple[chex.ArrayTree, ...], Skeleton]:
    """The children and the static part of a box."""
    skeleton = boxed._skeleton
    if skeleton.mutable_parts:  # One of them may have changed, and then `jit` must trace again.
        skeleton = Skeleton(skeleton.treedef, skeleton.leaves, skeleton.path)
    return (boxed.param, *boxed._arrays), skeleton


def unflatten_box(skeleton: Skeleton, children: Iterable[object]) -> ParamAndAux:
    """A box from its parts. The children may be any objects, as JAX requires."""
    param, *arrays = children
    boxed = object.__new__(ParamAndAux)
    object.__setattr__(boxed, "param", param)
    object.__setattr__(boxed, "_arrays", tuple(arrays))
    object.__setattr__(boxed, "_skeleton", skeleton)
    return boxed


def _flatten_with_keys(boxed: ParamAndAux) -> tuple[list[tuple[Any, object]], Skeleton]:
    children, skeleton = flatten_box(boxed)
    names = ["param", *(f"aux_array_{index}" for index in range(len(children) - 1))]
    return [(GetAttrKey(name), child) for name, child in zip(names, children)], skeleton


jax.tree_util.register_pytree_with_keys(ParamAndAux, _flatten_with_keys, unflatten_box, flatten_box)

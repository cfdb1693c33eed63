"""`Info`, and the plain data that it is made of."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from haiku_aux._core.errors import listing
from haiku_aux._core.static import Exact, fingerprint
from haiku_aux._core.tree import Tree, items

ROLES = ("weight", "bias", "norm", "embedding", "other", "unknown")


class Tags(Exact, Mapping[Any, Any]):
    """An immutable, hashable mapping. Two are equal only if their values agree in type too."""

    __slots__ = ("_items", "_key")

    def __init__(self, items: Mapping[Any, Any]) -> None:
        self._items = dict(items)
        self._key = fingerprint(self._items, {})

    def __getitem__(self, key: Any) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if isinstance(other, Tags) else self._items == other

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tags, (self._items,)

    def __repr__(self) -> str:
        return repr(self._items)


NO_TAGS = Tags({})


def class_name(cls: type) -> str:
    """The name by which a class is known once the class itself is gone."""
    return f"{cls.__module__}.{cls.__qualname__}"


@functools.lru_cache(maxsize=1024)
def _lineage(cls: type) -> tuple[str, ...]:
    return tuple(class_name(base) for base in cls.__mro__[:-1])


class ModuleInfo(NamedTuple):
    """A module as plain data: its name, and the qualified names of its class and bases."""

    name: str
    classes: tuple[str, ...]


@functools.lru_cache(maxsize=256)  # So that the parameters of a block share its record.
def module_info(name: str, cls: type) -> ModuleInfo:
    """The record of a module of this name and class."""
    return ModuleInfo(name, _lineage(cls))


class Mark(NamedTuple):
    """A place in the model whose scale depends on a size that no parameter's shape shows."""

    kind: str  # "query" or "readout"
    scope: str  # The module's name as `apply` sees it, without the prefix of any lift.
    size: int
    heads: int = 0


@dataclasses.dataclass(frozen=True)
class Info(Exact):
    """What is known about one parameter: a frozen, hashable record and a pytree leaf.

    Attributes:
        path: `"module/name"`, as the parameter is found in `params`.
        role: "weight", "bias", "norm", "embedding", "other" or "unknown"; never a guess.
        shape: the shape of the stored array.
        dtype: the dtype of the stored array.
        stack_shape: the leading axes beyond the shape that the module asked for.
        fan_in_axes: the input axes of the stored array; never a stack axis.
        fan_out_axes: its output axes.
        axes: one logical name, or None, for each axis of the stored array.
        order: the rank in creation order.
        module: the owner's `name` and `classes`, or None outside any module.
        parents: the same for the modules that called it, outermost first.
        tags: your own fields, as an immutable mapping.
        source: where the role came from: "rule", "tag", "use", or None.
        stacks: for each stack axis, the `order` of the first parameter in that stack.
        init: the initializer's deviation where it is known, or else its description.
        marks: the sizes of attention heads and of marked readouts, which muP needs.
    """

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    axes: tuple[str | None, ...]
    order: int
    role: str = "unknown"
    stack_shape: tuple[int, ...] = ()
    fan_in_axes: tuple[int, ...] = ()
    fan_out_axes: tuple[int, ...] = ()
    module: ModuleInfo | None = None
    parents: tuple[ModuleInfo, ...] = ()
    tags: Tags = NO_TAGS
    source: str | None = None
    stacks: tuple[int, ...] = ()
    init: float | str = ""
    marks: tuple[Mark, ...] = ()

    @property
    def name(self) -> str:
        """The parameter's name within its module."""
        return self.path.removeprefix(f"{self.module.name if self.module else '~'}/")

    @property
    def layer_shape(self) -> tuple[int, ...]:
        """The shape without the stack axes."""
        return self.shape[len(self.stack_shape) :]

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def fan_in(self) -> int | None:
        """The product of the sizes of `fan_in_axes`, or None if there are none."""
        return self._fan(self.fan_in_axes)

    @property
    def fan_out(self) -> int | None:
        """The product of the sizes of `fan_out_axes`, or None if there are none."""
        return self._fan(self.fan_out_axes)

    def _fan(self, axes: tuple[int, ...]) -> int | None:
        return math.prod(self.shape[axis] for axis in axes) if axes else None

    def __hash__(self) -> int:
        return hash((self.path, self.order))

    def __repr__(self) -> str:
        shown = ["stack_shape", "fan_in_axes", "fan_out_axes", "tags"]
        rest = "".join(f", {name}={getattr(self, name)}" for name in shown if getattr(self, name))
        return f"Info({self.path!r}, role={self.role!r}, shape={self.shape}{rest})"


_BLANK = Info("", (), np.dtype("float32"), (), 0)


def evolve(info: Info = _BLANK, /, **changes: Any) -> Info:
    """`dataclasses.replace`, some ten times as fast. It runs several times for each parameter."""
    new = object.__new__(Info)
    object.__setattr__(new, "__dict__", info.__dict__ | changes)
    return new


def infos(aux: Tree, job: str) -> list[Info]:
    """The records of an aux tree in creation order, for a job that needs one everywhere."""
    found = list(items(aux))
    if odd := [f"{path} ({type(v).__name__})" for path, v in found if not isinstance(v, Info)]:
        raise TypeError(
            f"{job} needs an Info for each parameter, but got {listing(odd)}. Take the aux from "
            "`params, aux = hka.split(hka.wrap(model).init(...))` or from `hka.describe`."
        )
    return sorted((info for _, info in found), key=lambda info: info.order)

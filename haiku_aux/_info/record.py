"""`Info`, and the plain data that it is made of."""

import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from haiku_aux._errors import suggestion
from haiku_aux._info.tags import NO_TAGS, Tags, checked_tags
from haiku_aux._tree.fingerprint import StaticValue

KNOWN_ROLES = ("weight", "bias", "norm", "embedding", "other")
ROLES = (*KNOWN_ROLES, "unknown")
ROLES_WITH_FANS = ("weight", "embedding")
STACK_KINDS = ("sequential", "reversed", "parallel", "unknown")


def check_role(role: object, about: str = "") -> str:
    """The role, if it is one."""
    if not (isinstance(role, str) and role in ROLES):
        raise ValueError(f"There is no role {role!r}{about}. {suggestion(role, ROLES)}")
    return str(role)


def class_name(cls: type) -> str:
    """The name by which a class is known once the class itself is gone."""
    return f"{cls.__module__}.{cls.__qualname__}"


@functools.lru_cache(maxsize=1024)
def _class_and_bases(cls: type) -> tuple[str, ...]:
    return tuple(class_name(base) for base in cls.__mro__ if base is not object)


class ModuleInfo(NamedTuple):
    """A module as plain data: its name, and the qualified names of its class and bases."""

    name: str
    classes: tuple[str, ...]


@functools.lru_cache(maxsize=256)  # So that the parameters of a block share its record.
def module_info(name: str, cls: type) -> ModuleInfo:
    """The record of a module of this name and class."""
    return ModuleInfo(name, _class_and_bases(cls))


class Mark(NamedTuple):
    """A fact that one part of haiku_aux leaves on a parameter, to find it again later."""

    kind: str
    data: tuple[Any, ...] = ()  # Numbers, strings and tuples of those, so that it can be saved.


@dataclasses.dataclass(frozen=True)
class Info(StaticValue):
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
        ruled_out: while the role is unknown, the roles that its uses exclude.
        stacks: for each stack axis, the `order` of the first parameter in that stack.
        stack_kinds: for each stack axis, "sequential" if its layers run one after another,
            "reversed" if they do so from the last to the first, "parallel" if they run side by
            side as experts do, or "unknown".
        init: the standard deviation of the initializer that ran, if that is one of Haiku's with
            Python numbers; else the initializer's name.
        marks: facts that haiku_aux keeps for its own use. They are saved, but `==` ignores them.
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
    marks: tuple[Mark, ...] = dataclasses.field(default=(), compare=False)
    ruled_out: tuple[str, ...] = ()
    stack_kinds: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        # Users come here through `dataclasses.replace`. Our own `replace` does not.
        check_role(self.role, f" for {self.path!r}")
        if not isinstance(self.tags, Tags):
            object.__setattr__(self, "tags", checked_tags(self.tags, self.path))
        if not self.stack_kinds:
            object.__setattr__(self, "stack_kinds", ("unknown",) * len(self.stack_shape))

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
        """The size of `fan_in_axes`, or None. It raises if a weight or embedding lacks them."""
        return self._fan(self.fan_in_axes)

    @property
    def fan_out(self) -> int | None:
        """The same for `fan_out_axes`."""
        return self._fan(self.fan_out_axes)

    def _fan(self, axes: tuple[int, ...]) -> int | None:
        if axes:
            return math.prod(self.shape[axis] for axis in axes)
        if self.role in ROLES_WITH_FANS:
            raise ValueError(
                f"{self.path!r} has the role {self.role!r}, but its fan axes are unknown. Give "
                "`fan_in_axes` and `fan_out_axes` with `hka.retag`."
            )
        return None

    def cache_key(self) -> Hashable:
        return self, self.marks

    def __hash__(self) -> int:
        return hash((self.path, self.order))

    def __repr__(self) -> str:
        shown = ["stack_shape", "fan_in_axes", "fan_out_axes", "tags"]
        rest = "".join(f", {name}={getattr(self, name)}" for name in shown if getattr(self, name))
        return f"Info({self.path!r}, role={self.role!r}, shape={self.shape}{rest})"


_FIELD_NAMES = frozenset(field.name for field in dataclasses.fields(Info))
BLANK_INFO = Info("", (), np.dtype("float32"), (), 0)


def replace(info: Info, /, **changes: object) -> Info:
    """`dataclasses.replace`, some ten times as fast. It runs several times for each parameter."""
    if not _FIELD_NAMES.issuperset(changes):
        misspelt = min(changes.keys() - _FIELD_NAMES)
        raise TypeError(f"Info has no field {misspelt!r}. {suggestion(misspelt, _FIELD_NAMES)}")
    new = object.__new__(Info)
    object.__setattr__(new, "__dict__", info.__dict__ | changes)
    return new

"""The user's own fields of an `Info`. They are immutable plain data."""

import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from haiku_aux._tree.fingerprint import MutableParts, StaticValue, fingerprint


class Tags(StaticValue, Mapping[Any, Any]):
    """An immutable, hashable mapping. Two are equal only if their values agree in type too."""

    __slots__ = ("_items", "_key")

    def __init__(self, items: Mapping[Any, object]) -> None:
        self._items = dict(items)
        self._key = fingerprint(self._items, {})

    def __getitem__(self, key: object) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if isinstance(other, Tags) else self._items == other

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Callable[..., "Tags"], tuple[object, ...]]:
        return Tags, (self._items,)

    def __repr__(self) -> str:
        return repr(self._items)


NO_TAGS = Tags({})


def immutable_copy(value: object) -> object:
    """The value with tuples for its lists, frozensets for its sets and `Tags` for its dicts."""
    if type(value) is list or type(value) is tuple:
        return tuple(map(immutable_copy, value))
    if type(value) is set or type(value) is frozenset:
        return frozenset(map(immutable_copy, value))
    if isinstance(value, dict):
        return Tags({key: immutable_copy(item) for key, item in value.items()})
    return value


def checked_tags(given: Mapping[str, object], path: str) -> Tags:
    """An immutable copy of what a user gave as the tags of the parameter at `path`."""
    tags = {key: immutable_copy(value) for key, value in given.items()}
    for key, value in tags.items():
        if _has_mutable_parts(value) or not _can_be_pickled(value):
            raise TypeError(
                f"The tag {key!r} of {path!r} cannot hold this {type(value).__name__}: tags must "
                "be immutable plain data. Keep arrays, closures and objects beside the Info, as "
                "in `hka.wrap(model, lambda ctx: (hka.infer(ctx), value))`."
            )
    return Tags(tags)


def _has_mutable_parts(value: object) -> bool:
    if isinstance(value, Tags):
        return any(map(_has_mutable_parts, value.values()))
    if isinstance(value, tuple):
        return any(map(_has_mutable_parts, value))
    mutable_parts: MutableParts = {}
    fingerprint(value, mutable_parts)
    return bool(mutable_parts)


def _can_be_pickled(value: object) -> bool:
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True

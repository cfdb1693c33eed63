"""Choosing parameters: `where`, `mask` and `retag`."""

import dataclasses
import fnmatch
import glob
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from haiku_aux._core.errors import blame, listing, suggestion
from haiku_aux._core.tree import NewTree, Tree, items, map_paths
from haiku_aux._info.fields import check_role, freeze, with_fields
from haiku_aux._info.record import ROLES, Info, class_name, evolve, infos

Predicate = Callable[[Any], Any]
_FIELDS = ("role", "name", "path", "module", "within")


class Where:
    """A printable predicate on `Info`. Make one with `where`; combine them with &, | and ~."""

    def answer(self, info: Info) -> bool | None:
        """Yes, no, or None where that hangs on an unknown role."""
        raise NotImplementedError

    def tests(self) -> Iterator["_Test"]:
        """The `where` calls that this is made of."""
        raise NotImplementedError

    def __call__(self, info: Info) -> bool:
        if not isinstance(info, Info):
            raise TypeError(f"{self!r} needs an Info, not a {type(info).__name__}.")
        if (answer := self.answer(info)) is None:
            _undecided(self, [info.path])
        return answer

    def __and__(self, other: Predicate) -> "Where":
        return _Join("&", self, _as_where(other))

    def __or__(self, other: Predicate) -> "Where":
        return _Join("|", self, _as_where(other))

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> "Where":
        return _Not(self)

    def __bool__(self) -> NoReturn:
        raise TypeError("Combine selectors with &, | and ~, not with `and`, `or` and `not`.")


@dataclasses.dataclass(frozen=True, repr=False)
class _Test(Where):
    fields: tuple[tuple[str, tuple[str, ...]], ...]
    tags: tuple[tuple[str, Any], ...]
    text: str = dataclasses.field(compare=False)

    def answer(self, info: Info) -> bool | None:
        if not all(key in info.tags and info.tags[key] == value for key, value in self.tags):
            return False
        answer: bool | None = True
        for field, wanted in self.fields:
            if field == "role" and info.role == "unknown" and "unknown" not in wanted:
                answer = None
            elif not _matches(info, field, wanted):
                return False
        return answer

    def tests(self) -> Iterator["_Test"]:
        yield self

    def __repr__(self) -> str:
        return f"where({self.text})"


def _matches(info: Info, field: str, wanted: tuple[str, ...]) -> bool:
    if field == "path":
        return any(info.path == p or fnmatch.fnmatchcase(info.path, p) for p in wanted)
    if field in ("role", "name"):
        return getattr(info, field) in wanted
    modules = (info.module, *info.parents) if field == "within" else (info.module,)
    return any(name in module.classes for module in modules if module for name in wanted)


@dataclasses.dataclass(frozen=True, repr=False)
class _Join(Where):
    sign: str
    left: Where
    right: Where

    def answer(self, info: Info) -> bool | None:
        decisive = self.sign == "|"
        if (left := self.left.answer(info)) is decisive:
            return decisive
        right = self.right.answer(info)
        return right if right is decisive or left is not None else None

    def tests(self) -> Iterator[_Test]:
        yield from self.left.tests()
        yield from self.right.tests()

    def __repr__(self) -> str:
        return f"({self.left!r} {self.sign} {self.right!r})"


@dataclasses.dataclass(frozen=True, repr=False)
class _Not(Where):
    inner: Where

    def answer(self, info: Info) -> bool | None:
        answer = self.inner.answer(info)
        return None if answer is None else not answer

    def tests(self) -> Iterator[_Test]:
        return self.inner.tests()

    def __repr__(self) -> str:
        return f"~{self.inner!r}"


@dataclasses.dataclass(frozen=True, repr=False)
class _Function(Where):
    function: Predicate

    def answer(self, info: Any) -> bool | None:
        if not (isinstance(info, Info) and info.role == "unknown"):
            return self._ask(info)
        # We cannot see into a function, but we can ask it about each role in turn.
        answer = self._ask(info)
        try:
            guesses = {self._ask(evolve(info, role=role)) for role in ROLES[:-1]}
        except (TypeError, IndexError):  # It went on to the fans, which are unknown too.
            return None
        return answer if len(guesses) == 1 else None

    def _ask(self, value: Any) -> bool:
        answer = self.function(value)
        boolean = getattr(answer, "dtype", None) == np.bool_ and answer.shape == ()
        if not (isinstance(answer, bool) or boolean):
            raise TypeError(f"The selector {self!r} must return a bool, but gave {answer!r}.")
        return bool(answer)

    def tests(self) -> Iterator[_Test]:
        return iter(())

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", repr(self.function))


def _as_where(selector: Any) -> Where:
    if isinstance(selector, type) or not callable(selector):
        raise TypeError(
            f"A selector is `hka.where(...)` or a function from aux to bool, not {selector!r}."
        )
    return selector if isinstance(selector, Where) else _Function(selector)


def where(
    *,
    role: Any = None,
    name: Any = None,
    path: Any = None,
    module: Any = None,
    within: Any = None,
    **tags: Any,
) -> Where:
    """A selector of the parameters that meet all these conditions. Combine with &, | and ~.

    Each of the first five takes one value or a tuple of alternatives.

    Args:
        role: a role.
        name: the parameter's own name, such as "w".
        path: a glob over `"module/name"`, in which `*` also matches `/`.
        module: the class of the owner, or a base of it.
        within: the same for the owner or any module that called it.
        **tags: values that the tags must equal.

    >>> hka.where(role="weight") & ~hka.where(within=hk.MultiHeadAttention)
    (where(role='weight') & ~where(within=MultiHeadAttention))
    """
    fields, text = [], []
    for field, given in zip(_FIELDS, (role, name, path, module, within)):
        if given is None:
            continue
        options = tuple(given) if isinstance(given, tuple | list | set | frozenset) else (given,)
        kind = type if field in ("module", "within") else str
        if not options or not all(isinstance(option, kind) for option in options):
            what = "a class, such as hk.Linear" if kind is type else "a string"
            raise TypeError(f"where({field}=...) takes {what}, or a tuple of them; got {given!r}.")
        if field == "role":
            options = tuple(map(check_role, options))
        shown = ", ".join(o.__name__ if kind is type else repr(o) for o in options)
        text.append(f"{field}={shown}" if len(options) == 1 else f"{field}=({shown})")
        fields.append((field, tuple(map(class_name, options)) if kind is type else options))
    text += [f"{key}={value!r}" for key, value in tags.items()]
    frozen = tuple((key, freeze(value)) for key, value in tags.items())
    return _Test(tuple(fields), frozen, ", ".join(text))


def _undecided(selector: Where, paths: list[str]) -> NoReturn:
    raise ValueError(f"The answer of {selector!r} hangs on a role. {unknown_roles(paths)}")


def unknown_roles(paths: list[str]) -> str:
    """Tells which roles are unknown, and how to settle them."""
    return (
        f"The role is unknown for {listing(paths)}. Let `aux = hka.infer_from_use(aux, model, "
        "*args)` read it from the model, or state it: `aux = hka.retag(aux, "
        f"hka.where(path={glob.escape(paths[0])!r}), role=...)`. "
        "`hka.where(role='unknown')` selects all such parameters."
    )


def mask(aux: Tree, where: Predicate) -> NewTree:
    """A tree of Python bools, for `optax.adamw(mask=...)` and the like.

    Raises:
        ValueError: if the answer hangs on an unknown role, or no parameter has a tag in `where`.

    >>> aux = hka.describe(hk.transform(lambda x: hk.Linear(2)(x)), jnp.ones(3))
    >>> hka.mask(aux, hka.where(role="weight"))
    {'linear': {'w': True, 'b': False}}
    """
    selector = _as_where(where)
    if tests := list(selector.tests()):
        known = {key for info in infos(aux, repr(selector)) for key in info.tags}
        for key in (key for test in tests for key, _ in test.tags if key not in known):
            raise ValueError(
                f"No parameter has the tag {key!r} of {selector!r}. "
                + suggestion(key, [*known, *_FIELDS])
            )

    def answer(path: str, value: Any) -> bool | None:
        with blame(path):
            return selector.answer(value)

    answers = map_paths(answer, aux)
    if undecided := [path for path, value in items(answers) if value is None]:
        _undecided(selector, undecided)
    return answers


def select(aux: Tree, where: Predicate) -> NewTree:
    """A mask that must choose something."""
    chosen = mask(aux, where)
    if any(value for _, value in items(chosen)):
        return chosen
    selector = _as_where(where)
    hints = [hint for test in selector.tests() for hint in _hints(test, infos(aux, "where"))]
    advice = " ".join(hints) or "`print(hka.summary(aux))` shows what there is."
    raise ValueError(f"{selector!r} matches no parameter. {advice}")


def _hints(test: _Test, records: list[Info]) -> Iterator[str]:
    for field, wanted in test.fields:
        if field in ("role", "name", "path") and not any(
            _matches(i, field, wanted) for i in records
        ):
            known = [getattr(info, field) for info in records]
            yield f"No {field} is {wanted[0]!r}. {suggestion(wanted[0], known)}"
    for key, value in test.tags:
        if value not in (values := [info.tags[key] for info in records if key in info.tags]):
            yield f"No tag {key} is {value!r}. {suggestion(value, map(str, values))}"


def retag(aux: Tree, where: Predicate, **fields: Any) -> NewTree:
    """A new aux tree with fields set on the selected parameters: `tag`, from outside.

    Raises:
        ValueError: if `where` matches nothing.

    >>> aux = hka.describe(hk.transform(lambda x: hk.Linear(2)(x)), jnp.ones(3))
    >>> hka.retag(aux, hka.where(name="w"), axes=("embed", "mlp"))["linear"]["w"].axes
    ('embed', 'mlp')
    """

    def change(path: str, info: Any, chosen: bool) -> Any:
        if chosen and not isinstance(info, Info):
            raise TypeError(f"`retag` needs an Info at {path!r}, not a {type(info).__name__}.")
        return with_fields(info, fields, "tag") if chosen else info

    return map_paths(change, aux, select(aux, where))

"""Selectors: `where`, and the ways to combine them."""

import abc
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax
import numpy as np

from haiku_aux._info.lookup import infos_in, with_info
from haiku_aux._info.record import KNOWN_ROLES, Info, replace
from haiku_aux._info.unknown_roles import explain_unknown_roles
from haiku_aux._select.conditions import KEYWORDS, Condition, field_condition, tag_condition

Selector = Callable[[Any], Any]  # A `Where`, or any function from an aux value to a bool.
# None if it depends on an unknown role, and an array if the layers of a stack differ.
Answer = bool | np.ndarray | None
OneOrMore = Any  # One value, or a tuple, list or set of alternatives.

# Where a selector that is called on a single parameter leaves its conditions, to be checked later.
pending_conditions: contextvars.ContextVar[dict[str, Condition] | None] = contextvars.ContextVar(
    "pending_conditions", default=None
)


class Where(abc.ABC):
    """A printable selector. Make one with `where`, and combine them with &, | and ~."""

    @abc.abstractmethod
    def answer(self, value: object, info: Any) -> Answer:
        """The answer for an aux value, which holds `info`."""

    def parts(self) -> tuple["Where", ...]:
        """The selectors that this one combines."""
        return ()

    def required_conditions(self) -> Iterator[Condition]:
        """The conditions that must each match some parameter."""
        for part in self.parts():
            yield from part.required_conditions()

    def needs_info(self) -> bool:
        """Whether it reads fields of `Info` itself."""
        return any(part.needs_info() for part in self.parts())

    def may_match_nothing(self) -> bool:
        """Whether any part of it is optional."""
        return any(part.may_match_nothing() for part in self.parts())

    def optional(self) -> "Where":
        """The same selector, allowed to match nothing."""
        return _Optional(self)

    def __call__(self, value: object) -> bool:
        infos = list(infos_in(value))
        if len(infos) != 1:
            raise TypeError(_why_no_info(self, value))
        (info,) = infos
        pending = pending_conditions.get()
        if pending is not None:
            pending.update({repr(each): each for each in self.required_conditions()})
        answer = self.answer(value, info)
        if answer is None:
            refuse_to_guess(self, [info])
        return for_whole_parameter(self, info.path, answer)

    def __and__(self, other: Selector) -> "Where":
        return _Combination("&", self, as_where(other))

    def __or__(self, other: Selector) -> "Where":
        return _Combination("|", self, as_where(other))

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> "Where":
        return _Not(self)

    def __bool__(self) -> NoReturn:
        raise TypeError("Combine selectors with &, | and ~, not with `and`, `or` and `not`.")


def _why_no_info(selector: Where, value: object) -> str:
    advice = ""
    if isinstance(value, jax.Array) and value.shape == ():
        advice = (
            " `optax.inject_hyperparams` takes any function for a schedule: name this argument "
            "in its `static_args`."
        )
    return f"{selector!r} needs one Info, but got a {type(value).__name__}.{advice}"


@dataclasses.dataclass(frozen=True, repr=False)
class _AllOf(Where):
    conditions: tuple[Condition, ...]
    text: str = dataclasses.field(compare=False)

    def answer(self, value: object, info: Info) -> Answer:
        answers = [condition.answer(info) for condition in self.conditions]
        if False in answers:
            return False
        return None if None in answers else True

    def required_conditions(self) -> Iterator[Condition]:
        return iter(self.conditions)

    def needs_info(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"where({self.text})"


@dataclasses.dataclass(frozen=True, repr=False)
class _Combination(Where):
    sign: str
    left: Where
    right: Where

    def answer(self, value: object, info: Info | None) -> Answer:
        decisive = self.sign == "|"  # The answer of one side that settles the whole.
        left = self.left.answer(value, info)
        if left is decisive:
            return decisive
        right = self.right.answer(value, info)
        if right is decisive:
            return decisive
        if left is None or right is None:
            return None
        return _simplified(left | right if self.sign == "|" else left & right)

    def parts(self) -> tuple[Where, ...]:
        return self.left, self.right

    def __repr__(self) -> str:
        return f"({self.left!r} {self.sign} {self.right!r})"


@dataclasses.dataclass(frozen=True, repr=False)
class _Not(Where):
    inner: Where

    def answer(self, value: object, info: Info | None) -> Answer:
        answer = self.inner.answer(value, info)
        return None if answer is None else answer ^ True

    def parts(self) -> tuple[Where, ...]:
        return (self.inner,)

    def __repr__(self) -> str:
        return f"~{self.inner!r}"


@dataclasses.dataclass(frozen=True, repr=False)
class _Optional(Where):
    inner: Where

    def answer(self, value: object, info: Info | None) -> Answer:
        return self.inner.answer(value, info)

    def parts(self) -> tuple[Where, ...]:
        return (self.inner,)

    def required_conditions(self) -> Iterator[Condition]:
        return iter(())

    def may_match_nothing(self) -> bool:
        return True

    def __repr__(self) -> str:
        inner = f"({self.inner!r})" if self.inner.parts() else repr(self.inner)
        return f"{inner}.optional()"


@dataclasses.dataclass(frozen=True, repr=False)
class _Function(Where):
    function: Selector

    def answer(self, value: object, info: Info | None) -> Answer:
        answer = self._ask(value, info)
        if info is None or info.role != "unknown":
            return answer
        # We cannot see into a function, but we can ask it about each possible role in turn.
        guesses = [replace(info, role=role) for role in KNOWN_ROLES if role not in info.ruled_out]
        try:
            answers = [self._ask(with_info(value, guess), guess) for guess in guesses]
        except (TypeError, IndexError, ValueError):  # It went on to the fans, which are unknown.
            return None
        return answer if all(np.array_equal(each, answers[0]) for each in answers) else None

    def _ask(self, value: object, info: Info | None) -> bool | np.ndarray:
        answer = self.function(value)
        if isinstance(answer, bool):
            return answer
        if getattr(answer, "dtype", None) != np.bool_:
            raise TypeError(f"The selector {self!r} must return a bool, but gave {answer!r}.")
        stack_shape = info.stack_shape if info else ()
        if answer.shape not in ((), stack_shape):
            raise TypeError(
                f"The selector {self!r} must return a bool, or one for each layer of a stack, but "
                f"gave the shape {answer.shape} where the stack axes are {stack_shape}. Limit it "
                "to one stack, as in `where(path='stack/*') & function`."
            )
        return _simplified(np.asarray(answer))

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", repr(self.function))


def _simplified(answer: bool | np.ndarray) -> bool | np.ndarray:
    """One bool, if all the layers agree."""
    if isinstance(answer, bool):
        return answer
    return answer if answer.any() and not answer.all() else bool(answer.any())


def for_whole_parameter(selector: Where, path: str, answer: bool | np.ndarray) -> bool:
    """The answer, for a job that cannot treat the layers of a stack differently."""
    if isinstance(answer, np.ndarray):
        raise TypeError(
            f"{selector!r} must return a bool here, but selects some layers of {path!r}. Only "
            "`hka.finetune` and `hka.optim.freeze` take part of a stack."
        )
    return answer


def as_where(selector: object) -> Where:
    """The selector, or a plain function as one."""
    if isinstance(selector, type) or not callable(selector):
        raise TypeError(
            f"A selector is `hka.where(...)` or a function from aux to bool, not {selector!r}."
        )
    return selector if isinstance(selector, Where) else _Function(selector)


def where(
    *,
    role: OneOrMore = None,
    name: OneOrMore = None,
    path: OneOrMore = None,
    module: OneOrMore = None,
    within: OneOrMore = None,
    **tags: OneOrMore,
) -> Where:
    """A selector of the parameters that meet all these conditions. Combine with &, | and ~.

    Each condition takes one value or a tuple of alternatives. Every name, path and tag value must
    match some parameter of the model; `where(...).optional()` lifts that.

    Args:
        role: a role.
        name: the parameter's own name, such as "w".
        path: a glob over `"module/name"`, in which `*` also matches `/`.
        module: the class of the owner, or a base of it, or the qualified name of such a class.
        within: the same for the owner or any module that called it.
        **tags: values that the tags must equal.

    >>> hka.where(role="weight") & ~hka.where(within=hk.MultiHeadAttention)
    (where(role='weight') & ~where(within=MultiHeadAttention))
    """
    conditions: list[Condition] = []
    text = []
    for keyword, given in zip(KEYWORDS, (role, name, path, module, within)):
        if given is not None:
            is_several = isinstance(given, tuple | list | set | frozenset)
            options = tuple(given) if is_several else (given,)
            conditions.append(field_condition(keyword, options, given))
            shown = ", ".join(getattr(each, "__name__", None) or repr(each) for each in options)
            text.append(f"{keyword}={shown}" if len(options) == 1 else f"{keyword}=({shown})")
    for key, given in tags.items():
        conditions.append(tag_condition(key, given))
        text.append(f"{key}={given!r}")
    return _AllOf(tuple(conditions), ", ".join(text))


def refuse_to_guess(selector: Where, infos: list[Info]) -> NoReturn:
    """Raises because the answer for these parameters depends on their unknown roles."""
    raise ValueError(f"Cannot evaluate {selector!r}. {explain_unknown_roles(infos)}")

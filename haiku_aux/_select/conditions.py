"""The keywords of `where`: what each one matches, and how a misspelt one shows."""

import abc
import dataclasses
import fnmatch
from collections.abc import Iterator
from typing import Any

from haiku_aux._errors import suggestion
from haiku_aux._info.record import Info, check_role, class_name
from haiku_aux._info.tags import immutable_copy

Answer = bool | None  # None where it depends on a role that is unknown.

KEYWORDS = ("role", "name", "path", "module", "within")


@dataclasses.dataclass(frozen=True)
class Condition(abc.ABC):
    """One keyword of `where`, with its alternatives."""

    keyword: str
    options: tuple[Any, ...]

    @abc.abstractmethod
    def matches(self, info: Info, option: Any) -> Answer:
        """Whether the parameter meets one alternative."""

    def answer(self, info: Info) -> Answer:
        return any(self.matches(info, option) for option in self.options)

    @abc.abstractmethod
    def find_mistake(self, infos: list[Info]) -> str | None:
        """What looks misspelt, given all the parameters of the model."""

    def unmatched(self, infos: list[Info]) -> Iterator[Any]:
        """The alternatives that no parameter meets."""
        for option in self.options:
            if not any(self.matches(info, option) for info in infos):
                yield option


class _Role(Condition):
    def matches(self, info: Info, option: str) -> Answer:
        return info.role == option

    def answer(self, info: Info) -> Answer:
        if info.role != "unknown" or "unknown" in self.options:
            return info.role in self.options
        return False if set(self.options) <= set(info.ruled_out) else None

    def find_mistake(self, infos: list[Info]) -> None:
        return None  # `where` has checked the spelling, and a model need not have every role.


class _Text(Condition):
    def matches(self, info: Info, option: str) -> bool:
        if self.keyword == "name":
            return info.name == option
        return info.path == option or fnmatch.fnmatchcase(info.path, option)

    def find_mistake(self, infos: list[Info]) -> str | None:
        option = next(self.unmatched(infos), None)
        if option is None:
            return None
        known = [getattr(info, self.keyword) for info in infos]
        advice = suggestion(option, known)
        if self.keyword == "path" and any(path.startswith(f"{option}/") for path in known):
            advice = f"Did you mean {f'{option}/*'!r}? A path is 'module/name'."
        return f"No parameter has the {self.keyword} {option!r}. {advice}"


@dataclasses.dataclass(frozen=True)
class _Class(Condition):
    """Its options are qualified names."""

    short_names: tuple[str | None, ...]  # Without the Python module; None if given as a string.

    def classes_of(self, info: Info) -> Iterator[str]:
        modules = (info.module, *info.parents) if self.keyword == "within" else (info.module,)
        return (name for module in modules if module for name in module.classes)

    def matches(self, info: Info, option: str) -> bool:
        return option in self.classes_of(info)

    def find_mistake(self, infos: list[Info]) -> str | None:
        for option in self.unmatched(infos):
            recorded = {name for info in infos for name in self.classes_of(info)}
            short_name = self.short_names[self.options.index(option)]
            if short_name is None:
                return f"No class is recorded as {option!r}. {suggestion(option, recorded)}"
            namesakes = sorted(name for name in recorded if name.endswith(f".{short_name}"))
            if namesakes:
                return (
                    f"The aux has no class {option}, but has {namesakes[0]}. If the class has "
                    f"moved, describe the model again, or pass the string {namesakes[0]!r}."
                )
        return None


@dataclasses.dataclass(frozen=True)
class _Tag(Condition):
    """A tuple stands for alternatives, and also for a tag that is that very tuple."""

    whole: object

    def matches(self, info: Info, option: object) -> bool:
        return self.keyword in info.tags and info.tags[self.keyword] == option

    def answer(self, info: Info) -> Answer:
        return self.matches(info, self.whole) or super().answer(info)

    def find_mistake(self, infos: list[Info]) -> str | None:
        key = self.keyword
        values = [info.tags[key] for info in infos if key in info.tags]
        if not values:
            known = [*{key for info in infos for key in info.tags}, *KEYWORDS]
            return f"No parameter has the tag {key!r}. {suggestion(key, known)}"
        unmatched = list(self.unmatched(infos))
        if self.whole not in values:
            missing = unmatched if self.options else [self.whole]
            if not missing:
                return None
            advice = suggestion(missing[0], map(str, values))
            return f"No parameter has {key}={missing[0]!r}. {advice}"
        if self.options != (self.whole,) and len(unmatched) < len(self.options):
            return (
                f"{key}={self.whole!r} is both the value of a tag and a list of such values. For "
                f"the first, write {key}=({self.whole!r},). For the second, join them with |."
            )
        return None


def field_condition(keyword: str, options: tuple[Any, ...], given: object) -> Condition:
    """The condition for one of the keywords that are fields of `Info`."""
    takes_classes = keyword in ("module", "within")

    def is_valid(option: object) -> bool:
        if takes_classes:
            return isinstance(option, type) or (isinstance(option, str) and "." in option)
        return isinstance(option, str)

    if not options or not all(map(is_valid, options)):
        wanted = "a class, such as hk.Linear" if takes_classes else "a string"
        raise TypeError(f"where({keyword}=...) takes {wanted}, or a tuple of them; got {given!r}.")
    if takes_classes:
        names = [class_name(option) if isinstance(option, type) else option for option in options]
        short_names = [getattr(option, "__qualname__", None) for option in options]
        return _Class(keyword, tuple(names), tuple(short_names))
    if keyword == "role":
        return _Role(keyword, tuple(map(check_role, options)))
    return _Text(keyword, options)


def tag_condition(key: str, given: object) -> Condition:
    """The condition for any other keyword."""
    whole = immutable_copy(given)
    alternatives = tuple(whole) if isinstance(whole, tuple | frozenset) else (whole,)
    return _Tag(key, alternatives, whole)

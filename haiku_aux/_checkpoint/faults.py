"""Gathers all that is wrong with a set of rules into one error that is easy to act on."""

import dataclasses
import difflib
import re
from collections.abc import Callable, Mapping

_NUMBER = re.compile(r"(?<![A-Za-z])\d+")
_LINES_WITH_HINTS = 40  # For each heading. The search for near names is slow for long lists.

Shapes = Mapping[str, tuple[int, ...]]


@dataclasses.dataclass
class _Line:
    name: str
    detail: str
    candidates: Shapes
    fits: Callable[[str], bool]
    others: int = 0  # How many more there are that differ from it in numbers alone.


class Faults:
    """Faults under headings. Those that differ only by a layer's number share a line."""

    def __init__(self) -> None:
        self._lines: dict[str, dict[tuple[str, str], _Line]] = {}

    def add(
        self,
        heading: str,
        name: str,
        detail: str,
        candidates: Shapes | None = None,
        fits: Callable[[str], bool] = lambda _: True,
    ) -> None:
        """The line also names the nearest of `candidates`, preferring those that fit."""
        lines = self._lines.setdefault(heading, {})
        shapes = re.findall(r"\([\d, ]*\)", detail)
        kind = _without_numbers(name), _without_numbers(detail) + "".join(shapes)
        if kind in lines:
            lines[kind].others += 1
        else:
            lines[kind] = _Line(name, detail, candidates or {}, fits)

    def raise_if_any(self) -> None:
        """Raises a ValueError with all of them."""
        if not self._lines:
            return
        text = ["The tensors, the rules and the model do not fit together."]
        for heading, lines in self._lines.items():
            text.append(f"\n{heading}:")
            for position, line in enumerate(lines.values()):
                others = f" (and {line.others} more like it)" if line.others else ""
                hint = _nearest(line) if position < _LINES_WITH_HINTS else ""
                text.append(f"  {line.name}{others} {line.detail}".rstrip() + hint)
        raise ValueError("\n".join(text))


def _without_numbers(text: str) -> str:
    return _NUMBER.sub("#", text)


def _words(name: str) -> str:
    """A name, spelt so that PyTorch's and Haiku's conventions look alike."""
    words = re.findall(r"[a-z]+|\d+", name.lower())
    synonyms = {"weight": "w", "kernel": "w", "scale": "w", "bias": "b", "offset": "b"}
    return " ".join(synonyms.get(word, word) for word in words)


def _nearest(line: _Line) -> str:
    one_of_each = {_without_numbers(name): name for name in reversed(list(line.candidates))}
    own_words = _words(line.name)

    def closeness(name: str) -> float:
        return line.fits(name) + difflib.SequenceMatcher(None, own_words, _words(name)).ratio()

    best = max(one_of_each.values(), key=closeness, default=None)
    return "" if best is None else f"; nearest: {best} {line.candidates[best]}"

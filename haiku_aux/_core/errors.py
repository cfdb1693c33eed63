"""Our one exception class, and the pieces that error messages share."""

import difflib
from collections.abc import Iterable

_SHOWN = 5


class OrderingError(ValueError):
    """A hook, or code that expects an array, would meet a `ParamAndAux`.

    The message names the hook or the parameter, and the way out.
    """


def listing(items: Iterable[str]) -> str:
    """The first few items, and a count of the rest."""
    items = list(items)
    rest = f" and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return ", ".join(items[:_SHOWN]) + rest


def suggestion(word: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else lists them."""
    known = sorted(set(known))
    if near := difflib.get_close_matches(str(word), known, n=1):
        return f"Did you mean {near[0]!r}?"
    return f"Known: {listing(map(repr, known))}." if known else "There are none."


class blame:
    """Adds the parameter's name to whatever a user's callback raises in this block."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            error.add_note(f"haiku_aux was handling the parameter {self.path!r}.")

"""Our one exception class, and the pieces that error messages share."""

import difflib
from collections.abc import Iterable

_ITEMS_SHOWN = 5


class OrderingError(ValueError):
    """A hook, or code that expects an array, would meet a `ParamAndAux`.

    The message names the hook or the parameter, and the way out.
    """


def listing(items: Iterable[str]) -> str:
    """The first few items, and a count of the rest."""
    items = list(items)
    shown = ", ".join(items[:_ITEMS_SHOWN])
    hidden = len(items) - _ITEMS_SHOWN
    return f"{shown} and {hidden} more" if hidden > 0 else shown


def suggestion(word: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else lists them."""
    known = sorted(set(known))
    nearest = difflib.get_close_matches(str(word), known, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Known: {listing(map(repr, known))}." if known else "There are none."


class naming_parameter:
    """Adds the parameter's path to whatever a user's function raises in this block."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            error.add_note(f"haiku_aux was handling the parameter {self.path!r}.")

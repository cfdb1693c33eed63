"""Keeps Python's cycle collector out of work that only builds things."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For work that makes many small objects and keeps them, such as a trace or a large tree.

    Searching those for garbage, again and again, can take longer than the work itself. Reference
    counting goes on as ever.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

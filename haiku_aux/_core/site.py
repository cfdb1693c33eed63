"""Where in a running `init` we are: the open contexts, the calling modules and the lifts."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import haiku as hk

from haiku_aux._core import internals
from haiku_aux._core.ledger import Ledger
from haiku_aux._core.static import Skeleton


@dataclasses.dataclass(eq=False)
class Layer:
    """One context. It has an annotator, or a note that annotators may read."""

    annotator: Callable[["Context"], Any] | None
    note: Any
    key: Hashable  # Equal for contexts that would annotate alike.
    open: bool = True


@dataclasses.dataclass
class Memory:
    """What one `init` remembers from start to end."""

    ranks: dict[Hashable, int] = dataclasses.field(default_factory=dict)
    annotations: dict[Hashable, tuple[Skeleton, int]] = dataclasses.field(default_factory=dict)
    # By id, as dataclass modules are unhashable. Holding the module keeps its id its own.
    births: dict[int, tuple[hk.Module, tuple[Layer, ...]]] = dataclasses.field(default_factory=dict)


class Site(NamedTuple):
    """The state of the hooks at one point of a model."""

    depth: int  # Transforms nested deeper than this are not lifted, and so are not ours.
    memory: Memory
    ledger: Ledger
    layers: tuple[Layer, ...] = ()
    callers: tuple[tuple[str, hk.Module], ...] = ()  # Each with the prefix of its lifts.
    method_class: type | None = None  # The class that defines the running method.
    lifts: tuple[str, ...] = ()
    prefix: str = ""
    wrapped: bool = False
    final: bool = False  # Whether a `wrap` will see the parameter in its final place.


@dataclasses.dataclass(eq=False, slots=True)
class Context:
    """What an annotator knows about a parameter while Haiku creates it.

    Attributes:
        full_name: `"module/name"`, with the prefix of any enclosing lift or `layer_stack`.
        name: the name given to `hk.get_parameter`.
        module: the module that owns the parameter, or None.
        shape: the shape that the module asked for.
        dtype: the dtype that the module asked for.
        init: the module's initializer.
        param: the new value.
        aux: what the enclosing contexts gave; None in the outermost.
    """

    full_name: str
    name: str
    module: hk.Module | None
    shape: tuple[int, ...]
    dtype: Any
    init: Any
    param: Any
    aux: Any
    _site: Site = dataclasses.field(repr=False)
    _rank: int = dataclasses.field(repr=False)

    @property
    def parents(self) -> tuple[hk.Module, ...]:
        """The modules whose calls led here since our outermost hook, outermost first."""
        return tuple([caller for _, caller in self._site.callers if caller is not self.module])


class _Thread(threading.local):
    site: Site | None = None


thread = _Thread()


def current() -> Site | None:
    """The site, if parameters created now would be part of an annotated model."""
    site = thread.site
    return site if site and internals.transform_depth() <= site.depth else None


@contextlib.contextmanager
def at(site: Site) -> Iterator[None]:
    """Makes `site` the current one."""
    before, thread.site = thread.site, site
    try:
        yield
    finally:
        thread.site = before

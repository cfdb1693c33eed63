"""Where in a running `init` we are: the open scopes, the calling modules and the lifts."""

import abc
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import haiku as hk

from haiku_aux._capture import haiku_internals
from haiku_aux._capture.initializer_runs import PLAIN_RUNNER, InitializerRunner
from haiku_aux._tree.static import Skeleton


class Note(abc.ABC):
    """Something that a block of the model says about the parameters created in it."""

    @abc.abstractmethod
    def check_used(self, names: set[str]) -> None:
        """Runs when `init` ends, with the names of the parameters created under an equal note."""


@dataclasses.dataclass(eq=False)
class AnnotationScope:
    """One `attach`, `wrap` or `tag` block. It has an annotator, or a note for annotators."""

    key: Hashable  # Equal for scopes that would annotate alike.
    annotator: Callable[[Any], object] | None = None
    note: Note | None = None
    is_open: bool = True
    applies_last: bool = False  # It wraps a model that was wrapped already.


class Annotation(NamedTuple):
    """What the annotators gave a parameter when it was first created."""

    skeleton: Skeleton
    array_count: int


@dataclasses.dataclass
class InitCache:
    """What one `init` remembers from start to end."""

    ranks: dict[Hashable, int] = dataclasses.field(default_factory=dict)
    annotations: dict[object, Annotation] = dataclasses.field(default_factory=dict)
    # By the key of its scope: each note, and the names of the parameters created under it.
    notes: dict[Hashable, tuple[Note, set[str]]] = dataclasses.field(default_factory=dict)
    # The last two go by id, since modules and arrays may be unhashable. Each value holds its
    # object, so that the id is not reused.
    constructed_in: dict[int, tuple[hk.Module, tuple[AnnotationScope, ...]]] = dataclasses.field(
        default_factory=dict
    )
    lifted_stacks: dict[int, tuple[object, tuple[Any, ...]]] = dataclasses.field(
        default_factory=dict
    )


class Caller(NamedTuple):
    """A module whose method is running."""

    prefix: str  # That of the lifts around it.
    module: hk.Module


class HookState(NamedTuple):
    """The state of the hooks at one point of a model."""

    depth: int  # Transforms nested deeper than this are not lifted, and so are not ours.
    cache: InitCache
    log: Any  # The `CreationLog` of the innermost transform.
    runner: InitializerRunner = PLAIN_RUNNER
    scopes: tuple[AnnotationScope, ...] = ()
    callers: tuple[Caller, ...] = ()
    method_class: type | None = None  # The class that defines the running method.
    lifts: tuple[str, ...] = ()
    prefix: str = ""
    under_wrap: bool = False
    sees_final_path: bool = False  # Whether a `wrap` encloses all the lifts.
    rewrapping_scope: AnnotationScope | None = None  # That of a `wrap` with no lift inside it.


class _Thread(threading.local):
    state: HookState | None = None


thread = _Thread()


def current_state() -> HookState | None:
    """The state, if parameters created now would be part of an annotated model."""
    state = thread.state
    return state if state and haiku_internals.transform_depth() <= state.depth else None


@contextlib.contextmanager
def using_state(state: HookState) -> Iterator[None]:
    """Makes `state` the current one."""
    before = thread.state
    thread.state = state
    try:
        yield
    finally:
        thread.state = before

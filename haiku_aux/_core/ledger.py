"""The order in which parameters were created, and the stacks that they lie in.

None of this can ride in the boxes: the branches of `hk.cond` and the layers of a transparent
`layer_stack` must have equal static data.
"""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from haiku_aux._core import internals
from haiku_aux._core.box import unbox

Key = tuple[str, str]


class Entry(NamedTuple):
    """What is known of one parameter beside its aux."""

    site: Any
    shape: tuple[int, ...]  # Of one layer.
    init: Any = None
    module: Any = None
    stacks: tuple[Hashable, ...] = ()  # For each stack axis, a token shared by that stack.
    copies: tuple[tuple[int, int], ...] = ()  # For each transparent stack: callers outside, layer.
    marks: tuple[Any, ...] = ()  # Left by the model after this parameter and before the next.


def shape_of(leaf: Any) -> tuple[int, ...]:
    """The stored shape. A creator may store something that has none."""
    return tuple(getattr(unbox(leaf), "shape", ()))


class Ledger:
    """The parameters of one transform, in creation order."""

    def __init__(self) -> None:
        self.entries: dict[Key, Entry] = {}
        self._stack = object()
        self._reads: dict[str, int] = {}

    def created(self, key: Key, entry: Entry, param: Any) -> None:
        """Adds a parameter that came through the creators, which may have made it a stack."""
        if (extra := len(shape_of(param)) - len(entry.shape)) > 0:
            # Such a stack has no edges that hooks can see. It is over once its loop has come
            # round, which shows as a second read of each of its parameters.
            if not self._reads:
                self._stack = object()
            self._reads["/".join(key)] = 0
            entry = entry._replace(stacks=(self._stack,) * extra)
        self.entries.pop(key, None)  # `hk.eval_shape` may have made and dropped it before.
        self.entries[key] = entry

    def read(self, full_name: str) -> None:
        if full_name in self._reads:
            self._reads[full_name] += 1
            if self._reads[full_name] > 1:
                del self._reads[full_name]

    def mark(self, mark: Any) -> None:
        """Keeps something that the model said with the latest parameter."""
        if key := next(reversed(self.entries), None):
            marks = dict.fromkeys((*self.entries[key].marks, mark))  # A loop repeats its marks.
            self.entries[key] = self.entries[key]._replace(marks=tuple(marks))

    def settle(self, params: Mapping[str, Mapping[str, Any]], site: Any) -> dict[Key, Entry]:
        """An entry for just the parameters that this ledger's `init` returned."""
        leaves = {(m, n): leaf for m, bundle in params.items() for n, leaf in bundle.items()}
        settled, stack = {}, object()
        for key in {**self.entries, **leaves}:
            if key in leaves:
                shape = shape_of(leaves[key])
                entry = self.entries.get(key) or Entry(site, shape)
                if (extra := len(shape) - len(entry.shape) - len(entry.stacks)) > 0:
                    entry = entry._replace(stacks=(stack,) * extra + entry.stacks)
                settled[key] = entry
        return settled

    def unstack(self, lifter: Any, params: Mapping[str, Any], callers: int) -> None:
        """Follows the renaming that a transparent `layer_stack` does after creation."""
        layers = internals.unstacked_names(lifter, (m for m, _ in self.entries), params)
        if layers is not None:
            self.entries = {
                (names[m], n): entry._replace(
                    stacks=tuple((stack, layer) for stack in entry.stacks),
                    copies=((callers, layer), *entry.copies),
                )
                for layer, names in enumerate(layers)
                for (m, n), entry in self.entries.items()
                if m in names
            }

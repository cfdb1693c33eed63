"""The order in which parameters were created, and the stacks that they lie in.

None of this can ride in the boxes: the branches of `hk.cond` and the layers of a transparent
`layer_stack` must have equal static data.
"""

import collections
import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import haiku as hk

from haiku_aux._capture import haiku_internals
from haiku_aux._capture.initializer_runs import Initializer, InitializerRun
from haiku_aux._capture.state import HookState
from haiku_aux._tree.box import unbox
from haiku_aux._tree.paths import Key, Tree, by_key


@dataclasses.dataclass(eq=False)
class Stack:
    """One axis along which parameters hold several layers. They all share this object."""

    kind: str = "unknown"  # As in `Info.stack_kinds`.
    is_leading: bool = True  # False while equal sizes leave open where the axis lies.


class TransparentLayer(NamedTuple):
    """The place of a parameter in a transparent `layer_stack`."""

    callers_outside: int  # How many of the calling modules enclose the stack.
    layer: int


class CreatedParam(NamedTuple):
    """What is known of one parameter beside its aux."""

    state: HookState
    layer_shape: tuple[int, ...]
    requested_initializer: Initializer | None = None
    initializer_run: InitializerRun | None = None
    module: hk.Module | None = None
    stacks: tuple[Stack, ...] = ()  # One for each stack axis.
    transparent_layers: tuple[TransparentLayer, ...] = ()
    marks: tuple[Hashable, ...] = ()  # Left by the model after this parameter, before the next.


def stored_shape(leaf: object) -> tuple[int, ...]:
    """The shape of a parameter. A creator may store something that has none."""
    return tuple(getattr(unbox(leaf), "shape", ()))


class CreationLog:
    """The parameters of one transform, in creation order."""

    def __init__(self) -> None:
        self.params: dict[Key, CreatedParam] = {}
        # Hooks cannot see where a stack that a creator makes ends, so we close it once each of
        # its parameters has been read twice.
        self._creator_stacks: dict[int, Stack] = {}
        self._reads_until_closed: dict[str, int] = {}

    def record_creation(self, key: Key, created: CreatedParam, param: object) -> None:
        """Adds a parameter that came through the creators, which may have made it a stack."""
        shape = stored_shape(param)
        stack_rank = len(shape) - len(created.layer_shape)
        if stack_rank > 0:
            if not self._reads_until_closed:
                self._creator_stacks = {}
            self._reads_until_closed["/".join(key)] = 2
            stacks = [self._creator_stack(axis, shape[axis]) for axis in range(stack_rank)]
            created = created._replace(stacks=tuple(stacks))
        self.params.pop(key, None)  # `hk.eval_shape` may have made and dropped it before.
        self.params[key] = created

    def _creator_stack(self, axis: int, size: int) -> Stack:
        if axis not in self._creator_stacks:
            self._creator_stacks[axis] = Stack(haiku_internals.kind_of_enclosing_scan(size))
        return self._creator_stacks[axis]

    def record_read(self, full_name: str) -> None:
        """Counts one `hk.get_parameter`."""
        if full_name in self._reads_until_closed:
            self._reads_until_closed[full_name] -= 1
            if not self._reads_until_closed[full_name]:
                del self._reads_until_closed[full_name]

    def record_mark(self, mark: Hashable) -> None:
        """Keeps something that the model said with the latest parameter."""
        if self.params:
            key, created = next(reversed(self.params.items()))
            if mark not in created.marks:  # A loop repeats its marks.
                self.params[key] = created._replace(marks=(*created.marks, mark))

    def settle(
        self, params: Tree, state: HookState, stack_kind: str = "unknown"
    ) -> dict[Key, CreatedParam]:
        """The records of just the parameters that `init` returned, with the axes that it added."""
        leaves = by_key(params)
        stacks: dict[int, Stack] = collections.defaultdict(
            lambda: Stack(stack_kind, is_leading=stack_kind != "unknown")
        )
        settled = {}
        for key in {**self.params, **leaves}:
            if key not in leaves:
                continue
            shape = stored_shape(leaves[key])
            created = self.params.get(key) or CreatedParam(state, shape)
            added = len(shape) - len(created.layer_shape) - len(created.stacks)
            if added > 0:
                new_stacks = [stacks[axis] for axis in range(added)]
                if _added_axes_must_lead(shape, added, created.layer_shape):
                    for stack in new_stacks:
                        stack.is_leading = True
                created = created._replace(stacks=(*new_stacks, *created.stacks))
            settled[key] = created
        return settled

    def follow_transparent_renaming(self, lifter: hk.Module, params: Tree, callers: int) -> None:
        """A transparent `layer_stack` gives each layer its own names after creation."""
        modules = (module for module, _ in self.params)
        names_by_layer = haiku_internals.unstacked_names(lifter, modules, params)
        if names_by_layer is None:
            return
        inner_stacks = {stack for created in self.params.values() for stack in created.stacks}
        renamed = {}
        layers = list(enumerate(names_by_layer))
        is_reversed = haiku_internals.kind_of_lifted_stack(lifter) == "reversed"
        for layer, new_names in reversed(layers) if is_reversed else layers:
            own_stacks = {stack: dataclasses.replace(stack) for stack in inner_stacks}
            place = TransparentLayer(callers, layer)
            for (module, name), created in self.params.items():
                if module in new_names:
                    renamed[new_names[module], name] = created._replace(
                        stacks=tuple(own_stacks[stack] for stack in created.stacks),
                        transparent_layers=(place, *created.transparent_layers),
                    )
        self.params = renamed


def _added_axes_must_lead(shape: tuple[int, ...], added: int, layer_shape: tuple[int, ...]) -> bool:
    """Whether `vmap` could have given this shape with no other `out_axes` than 0."""
    if not layer_shape or shape[-len(layer_shape) :] != layer_shape:
        return False
    return shape[added - 1] != shape[added]

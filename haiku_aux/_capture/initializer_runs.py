"""Sees the initializer that really runs, after the model's own creators have had their say."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import haiku as hk
from jax.typing import DTypeLike

from haiku_aux._capture import haiku_internals

Initializer = Callable[[Sequence[int], Any], Any]
NextCreator = Callable[[Sequence[int], Any, Initializer], Any]


@dataclasses.dataclass(eq=False, slots=True)
class InitializerRun:
    """One call of an initializer."""

    function: Initializer
    shape: tuple[int, ...]
    dtype: DTypeLike
    summary: Any = None  # Whatever an `InitializerRunner` learned about it.
    stored_as_returned: bool = True  # False if a creator stored another array than the result.
    at_most_cast: bool = True  # False unless that array is known to hold the same values.


class InitializerRunner:
    """Calls initializers. A subclass may skip or trace them."""

    def call(self, run: InitializerRun) -> Any:
        """The value of the new parameter."""
        return run.function(run.shape, run.dtype)

    def before_casts(self, stored: object) -> object:
        """The array that the creators cast to get this one, if the runner can tell."""
        return stored


PLAIN_RUNNER = InitializerRunner()


def create_and_observe(
    runner: InitializerRunner,
    next_creator: NextCreator,
    shape: Sequence[int],
    dtype: DTypeLike,
    init: Initializer,
) -> tuple[Any, InitializerRun | None]:
    """The result of the remaining creators, and the initializer's run if they came to one."""
    observed = []

    def innermost(
        _: NextCreator, shape: Sequence[int], dtype: Any, init: Initializer, __: hk.GetterContext
    ) -> Any:
        run = InitializerRun(init, shape, dtype)  # type: ignore[arg-type]
        returned = runner.call(run)
        run.shape = tuple(map(int, shape))
        observed.append((run, returned))
        return returned

    haiku_internals.add_innermost_creator(next_creator, innermost)
    stored = next_creator(shape, dtype, init)
    if not observed:
        return stored, None
    run, returned = observed.pop()
    run.stored_as_returned = stored is returned
    run.at_most_cast = stored is returned or runner.before_casts(stored) is returned
    return stored, run
